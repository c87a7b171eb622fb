"""Calibrating xarray cubes, from the STAC metadata that stackstac and odc-stac leave in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, format_list
from ..core.legend import normalize_band_name
from .formats.arrays import get_storage, is_packed
from .options import ReadOptions
from .raster import decode_values
from .sensor_table import SENTINEL2, Sensor, identify_sensor, is_reflectance_name
from .sensors import sentinel2

Cube = xr.DataArray | xr.Dataset
Layers = dict[str, xr.DataArray]  # each band as (time, y, x), by name

# The name of geohsi's own cubes, whose values are calibrated.
REFLECTANCE_NAME = "reflectance"
# Floats above this are digital numbers, since no reflectance comes near it.
_MAX_REFLECTANCE = 10
_SAMPLE_SIDE = 128
# The ids in Earth Search's sentinel-2-l2a, the collection whose offset has been removed.
_EARTH_SEARCH_ID = re.compile(r"S2\w_\d\d?[A-Z]{3}_\d{8}_\d+_L2A")


@dataclass(frozen=True)
class Calibration:
    """How a layer becomes reflectance. `offset` is a number, or an array with one for each date."""

    scale: Any
    offset: Any
    invalid_values: tuple[float, ...] = ()


def _get_property(source: Cube, keys: Sequence[str]) -> np.ndarray | None:
    """Return the first of the STAC properties `keys` that the cube has, with a value for each step.

    stackstac stores them as coordinates, and odc-stac as variables with underscores in their names.
    """
    variables = source.variables if isinstance(source, xr.Dataset) else source.coords
    by_key = {normalize_band_name(str(name)): variable for name, variable in variables.items()}
    for key in keys:
        variable = by_key.get(normalize_band_name(key))
        if variable is not None and set(variable.dims) <= {"time"}:
            return np.broadcast_to(variable.to_numpy(), source.sizes["time"])
    return None


def _list_item_ids(source: Cube) -> list[str]:
    ids = _get_property(source, ["id"])
    return [] if ids is None else [str(item_id) for item_id in ids]


def identify_cube_sensor(source: Cube, layers: Layers) -> Sensor | None:
    """Return the cube's sensor, from the names of its layers and from its STAC properties."""
    variables = source.variables if isinstance(source, xr.Dataset) else source.coords
    identifiers = [*layers, *map(str, variables), *_list_item_ids(source)]
    for key in ("platform", "constellation"):
        if (values := _get_property(source, [key])) is not None:
            identifiers += set(map(str, values))
    # Open Data Cube also calls Digital Earth Australia's mask "fmask". In HLS's, 0 is clear.
    if "fmask" in layers and get_storage(layers["fmask"])["nodata"] == 0:
        identifiers.append("oa_fmask")
    return identify_sensor(identifiers)


def check_single_sensor(source: Cube, names: Sequence[str]) -> None:
    """Raise an error if a layer is a different band, or differently scaled, on different dates."""
    sensors = {identify_sensor([item_id]) for item_id in set(_list_item_ids(source))}
    known_sensors = sorted(filter(None, sensors), key=lambda sensor: sensor.name)
    for name in names:
        meanings = {
            (band.name, sensor.scale)
            for sensor in known_sensors
            if (band := sensor.find_band(name))
        }
        if len(meanings) > 1:
            raise GeohsiError(
                f"The series mixes {format_list(sensor.name for sensor in known_sensors)}, whose "
                f"layers {name} are not the same measurement. Open the STAC items instead."
            )


def is_calibrated(source: Cube, layer: xr.DataArray, options: ReadOptions) -> bool:
    """Return whether the floats in `layer` need neither the scale nor the offset of `options`."""
    if layer.name == REFLECTANCE_NAME or (not options.scale and options.offset is None):
        return True
    removed_flags = _get_property(source, sentinel2.OFFSET_REMOVED_PROPERTIES)
    if removed_flags is not None or _has_earth_search_ids(source):
        return False
    limit = options.scale**-0.5 if options.scale else _MAX_REFLECTANCE
    return _estimate_magnitude(_sample_values(layer)) < limit


