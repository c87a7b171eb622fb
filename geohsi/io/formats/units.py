"""The units of wavelengths and heights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyproj
from rasterio.crs import CRS

from ...grid import Grid

_WAVELENGTH_IN_NAME = re.compile(
    r"(?<!\d)(?P<number>\d++(?:\.\d++)?)\s*+\(?(?P<unit>nm|nano|um|[µμ]m|micro|[aå]ngstr)",
    re.IGNORECASE,
)
# The length of each unit, as a power of ten of nanometres.
_SHORT_UNIT_EXPONENTS = {r"[aå]|[aå]ngstr\w*": -1, r"nm|nano[\w -]*": 0, r"[uµμ]m|micro[\w -]*": 3}
_LONG_UNIT_EXPONENTS = {r"mm|millim\w*": 6, r"cm|centim\w*": 7, r"m|met(er|re)s?": 9}
# A wavelength in nanometres is this constant divided by a wavenumber or a frequency.
_RECIPROCAL_CONSTANTS = {
    r"wave ?numbers?.*|1/cm|cm[ ^*]*(-1|⁻¹)": 1e7,
    "ghz": 299_792_458.0,
    "mhz": 299_792_458e3,
}
_METRES_BY_UNIT_PATTERN = {
    r"m|met(er|re)s?": 1.0,
    r"dm|decimet(er|re)s?": 0.1,
    r"cm|centimet(er|re)s?": 0.01,
    r"mm|millimet(er|re)s?": 0.001,
    r"km|kilomet(er|re)s?": 1000.0,
    r"(international|intl)?(ft|foot|feet)(international|intl)?": 0.3048,
    r"(us|ussurvey|survey)(ft|foot|feet)|(ft|foot|feet)us(survey)?": 1200 / 3937,
}


def convert_to_nanometres(
    values: Sequence[Any] | np.ndarray | None, units: str = ""
) -> np.ndarray | None:
    """Return `values` (band,) in nanometres, or None if they are empty or are band indices.

    Without known `units`, their magnitude decides between metres, micrometres and nanometres.
    """
    units = units.strip().lower()
    if values is None or not len(values) or units.startswith("index"):
        return None
    numbers = np.asarray(values, dtype=np.float64)
    constant = _look_up_unit(units, _RECIPROCAL_CONSTANTS)
    if constant is not None:
        return constant / np.where(numbers > 0, numbers, np.nan)
    exponent = _look_up_unit(units, _SHORT_UNIT_EXPONENTS | _LONG_UNIT_EXPONENTS)
    if exponent is None:
        exponent = _guess_exponent(numbers.max())
    # A negative power of ten has no exact binary form, so divide by its reciprocal.
    return numbers * 10.0**exponent if exponent >= 0 else numbers / 10.0**-exponent


def convert_widths(widths: np.ndarray, centres: np.ndarray, units: str = "") -> np.ndarray | None:
    """Return in nanometres the `widths` (band,) of bands at `centres`, both given in `units`."""
    nanometres = convert_to_nanometres(centres, units)
    if nanometres is None or len(widths) != len(centres):
        return None
    # A band's relative width is the same in wavelength, wavenumber and frequency.
    return nanometres * widths / np.where(centres > 0, centres, np.nan)


def is_spectral_unit(units: str) -> bool:
    """Return whether an axis in `units` must be spectral. One in metres may be heights."""
    spectral_units = _SHORT_UNIT_EXPONENTS | _RECIPROCAL_CONSTANTS
    return _look_up_unit(units.strip().lower(), spectral_units) is not None


def parse_wavelengths(band_names: Sequence[str | None]) -> np.ndarray | None:
    """Return the wavelengths in names such as `376.44 Nanometers`, if every band has one."""
    matches = [match for name in band_names if (match := _WAVELENGTH_IN_NAME.search(name or ""))]
    if not matches or len(matches) < len(band_names):
        return None
    numbers = np.array([float(match["number"]) for match in matches])
    units = np.array([match["unit"] for match in matches])
    for unit in set(units):
        numbers[units == unit] = convert_to_nanometres(numbers[units == unit], unit)
    return numbers


def _guess_exponent(longest_wavelength: float) -> int:
    if longest_wavelength < 1e-3:
        return 9
    return 3 if longest_wavelength < 100 else 0


def _look_up_unit(units: str, value_by_pattern: Mapping[str, float]) -> float | None:
    for pattern, value in value_by_pattern.items():
        if re.fullmatch(pattern, units):
            return value
    return None


def get_height_unit_metres(unit: object, crs: CRS | None = None) -> float:
    """Return the length in metres of `unit`, or else of the vertical unit of `crs`, or else 1."""
    letters = re.sub(r"[\s_.()-]", "", str(unit).lower())
    for pattern, metres in _METRES_BY_UNIT_PATTERN.items():
        if re.fullmatch(pattern, letters):
            return metres
    compound_crs = _parse_compound_crs(crs)
    return compound_crs.axis_info[-1].unit_conversion_factor if compound_crs else 1.0


def drop_vertical_crs(grid: Grid) -> Grid:
    """Return `grid` without the vertical part of its CRS, in which a survey's tiles can differ."""
    compound_crs = _parse_compound_crs(grid.crs)
    if compound_crs is None:
        return grid
    return replace(grid, crs=CRS.from_wkt(compound_crs.sub_crs_list[0].to_wkt()))


def _parse_compound_crs(crs: CRS | None) -> pyproj.CRS | None:
    return pyproj.CRS(crs.wkt) if crs and crs.wkt.startswith("COMP") else None
