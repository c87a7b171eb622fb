"""Spectral indices, with the formulas of the Awesome Spectral Indices catalogue (spyndex)."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from numbers import Real
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, format_list
from ..core.legend import normalize_band_name
from ..core.provenance import Provenance
from ..core.values import build_value_array
from ..io.formats.arrays import decode_array
from ..io.formats.units import convert_to_nanometres
from ..io.sensor_table import SENTINEL2, identify_sensor

# Other names for the catalogue's bands, in order of preference.
_BAND_ALIASES = {
    "G1": ("green_i",),
    "RE1": ("rededge1",),
    "RE2": ("rededge2",),
    "RE3": ("rededge3",),
    "N": ("nir08", "nir_broad", "near_infrared"),
    "N2": ("nir",),
    "T": ("lwir11",),
}
_RADAR_SYMBOLS = ("VV", "VH", "HH", "HV")
_NON_REFLECTANCE_SYMBOLS = (*_RADAR_SYMBOLS, "T", "T1", "T2")
_SENTINEL2_ONLY_NAMES = {"B08", "B12"}  # other band numbers differ in meaning between sensors

# The catalogue has one default for each symbol: EVI's for L, and WDRVI's for alpha.
_SOIL_ADJUSTED_INDICES = ("SAVI", "GSAVI", "SARVI", "SAVIT", "MNLI", "SNDTI", "IBI", "NBUI")
_PUBLISHED_CONSTANTS = {name: {"L": 0.5} for name in _SOIL_ADJUSTED_INDICES} | {
    "NDPI": {"alpha": 0.74}
}

# A kernel term such as kNR is an RBF kernel whose width is the mean of its two arguments.
_KERNEL_TERM = re.compile(r"\bk([A-Z])([A-Z])\b")
_KERNEL_FORMULA = rf"({math.e} ** (-2 * ((\1 - \2) / (\1 + \2)) ** 2))"

MAX_REFLECTANCE = 10  # larger values are digital numbers


def compute_index(
    source: xr.DataArray | xr.Dataset,
    name: str | Sequence[str],
    *,
    bands: Mapping[str, Hashable] | None = None,
    constants: Mapping[str, float] | None = None,
) -> xr.DataArray:
    """Compute a spectral index, lazily.

    Each band of the formula is found by its name, such as ``red``, ``nir`` or Sentinel-2's
    ``B8A``, or else as the good band whose wavelength is nearest. If `source` already has a band
    with the name of the index, that band is returned.

    Parameters
    ----------
    source
        A scene, a cube or a table. Indices that are not ratios, such as EVI, need reflectance
        from 0 to 1.
    name
        Any index of the Awesome Spectral Indices catalogue, such as ``"NDVI"``, ``"EVI2"`` or
        ``"NBR"``, or a list of them.
    bands
        The bands that cannot be found by name or wavelength, as in
        ``{"red": "B15", "nir": "B16"}``.
    constants
        Values for the constants of the formula, as in ``{"L": 0.25}``.

    Returns
    -------
    xarray.DataArray
        Float32, with the dimensions of `source` except ``band``, and NaN where a band is missing
        or the formula is undefined. For a list, the indices lie along ``band``.
    """
    array = _get_spectra(source)
    band_dim = _find_band_dim(array)
    if isinstance(name, str):
        index = SpectralIndex.from_array(array, name, bands, constants)
        result = _apply_index(array, index)
    elif isinstance(name, Sequence) and len(name):
        indices = [SpectralIndex.from_array(array, one, bands, constants) for one in name]
        layers = [_apply_index(array, index) for index in indices]
        result = xr.concat(layers, "band", combine_attrs="drop").rename("indices")
        result = result.assign_coords(band=[index.name for index in indices])
        result = result.transpose(*("band" if dim == band_dim else dim for dim in array.dims), ...)
    else:
        raise build_argument_error("name", "an index such as 'NDVI', or a list of them", name)
    return Provenance.from_sources(source).attach_to(result)


@dataclass(frozen=True, eq=False)
class SpectralIndex:
    """The formula of an index, bound to the bands of one source.

    Attributes
    ----------
    name, formula
        As in the catalogue.
    band_indexes
        The index, along the source's band dimension, of each band symbol in `formula`.
    constants
        The value of each other symbol.
    """

    name: str
    formula: str
    band_indexes: dict[str, int]
    constants: dict[str, float]

    @classmethod
    def from_array(
        cls,
        array: xr.DataArray,
        name: str,
        bands: Mapping[str, Hashable] | None = None,
        constants: Mapping[str, float] | None = None,
    ) -> Self:
        """Find the index `name` and its bands in `array`. See `compute_index`."""
        if not isinstance(name, str):
            raise build_argument_error("index", "a name such as 'NDVI'", name)
        available = _SourceBands.from_array(array)
        stored_index = available.find_name(name)
        if stored_index is not None and not bands and not constants:
            return cls(available.names[stored_index], "X", {"X": stored_index}, {})

        import spyndex  # only here, since its import takes as long as a small job

        entry = spyndex.indices[_find_index_name(name, list(spyndex.indices))]
        formula = _KERNEL_TERM.sub(_KERNEL_FORMULA, entry.formula)
        symbols = list(dict.fromkeys(re.findall(r"\b[A-Za-z]\w*", formula)))
        band_symbols = [symbol for symbol in symbols if symbol not in spyndex.constants]
        band_indexes = _match_bands(entry.short_name, band_symbols, available, bands or {})

        defaults = {s: spyndex.constants[s].default for s in symbols if s in spyndex.constants}
        defaults |= _PUBLISHED_CONSTANTS.get(entry.short_name, {})
        for symbol, band_index in band_indexes.items():
            if f"lambda{symbol}" in defaults and available.wavelengths is not None:
                defaults[f"lambda{symbol}"] = float(available.wavelengths[band_index])
        values = _resolve_constants(entry.short_name, defaults, constants or {})
        return cls(entry.short_name, formula, band_indexes, values)

    @classmethod
    def find_first(cls, array: xr.DataArray, names: Sequence[str]) -> Self:
        """Return the first of `names` that the bands of `array` allow, or else its only band."""
        available = _SourceBands.from_array(array)
        if len(available.names) == 1:
            return cls.from_array(array, available.labels[0])
        errors = []
        for name in names:
            try:
                return cls.from_array(array, name)
            except GeohsiError as error:
                errors.append(error)
        raise errors[0]

    def evaluate_series(self, values: np.ndarray) -> np.ndarray:
        """Return the index (time, ...) of `values` (time, band, ...)."""
        return self.evaluate(*(values[:, band] for band in self.band_indexes.values()))

    def evaluate(self, *bands: np.ndarray) -> np.ndarray:
        """Return the float32 index of `bands`, which are in the order of `band_indexes`."""
        arrays = {
            symbol: band.astype(np.float32, copy=False)
            for symbol, band in zip(self.band_indexes, bands, strict=True)
        }
        if self._needs_reflectance:
            self._check_reflectance(arrays)
        with np.errstate(all="ignore"):
            result = np.array(self._evaluate_formula(arrays), np.float32)
        result[np.isinf(result)] = np.nan
        return result

    def _evaluate_formula(self, bands: Mapping[str, Any]) -> Any:
        constants = {symbol: np.float32(value) for symbol, value in self.constants.items()}
        # The formula is arithmetic from spyndex's own data file, never text from the user.
        return eval(self.formula, {"__builtins__": {}}, {**constants, **bands})

    @cached_property
    def _needs_reflectance(self) -> bool:
        """Whether a change in the bands' unit changes the index, and not only the index's unit."""
        rng = np.random.default_rng(0)
        bands = {symbol: rng.uniform(0.05, 0.5, 8) for symbol in self.band_indexes}
        scaled = {symbol: 100 * band for symbol, band in bands.items()}
        with np.errstate(all="ignore"):
            factors = self._evaluate_formula(scaled) / self._evaluate_formula(bands)
        factors = factors[np.isfinite(factors)]
        return not np.allclose(factors, factors[:1])

    def _check_reflectance(self, bands: Mapping[str, np.ndarray]) -> None:
        for symbol, band in bands.items():
            large_count = np.count_nonzero(band > MAX_REFLECTANCE)
            if symbol in _NON_REFLECTANCE_SYMBOLS or large_count == 0:
                continue
            if large_count > np.count_nonzero(band > 0) / 2:
                raise GeohsiError(
                    f"{self.name} needs reflectance from 0 to 1, but the values are about "
                    f"{np.median(band[band > 0]):,.0f}. Scale them first, as with ",
                    Argument("scale", 1e-4, to="open_scene or open_series"),
                    ".",
                )


def find_band(array: xr.DataArray, symbol: str) -> int | None:
    """Return the index of the band for a symbol of the catalogue, such as "B" for blue, or None."""
    return _SourceBands.from_array(array).find_symbol(symbol)


@dataclass(frozen=True, eq=False)
class _SourceBands:
    """The coordinate labels, the names, the wavelengths and the good flags of a source's bands."""

    labels: list[str]
    names: list[str]
    wavelengths: np.ndarray | None
    is_good: np.ndarray

    @classmethod
    def from_array(cls, array: xr.DataArray) -> Self:
        band_dim = _find_band_dim(array)
        if band_dim is None:
            name = str(array.coords["band"].item() if "band" in array.coords else array.name)
            return cls([name], [name], None, np.ones(1, bool))
        labels = [str(label) for label in array[band_dim].to_numpy()]
        coords = {key: coord for key, coord in array.coords.items() if coord.dims == (band_dim,)}
        names = list(map(str, coords["band_name"].to_numpy())) if "band_name" in coords else labels
        wavelengths = None
        if "wavelength" in coords:
            units = str(coords["wavelength"].attrs.get("units", ""))
            wavelengths = convert_to_nanometres(coords["wavelength"].to_numpy(), units)
        is_good = np.asarray(coords.get("good_band", np.ones(len(labels))), bool)
        return cls(labels, names, wavelengths, is_good)

    def find_name(self, name: str) -> int | None:
        """Return the index of the band that has `name` as its label, name or common name."""
        key = normalize_band_name(name)
        for names in (self.labels, self.names, self._common_names):
            keys = [normalize_band_name(one) for one in names]
            if key in keys:
                return keys.index(key)
        return None

    def find_symbol(self, symbol: str) -> int | None:
        """Return the index of the band for a symbol of the catalogue, by name or by wavelength."""
        for name in (_get_common_name(symbol), *_BAND_ALIASES.get(symbol, ())):
            if (index := self.find_name(name)) is not None:
                return index
        if self.wavelengths is None or symbol in _RADAR_SYMBOLS:
            return None
        low, centre, high = _get_wavelength_range(symbol)
        is_in_range = (low <= self.wavelengths) & (self.wavelengths <= high)
        candidates = np.flatnonzero(self.is_good & is_in_range)
        distances = np.abs(self.wavelengths[candidates] - centre)
        return int(candidates[distances.argmin()]) if len(candidates) else None

    @cached_property
    def _common_names(self) -> list[str]:
        """The names with a sensor's own, such as B8A, replaced by common ones, such as nir08."""
        sensor = identify_sensor(self.names)
        if sensor is None and _SENTINEL2_ONLY_NAMES & {name.upper() for name in self.names}:
            sensor = SENTINEL2
        bands = [sensor.find_band(name) if sensor else None for name in self.names]
        return [band.name if band else name for band, name in zip(bands, self.names, strict=True)]


