"""Turning a scenario into results.

`plan` expands it into the jobs of `job`, and cuts those into batches. `execute` runs the batches
here, and `cluster` on Dask workers. `collect` lays their recordings out as the results. `start`
lets a run go on from an earlier one, and `freshness` checks stored cells of users' code.
"""
