"""A user's own model: a whole torch module, a feature map, or a plain loss.

A module is run as its author would run it, and is never imitated. Read the files in this order:

- `building.py` builds the module for one replica, and calls it on a batch.
- `path.py` ties one path's module to the run's flat weights, and undoes what a measurement changes.
- `dropouts.py` makes its dropouts and submodules places for the noise.
- `trial.py` tries it on a few real examples before the run, to learn what it does.
- `pool.py` holds the modules of a batch of paths, and runs a forward pass through them.
- `objective.py` takes gradients path by path, or stacked. `tracing.py` speeds stacked steps up.
- `module.py` and `custom.py` are the two kinds of model that a scenario names.
"""
