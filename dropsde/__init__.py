"""Dropout as a noise process. The names in `__init__.pyi` are the public interface."""

import lazy_loader

import dropsde.catalog  # noqa: F401 - it fills the registries
from dropsde.version import VERSION

__version__ = VERSION
# Imported on first use, so that `--help` and a mistyped scenario do not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
