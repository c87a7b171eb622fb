"""Rasters of dates as floats, in which form they are resampled, mosaicked and stored."""

from typing import Any

import numpy as np

DAYS_PER_YEAR = 365.25
DATE_DTYPE = np.dtype("datetime64[ns]")
DATE_UNITS = "days since 1970-01-01"

_EPOCH = np.datetime64("1970-01-01")
_MICROSECONDS_PER_DAY = 86_400e6


def encode_dates(dates: Any) -> Any:
    """Convert a NumPy or Dask array of datetime64 to float64 `DATE_UNITS`, with NaN for NaT."""
    return (dates - _EPOCH) / np.timedelta64(1, "D")


def decode_dates(days: Any) -> Any:
    """Invert `encode_dates`, to the microsecond."""
    microseconds = np.rint(days * _MICROSECONDS_PER_DAY).astype("timedelta64[us]")
    return (_EPOCH + microseconds).astype(DATE_DTYPE)
