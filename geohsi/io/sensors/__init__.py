"""One module for each product, which registers a reader for its files."""

import pkgutil
from functools import cache
from importlib import import_module


@cache
def import_sensor_modules() -> None:
    """Import every module of this package, so that a new sensor needs no entry elsewhere."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
