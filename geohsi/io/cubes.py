"""Series that are xarray objects already: from Zarr, NetCDF, stackstac or odc-stac."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError, format_list
from ..core.legend import normalize_band_name
from ..grid import Grid
from ..grid.mosaic import fill_missing_pixels
from .cube_calibration import (
    REFLECTANCE_NAME,
    Calibration,
    Cube,
    Layers,
    check_single_sensor,
    find_calibrations,
    identify_cube_sensor,
    is_calibrated,
)
from .formats.arrays import get_grid, get_storage, rename_spatial_dims
from .formats.cf import mask_invalid_values
from .options import ReadOptions, find_band_index
from .raster import decode_values
from .sensor_table import (
    MaskRule,
    Sensor,
    is_auxiliary_name,
    is_cloud_name,
    is_reflectance_name,
    list_mask_rules,
    parse_resolution,
)

MIDPOINT_COORD = "period_midpoint"  # of a composite, whose `time` is the start of each period

_QUALITY_VARIABLES = ({"observed", "error"}, {"clear_count"})  # of a filled cube; of a composite
_IN_MEMORY_CHUNKS = {"y": 128, "x": 128}


def build_cube(
    values: da.Array, dates: np.ndarray, names: Sequence[str], grid: Grid
) -> xr.DataArray:
    """Label `values` (time, band, y, x) as a reflectance cube."""
    coords = {
        "time": dates.astype("datetime64[ns]"),
        "band": list(map(str, names)),
    } | grid.build_coords()
    return xr.DataArray(values, coords, ("time", "band", "y", "x"), name=REFLECTANCE_NAME)


def is_calibrated_cube(source: Cube, options: ReadOptions) -> bool:
    """Return whether a cube in a list of sources needs none of the calibration and mask options.

    That holds for floats that lack the mask, and that a sample shows to be scaled already.
    """
    layers = _split_layers(rename_spatial_dims(source, "The series"))
    floats = [layer for layer in layers.values() if layer.dtype.kind == "f"]
    if not floats or (
        options.cloud and normalize_band_name(options.cloud) in map(normalize_band_name, layers)
    ):
        return False
    return is_calibrated(source, floats[0], options)


def read_cube(source: Cube, options: ReadOptions) -> xr.DataArray:
    """Return lazy, masked reflectance (time, band, y, x), with one step for each date.

    Parameters
    ----------
    source
        An array with a dimension of bands, or a Dataset with a variable for each band. The bands
        keep their names.
    options
        The arguments of `open_series`.
    """
    options.reject_arguments("buffer", "min_confidence", source="an xarray object or a Zarr store")
    source = rename_spatial_dims(source, "The series")
    if "time" not in source.dims or source.time.dtype.kind != "M":
        raise GeohsiError(
            f"The series has dimensions ({format_list(source.dims)}); expected dates along time."
        )
    layers = _split_layers(source)
    sensor = identify_cube_sensor(source, layers)
    mask_name, mask_rule = _find_mask(layers, sensor, options)
    mask = layers.pop(mask_name) if mask_name else None
    selected = _select_layers(layers, sensor, options, is_masked=mask is not None)
    check_single_sensor(source, list(selected.values()))

    selected_layers = {name: layers[name] for name in selected.values()}
    calibrations = find_calibrations(source, selected_layers, sensor, options)
    bands = [_decode_layer(layers[name], calibrations[name]) for name in selected.values()]
    values = da.stack(bands, axis=1).rechunk({1: -1})
    if mask is not None and mask_rule is not None:
        is_clear = _make_lazy(mask).data.map_blocks(
            mask_rule.is_clear, meta=np.empty((0, 0, 0), bool)
        )
        values = da.where(is_clear[:, None], values, np.float32(np.nan))
    dates, values = merge_by_date(source.time.to_numpy(), values)
    cube = build_cube(values, dates, list(selected), get_grid(source))
    return copy_period_midpoints(cube, [source])


def copy_period_midpoints(cube: xr.DataArray, sources: Iterable[Cube]) -> xr.DataArray:
    """Return `cube` with the `MIDPOINT_COORD` of `sources`, if they give one for every date."""
    midpoints: dict[Any, Any] = {}
    for source in sources:
        if MIDPOINT_COORD in source.coords:
            dates = source.time.to_numpy().astype("datetime64[D]").tolist()
            midpoints |= dict(zip(dates, source[MIDPOINT_COORD].to_numpy(), strict=True))
    dates = cube.time.to_numpy().astype("datetime64[D]").tolist()
    if not midpoints.keys() >= set(dates):
        return cube
    return cube.assign_coords({MIDPOINT_COORD: ("time", [midpoints[date] for date in dates])})


def merge_by_date(times: np.ndarray, values: da.Array) -> tuple[np.ndarray, da.Array]:
    """Sort `values` (time, band, y, x) by `times`, and merge the steps of each date.

    At each pixel the earliest step with data wins. Returns the dates and the merged values.
    """
    order = np.argsort(times, kind="stable")
    dates, first_steps = np.unique(times[order].astype("datetime64[D]"), return_index=True)
    if (np.diff(order) != 1).any():
        values = values[order]
    if len(dates) == len(times):
        return dates, values

    # A date with several steps gets a chunk to itself, and the other dates keep their chunks.
    step_edges = np.append(first_steps, len(times))
    repeated_dates = np.flatnonzero(np.diff(step_edges) > 1)
    existing_edges = first_steps.searchsorted(np.cumsum([0, *values.chunks[0]]))
    date_edges = np.unique([*existing_edges, *repeated_dates, *(repeated_dates + 1)])
    steps_per_chunk, dates_per_chunk = np.diff(step_edges[date_edges]), np.diff(date_edges)
    values = values.rechunk({0: tuple(steps_per_chunk.tolist())}, method="tasks")
    return dates, values.map_blocks(
        _merge_steps,
        needs_merge=(steps_per_chunk > dates_per_chunk).tolist(),
        chunks=(tuple(dates_per_chunk.tolist()), *values.chunks[1:]),
        meta=np.empty((0, 0, 0, 0), values.dtype),
    )


def _merge_steps(steps: np.ndarray, needs_merge: list[bool], block_id: Any = None) -> np.ndarray:
    if not needs_merge[block_id[0]]:
        return steps
    merged = steps[0].copy()
    for later_step in steps[1:]:
        fill_missing_pixels(merged, later_step)
    return merged[None]


def _split_layers(source: Cube) -> Layers:
    """Return each band as (time, y, x), by name. Quality layers are left out."""
    if isinstance(source, xr.DataArray):
        arrays = [source]
    elif any({REFLECTANCE_NAME, *names} <= set(source) for names in _QUALITY_VARIABLES):
        arrays = [source[REFLECTANCE_NAME]]
    else:
        arrays = list(source.data_vars.values())

    layers = {}
    for array in arrays:
        band_dims = [dim for dim in array.dims if dim not in ("time", "y", "x")]
        if array.ndim - len(band_dims) < 3:
            continue
        if len(band_dims) > 1:
            raise GeohsiError(f"Expected (time, band, y, x), not ({format_list(array.dims)}).")
        if not band_dims:
            layers[str(array.name or "band1")] = array.transpose("time", "y", "x")
            continue
        (band_dim,) = band_dims
        for number, layer in enumerate(array.transpose(band_dim, "time", "y", "x"), 1):
            label = layer[band_dim].item() if band_dim in layer.coords else number
            name = label if isinstance(label, str) else f"band{label}"
            if name in layers:
                raise GeohsiError(f"The series has the band {name} twice. Select one variable.")
            layers[name] = layer
    if not layers:
        raise GeohsiError("The series has no variable with time, y and x dimensions.")
    return layers


def _sort_by_resolution(names: Sequence[str]) -> list[str]:
    """Return `names` with the finest first. A name without a resolution is the native one."""
    return sorted(names, key=lambda name: parse_resolution(name) or 0)


def _find_mask(
    layers: Layers, sensor: Sensor | None, options: ReadOptions
) -> tuple[str | None, MaskRule | None]:
    """Return the name of the layer that is the cloud mask, and its rule."""
    finest_first = _sort_by_resolution(list(layers))
    if options.mask_rule:
        index = find_band_index(options.mask_rule.name, finest_first)
        return finest_first[index], options.mask_rule
    for rule in list_mask_rules(sensor):
        for name in finest_first:
            if rule.matches(name):
                return name, rule
    return None, None


def _select_layers(
    layers: Layers, sensor: Sensor | None, options: ReadOptions, *, is_masked: bool
) -> dict[str, str]:
    """Map the result's name of each selected band to the name of its layer."""
    names = list(layers)
    band_by_name = {name: sensor.find_band(name) if sensor else None for name in names}
    # A catalogue may list one band at several resolutions, of which the finest is meant.
    coarser_names, seen_bands = set(), set()
    for name in _sort_by_resolution(names):
        if band_by_name[name] and band_by_name[name] in seen_bands and parse_resolution(name):
            coarser_names.add(name)
        seen_bands.add(band_by_name[name])

    aliases: list[list[str]] = []
    for name, band in band_by_name.items():
        if name in coarser_names:
            aliases.append([])
        elif band:
            aliases.append([band.name, *band.aliases])
        elif "common_name" in layers[name].coords:
            aliases.append([str(layers[name].coords["common_name"].item())])
        else:
            aliases.append([])

    is_own_cube = all(layer.name == REFLECTANCE_NAME for layer in layers.values())
    if not options.bands and not is_own_cube and any(map(is_reflectance_name, names)):
        cloud_names = [name for name in names if is_cloud_name(name)]
        if cloud_names and not is_masked:
            raise GeohsiError(
                "The series has a cloud mask whose clear values are unknown. Pass ",
                Argument("cloud", cloud_names[0]),
                " and those values as ",
                Argument("clear"),
                ", or name the bands to read with ",
                Argument("bands"),
                ".",
            )
        bands = [n for n in names if n not in coarser_names and not is_auxiliary_name(n)]
        options = replace(options, bands=bands)
    return {name: names[index] for name, index in options.select_bands(names, aliases).items()}


def _make_lazy(layer: xr.DataArray) -> xr.DataArray:
    if layer.chunks is not None:
        return layer
    # A random token spares Dask from hashing all the values.
    return layer.chunk(_IN_MEMORY_CHUNKS, token=uuid.uuid4().hex)


def _decode_layer(layer: xr.DataArray, calibration: Calibration) -> da.Array:
    """Return lazy float32 reflectance (time, y, x)."""
    stored = mask_invalid_values(_make_lazy(layer)).data
    offset = calibration.offset
    if np.ndim(offset):
        offset = da.from_array(np.reshape(offset, (-1, 1, 1)), (stored.chunks[0], 1, 1))
    return da.map_blocks(
        _decode_block,
        stored,
        get_storage(layer)["nodata"],
        calibration.scale,
        offset,
        invalid_values=calibration.invalid_values,
        meta=np.empty((0, 0, 0), np.float32),
        chunks=stored.chunks,
    )


def _decode_block(
    stored: np.ndarray, nodata: Any, scale: Any, offset: Any, invalid_values: tuple[float, ...]
) -> np.ndarray:
    values = decode_values(stored, nodata, scale, offset)
    for value in invalid_values:
        values[stored == value] = np.nan
    return values