def _get_spectra(source: xr.DataArray | xr.Dataset) -> xr.DataArray:
    if isinstance(source, xr.DataArray):
        return source
    if "spectra" not in source:
        raise GeohsiError(
            f"A scene has a variable named spectra; this has {format_list(source) or 'none'}. "
            "Pass it through geohsi.open_scene or geohsi.open_series."
        )
    return source["spectra"]


def _find_band_dim(array: xr.DataArray) -> Hashable | None:
    if "band" in array.dims:
        return "band"
    return next((dim for dim in array.dims if dim not in ("time", "y", "x", "sample")), None)


def _find_index_name(name: str, names: list[str]) -> str:
    """Return the catalogue's spelling of `name`. Case matters only where two indices share it."""
    matches = [name] if name in names else [one for one in names if one.lower() == name.lower()]
    if len(matches) == 1:
        return matches[0]
    by_upper_case = {one.upper(): one for one in names}
    similar = [by_upper_case[key] for key in get_close_matches(name.upper(), by_upper_case)]
    suggestions = matches or similar or ["NDVI", "EVI2", "NBR"]
    raise GeohsiError(
        f"{name!r} is not an index in spyndex.indices, nor a band. Try {format_list(suggestions)}."
    )


def _get_common_name(symbol: str) -> str:
    import spyndex

    return symbol if symbol in _RADAR_SYMBOLS else str(spyndex.bands[symbol].common_name)


