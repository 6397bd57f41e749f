"""All the code that knows how earlier releases stored things.

The releases 2cfe619 and 44a2393 wrote results folders of format 1. Such data is brought up to date
at the moment when it is read, so all other code sees only today's format.

- `results` upgrades results.nc and the scenario in it. That happens in memory.
- `keys` computes the keys that format 1 gave to jobs.
- `cells` reads the old cells, and copies them to today's keys when a run goes into their folder.
- `state_dict` upgrades the saved state of a `NoiseLayer`.
"""
