"""The built-in models, with one folder for each family. `own/` runs users' models.

Within a family, `settings.py` has the scenario's keys, `measurements.py` what is recorded, and
`figures.py` the family's own figures. None of these loads torch or numba. `model.py` has the model
and its objective, and `prediction.py` its `predicted` baseline.

`fused.py` has the engines of the family's compiled kernels. A large kernel has a file of its own,
because it is compiled anew whenever any file that it imports changes.
"""
