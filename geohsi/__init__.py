"""Maps from hyperspectral scenes, LiDAR and satellite time series.

Importing geohsi adds `.hsi` and `.sits` to xarray objects. Every function, and the libraries behind
it, loads at first use. The public names are listed in `__init__.pyi`.
"""

from importlib import import_module
from typing import Any

import lazy_loader
import wrapt

_get_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Importing xarray takes a second, which a command such as `geohsi --help` does not need.
wrapt.register_post_import_hook(lambda _: import_module("geohsi.accessors"), "xarray")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    return _get_public_name(name)
