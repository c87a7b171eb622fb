"""Arrays of continuous targets or predictions, which a "quantity" attribute identifies."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

_QUANTITY_ATTR = "quantity"


def build_value_array(
    values: Any, dims: Iterable[Any], coords: Mapping[Any, Any], quantity: str
) -> xr.DataArray:
    """Return float32 `values`, with NaN where they are unknown, as a DataArray of `quantity`."""
    return xr.DataArray(
        values, coords, tuple(dims), name="values", attrs={_QUANTITY_ATTR: quantity}
    )


def get_quantity(array: object) -> str | None:
    """Return the quantity of an array from `open_values` or `predict`, and otherwise None."""
    if getattr(array, "dtype", None) == np.bool_:  # a comparison, which inherits the attrs
        return None
    name = getattr(array, "attrs", {}).get(_QUANTITY_ATTR)
    return None if name is None else str(name)