def find_calibrations(
    source: Cube, layers: Layers, sensor: Sensor | None, options: ReadOptions
) -> dict[str, Calibration]:
    """Return each layer's calibration, from `options`, its metadata or the sensor table.

    `scale=1` takes the values as they are.
    """
    spectral_layers = {}
    if options.scale != 1:
        spectral_layers = {n: layer for n, layer in layers.items() if _may_be_unscaled(n, layer)}
    is_digital = _holds_digital_numbers(spectral_layers, sensor, options)

    sensor_calibration = None
    if sensor and sensor.scale and spectral_layers:
        offset: Any = sensor.offset or 0.0
        if sensor is SENTINEL2 and options.offset is None:
            offset = _find_sentinel2_offsets(source, spectral_layers, options, is_digital)
        invalid_values = [value for value in (sensor.nodata, sensor.saturated) if value is not None]
        sensor_calibration = Calibration(sensor.scale, offset, tuple(invalid_values))

    calibrations = {}
    for name, layer in layers.items():
        storage = get_storage(layer)
        calibration = Calibration(storage["gain"], storage["offset"])
        is_layer_digital = layer.dtype.kind != "f" or (is_digital and name in spectral_layers)
        if is_layer_digital and name in spectral_layers:
            if sensor_calibration and is_reflectance_name(name):
                calibration = sensor_calibration
            else:
                calibration = _get_stac_calibration(layer) or calibration
        scale, offset = options.resolve_calibration(
            calibration.scale,
            calibration.offset,
            is_digital_number=is_layer_digital,
            source=f"The band {name}",
        )
        calibrations[name] = Calibration(scale, offset, calibration.invalid_values)
    return calibrations


def _may_be_unscaled(name: str, layer: xr.DataArray) -> bool:
    """Return whether a layer is of a kind that catalogues scale, and has no scale in its attrs."""
    return not is_packed(layer) and (
        is_reflectance_name(name) or bool(_get_stac_calibration(layer))
    )


def _get_stac_calibration(layer: xr.DataArray) -> Calibration | None:
    """Return the scale and offset of the layer's assets, which stackstac keeps as coordinates."""
    fields: dict[Any, Any] = {}
    if "raster:bands" in layer.coords and layer.coords["raster:bands"].ndim == 0:
        entry = layer.coords["raster:bands"].item()
        fields = (entry[0] if isinstance(entry, list) else entry) or {}
    for key in ("scale", "offset"):
        coordinate = layer.coords.get(f"raster:{key}")
        if coordinate is not None and coordinate.ndim == 0:
            fields = fields | {key: coordinate.item()}
    if fields.get("scale") in (None, 1):
        return None
    return Calibration(fields["scale"], fields.get("offset") or 0.0)


def _holds_digital_numbers(layers: Layers, sensor: Sensor | None, options: ReadOptions) -> bool:
    """Return whether reflectance bands are unscaled. Loaders return both kinds as floats."""
    if not layers:
        return False
    name, layer = next(iter(layers.items()))
    if layer.dtype.kind != "f":
        return True
    if layer.name == REFLECTANCE_NAME and not options.scale:
        return False
    if options.scale and sensor is None and not _get_stac_calibration(layer):
        return True
    sample = _sample_values(layer)
    if not sample.size:
        return bool(options.scale)
    if _estimate_magnitude(sample) > _MAX_REFLECTANCE:
        # Other quantities, such as temperatures, are large after scaling too.
        return is_reflectance_name(name) or bool((sample % 1 == 0).all())
    if options.scale and options.scale < 1 / _MAX_REFLECTANCE:
        raise GeohsiError(
            f"The band {name} holds reflectance already (up to {sample.max():.2f}). Leave out ",
            Argument("scale", options.scale),
            ".",
        )
    return False


