"""The stored values behind a lazy array, so that a model can upload integers instead of floats."""

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from .raster import DEFAULT_NODATA, Chunks, Raster, decode_values

_ENCODING_KEY = "stored_values"


@dataclass(frozen=True)
class Calibration:
    """Converts stored integers to physical values: ``stored * gain + offset``.

    Attributes
    ----------
    nodata, gain, offset
        Each is a scalar, or has one value for each band.
    mask_all_zero
        Whether a pixel that is 0 in every band is nodata.
    """

    nodata: Any = None
    gain: Any = 1.0
    offset: Any = 0.0
    mask_all_zero: bool = False

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return float32 physical values ``(band, y, x)``, with NaN for nodata."""
        gain, offset = (np.reshape(part, (-1, 1, 1)) for part in (self.gain, self.offset))
        return decode_values(stored, self.nodata, gain, offset, np.float32, self.mask_all_zero)

    def may_have_nodata(self, stored: np.ndarray) -> bool:
        """Return False if a quick test shows that `decode_values` would give no NaN."""
        if self.mask_all_zero:
            candidates = stored[:, stored[0] == 0]
            if not candidates.any(axis=0).all():
                return True
        nodata = np.asarray(DEFAULT_NODATA if self.nodata is None else self.nodata, np.float64)
        limits = np.iinfo(stored.dtype)
        nodata = nodata[(nodata >= limits.min) & (nodata <= limits.max)]
        # Nodata lies at one end of the value range, so one of the two reductions usually decides.
        return bool(nodata.size and nodata.max() >= stored.min() and nodata.min() <= stored.max())


@dataclass(frozen=True)
class StoredValues:
    """Lazy stored integers ``(band, y, x)``, and the Dask name of their physical values."""

    array: da.Array
    calibration: Calibration
    decoded_name: str


def record_stored_values(array: xr.DataArray, raster: Raster, chunks: Chunks) -> None:
    """Record in the encoding of `array`, the values of `raster`, which integers they come from."""
    is_small_integer = raster.pixels.dtype.kind in "iu" and raster.pixels.dtype.itemsize <= 2
    if is_small_integer and not raster.is_decoded and not getattr(raster.pixels, "has_mask", True):
        calibration = Calibration(raster.nodata, raster.gain, raster.offset, raster.mask_all_zero)
        stored = StoredValues(raster.chunk_stored_values(chunks), calibration, array.data.name)
        array.encoding[_ENCODING_KEY] = stored


def find_stored_values(array: xr.DataArray) -> StoredValues | None:
    """Return the stored values of an array that is unchanged since it was opened, or None."""
    stored, data = array.encoding.get(_ENCODING_KEY), array.data
    if stored is None or not isinstance(data, da.Array) or data.name != stored.decoded_name:
        return None
    is_persisted = stored.array.name not in data.dask.layers
    return None if is_persisted else stored