def _get_wavelength_range(symbol: str) -> tuple[float, float, float]:
    """Return a band's lower limit, centre and upper limit in nm. The centre is Sentinel-2's."""
    import spyndex

    band = spyndex.bands[symbol]
    low, high = band.min_wavelength, band.max_wavelength
    centre = band.sentinel2a.wavelength if hasattr(band, "sentinel2a") else (low + high) / 2
    return low, centre, high


def _match_bands(
    index_name: str, symbols: list[str], available: _SourceBands, given: Mapping[str, Hashable]
) -> dict[str, int]:
    """Return the source's band for each symbol, or raise an error that names the missing ones."""
    import spyndex

    if not isinstance(given, Mapping):
        raise build_argument_error("bands", "a mapping such as {'nir': 'B16'}", given)
    labels = {normalize_band_name(key): label for key, label in given.items()}
    known_keys = {key for symbol in spyndex.bands for key in _list_band_keys(symbol)}
    known_keys |= {key for symbol in symbols for key in _list_band_keys(symbol)}
    if unknown := [key for key in given if normalize_band_name(key) not in known_keys]:
        raise build_argument_error("bands", "keyed by band names such as 'nir'", unknown[0])
    band_indexes: dict[str, int] = {}
    missing = []
    for symbol in symbols:
        label = next((labels[key] for key in _list_band_keys(symbol) if key in labels), None)
        index = available.find_symbol(symbol) if label is None else available.find_name(str(label))
        if label is not None and index is None:
            raise build_argument_error("bands", f"among {format_list(available.names, 12)}", label)
        if index is None or index in band_indexes.values():
            missing.append(symbol)
        else:
            band_indexes[symbol] = index
    if missing:
        raise _build_missing_band_error(index_name, missing, available)
    return band_indexes