def _get_centre(layer: xr.DataArray) -> xr.DataArray:
    starts = {dim: max((layer.sizes[dim] - _SAMPLE_SIDE) // 2, 0) for dim in ("y", "x")}
    return layer.isel({dim: slice(start, start + _SAMPLE_SIDE) for dim, start in starts.items()})


def _sample_values(layer: xr.DataArray) -> np.ndarray:
    """Return the valid, non-zero values of the first date that has any, preferably central ones."""
    centre = _get_centre(layer)
    for region in [centre] if centre.shape == layer.shape else [centre, layer]:
        for step in region:
            values = decode_values(step.to_numpy(), get_storage(layer)["nodata"], 1, 0)
            values = values[np.isfinite(values) & (values != 0)]
            if values.size:
                return values
    return np.empty(0, np.float32)


def _estimate_magnitude(sample: np.ndarray) -> float:
    return float(np.quantile(np.abs(sample), 0.9)) if sample.size else 0.0


def _find_sentinel2_offsets(
    source: Cube, layers: Layers, options: ReadOptions, is_digital: bool
) -> np.ndarray:
    """Return the offset of each step's digital numbers. Scaled values are only checked."""
    visible = [layer for name, layer in layers.items() if _is_visible_band(name)]
    layer = (visible or list(layers.values()))[0]
    offsets = _get_listed_offsets(source, layer)
    removed_flags = _get_property(source, sentinel2.OFFSET_REMOVED_PROPERTIES)
    if removed_flags is not None:
        is_removed = _find_removed_offsets(layer, removed_flags, offsets, is_digital)
        is_subtracted_twice = is_removed & (offsets != 0)
        offsets[is_removed] = 0
    else:
        is_subtracted_twice = (offsets != 0) & _has_earth_search_ids(source)
        if _may_be_from_earth_search(source):
            offsets[offsets != 0] = np.nan

    if not is_digital and is_subtracted_twice.any():
        raise GeohsiError(
            "Earth Search has removed Sentinel-2's offset from this cube's items but still lists "
            "it, so stackstac subtracts it a second time. Stack them with rescale=False. Or pass ",
            Argument("offset", -sentinel2.OFFSET),
            " if stackstac has rescaled all dates, or ",
            Argument("offset", 0),
            " if the values are correct.",
        )
    if is_digital and np.isnan(offsets).any():
        sentinel2.check_unknown_offset(
            source.time.to_numpy(),
            options,
            "the cube",
            "Open its STAC items instead, or give odc-stac with_properties="
            "['s2:processing_baseline', 'earthsearch:boa_offset_applied'].",
        )
    return np.nan_to_num(offsets)


def _get_listed_offsets(source: Cube, layer: xr.DataArray) -> np.ndarray:
    """Return each step's offset by its baseline or its assets' metadata, with NaN if unknown."""
    baselines = _get_property(source, sentinel2.BASELINE_PROPERTIES)
    if baselines is not None:
        numbers = pd.to_numeric(baselines, errors="coerce")
        return np.array([sentinel2.get_baseline_offset(number) for number in numbers], float)
    stac_calibration = _get_stac_calibration(layer)
    offset = stac_calibration.offset if stac_calibration else np.nan
    return np.full(source.sizes["time"], offset, float)


def _is_visible_band(name: str) -> bool:
    band = SENTINEL2.find_band(name)
    return band is not None and band.name in ("blue", "green", "red")


def _find_removed_offsets(
    layer: xr.DataArray, removed_flags: np.ndarray, offsets: np.ndarray, is_digital: bool
) -> np.ndarray:
    """Return whether each step's offset was removed, by its flag or else by its pixels."""
    flags = np.array(removed_flags, float)
    is_removed = flags > 0
    for step in np.flatnonzero((flags == 0) & (offsets < 0)):
        values = _get_centre(layer)[step].to_numpy()
        if not is_digital:
            values = (values - offsets[step]) / SENTINEL2.scale
        is_removed[step] = sentinel2.is_too_dark_for_offset(values)
    return is_removed


def _has_earth_search_ids(source: Cube) -> bool:
    return any(map(_EARTH_SEARCH_ID.fullmatch, _list_item_ids(source)))


def _may_be_from_earth_search(source: Cube) -> bool:
    """Return whether a cube may have come from there without the flag for a removed offset."""
    if _list_item_ids(source):
        return _has_earth_search_ids(source)
    # Earth Search names its assets "red" and "scl". ESA's names are "B04" and "SCL".
    if isinstance(source, xr.Dataset):
        names = [str(name) for name in source.data_vars]
    else:
        names = [str(name) for name in np.ravel(source.coords.get("band", []))]
    return "scl" in names or not any(re.match(r"SCL|B\d", name) for name in names)
