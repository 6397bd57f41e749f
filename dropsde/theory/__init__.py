"""Closed forms and predictions, as pure functions. The names in `__init__.pyi` are public."""

import lazy_loader

# Imported on first use, because some need torch or numba and a figure needs neither.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