def _list_band_keys(symbol: str) -> list[str]:
    """Return the normalised keys of ``bands=`` that mean a symbol of the catalogue."""
    names = _get_common_name(symbol), *_BAND_ALIASES.get(symbol, ()), symbol
    return [normalize_band_name(name) for name in names]


def _build_missing_band_error(
    index_name: str, symbols: list[str], available: _SourceBands
) -> GeohsiError:
    descriptions = []
    for symbol in symbols:
        description = _get_common_name(symbol)
        if symbol not in _RADAR_SYMBOLS:
            low, _, high = _get_wavelength_range(symbol)
            description += f" ({low:g} to {high:g} nm)"
        descriptions.append(description)
    actual = f"the bands {format_list(available.names, 12)}"
    if available.wavelengths is not None:
        low, high = np.nanmin(available.wavelengths), np.nanmax(available.wavelengths)
        actual = f"{available.is_good.sum()} good bands between {low:.0f} and {high:.0f} nm"
    return GeohsiError(
        f"{index_name} needs {' and '.join(descriptions)}, but the source has {actual}. If a "
        "band is there under another name, pass a mapping as ",
        Argument("bands", to="compute_index or open_series"),
        ".",
    )


def _resolve_constants(
    index_name: str, defaults: dict[str, float | None], given: Mapping[str, float]
) -> dict[str, float]:
    """Return the value of each constant in `defaults`, from `given` where it has one."""
    import spyndex

    if unknown := [symbol for symbol in given if symbol not in spyndex.constants]:
        expected = f"among those of {index_name} ({format_list(defaults) or 'none'})"
        raise build_argument_error("constants", expected, unknown[0])
    values: dict[str, float] = {}
    for symbol, default in defaults.items():
        value = given.get(symbol, default)
        if not isinstance(value, Real):
            raise GeohsiError(
                f"{index_name} needs a number for {symbol} in ",
                Argument("constants"),
                f", got {value!r}.",
            )
        values[symbol] = float(value)
    return values


def _apply_index(array: xr.DataArray, index: SpectralIndex) -> xr.DataArray:
    """Return the lazy index, with the coordinates of `array` that do not describe bands."""
    band_dim = _find_band_dim(array)
    layers = [array]
    if band_dim is not None:
        layers = [array.isel({band_dim: i}, drop=True) for i in index.band_indexes.values()]
    bands = [da.asarray(decode_array(layer).data, name=False) for layer in layers]
    meta = np.empty((0,) * layers[0].ndim, np.float32)
    values = da.map_blocks(index.evaluate, *bands, meta=meta)
    result = build_value_array(values, layers[0].dims, layers[0].coords, index.name)
    return result.rename(index.name)
