"""Baselines: what is shown beside each run.

A baseline is a function from a cell to the job that computes it. `simulated` has those that are
trained, `predicted` and `slow_flow` those that theory gives, and `theories` what the latter share.
"""
