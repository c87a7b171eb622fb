"""Merging a delivery into the cube of an existing store."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass

import dask.array as da
import numpy as np
import xarray as xr

from ...core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ...core.legend import normalize_band_name
from ...grid import Grid
from ...grid.chunks import rechunk_spatially
from ...grid.mosaic import align_cube, compute_union
from ..scales import MAX_SERIES_SCALE_RATIO, check_same_scale, estimate_array_magnitude

_PIXEL_DIMS = ("time", "y", "x")
_QUALITY_NAMES = ("observed", "error")  # of `reconstruct(quality=True)`


@dataclass(frozen=True)
class MergedCube:
    """A stored cube merged with a delivery. The first `unchanged_count` dates are unchanged."""

    dataset: xr.Dataset
    unchanged_count: int


def merge_delivery(
    stored: xr.Dataset, delivery: xr.Dataset, store_name: str, *, overwrite: bool
) -> MergedCube:
    """Lazily merge a delivery into a stored cube, in order of date.

    Parameters
    ----------
    stored
        The store's contents, in its native chunks.
    delivery
        The dates to add. They are put on the store's grid and in its order of bands.
    store_name
        The name of the store in messages.
    overwrite
        On a date that both have, prefer the delivery's pixels to the store's.

    Returns
    -------
    MergedCube
        All of the store's variables, over the dates of both.
    """
    _check_dates(stored, store_name)
    _check_dates(delivery, "The delivery")
    if not stored.indexes["time"].is_monotonic_increasing:
        raise GeohsiError(f"{store_name} must be sorted by time. Sort it and write it again.")
    value_names = _get_value_names(stored)
    delivery = _match_variables(stored, delivery, store_name)
    delivery = _match_bands(stored, delivery, store_name)
    variables = _match_grid(stored, delivery, store_name)
    _add_quality(stored, variables, value_names)

    for name in value_names:
        latest = stored[name].isel(time=slice(-stored[name].chunksizes["time"][-1], None))
        magnitudes = {
            store_name: estimate_array_magnitude(latest.data)
            or estimate_array_magnitude(stored[name].data),
            "the delivery": estimate_array_magnitude(delivery[name].data),
        }
        check_same_scale(magnitudes, MAX_SERIES_SCALE_RATIO)

    # Without coordinates other than time, xarray cannot misalign grids that differ by rounding.
    added = xr.Dataset(variables, {"time": delivery.time.to_numpy()})
    existing = xr.Dataset(
        {name: stored[name].variable for name in variables}, {"time": stored.time.to_numpy()}
    )
    unchanged_count = int(np.searchsorted(existing.time, added.time.min()))
    head = existing.isel(time=slice(unchanged_count))
    tail = _merge_dates(existing.isel(time=slice(unchanged_count, None)), added, overwrite)
    merged = _concatenate_dates([head, tail])

    dataset = stored.drop_dims("time").assign(merged.variables).set_coords(list(stored.coords))
    all_warnings = [*stored.attrs.get("warnings", ()), *delivery.attrs.get("warnings", ())]
    if all_warnings:
        dataset = dataset.assign_attrs(warnings=list(dict.fromkeys(all_warnings)))
    return MergedCube(dataset, unchanged_count)


def _check_dates(dataset: xr.Dataset, name: str) -> None:
    is_cube = set(_PIXEL_DIMS) <= set(dataset.dims) and dataset.time.dtype.kind == "M"
    if not is_cube or not dataset.sizes["time"] or not _get_value_names(dataset):
        raise GeohsiError(
            Argument("append", subject=True),
            f" needs cubes with dates in time, y and x. {name} has ({format_list(dataset.dims)}).",
        )
    dates = dataset.indexes["time"]
    if dates.hasnans or not dates.is_unique:
        raise GeohsiError(f"{name} has missing or repeated dates. Open it with open_series first.")


def _get_value_names(dataset: xr.Dataset) -> list[Hashable]:
    """Return the names of the cubes of measurements."""
    return [
        name
        for name, array in dataset.items()
        if set(_PIXEL_DIMS) <= set(array.dims) and name not in _QUALITY_NAMES
    ]


def _get_time_varying_names(dataset: xr.Dataset) -> list[Hashable]:
    """Return the names of all variables and coordinates that vary in time, except time."""
    return [
        name
        for name, variable in dataset.variables.items()
        if "time" in variable.dims and name != "time"
    ]


def _match_variables(stored: xr.Dataset, delivery: xr.Dataset, store_name: str) -> xr.Dataset:
    """Return the delivery under the store's names, after checking dimensions and dtypes."""
    stored_names, delivery_names = _get_value_names(stored), _get_value_names(delivery)
    if len(stored_names) == len(delivery_names) == 1:
        delivery = delivery.rename({delivery_names[0]: stored_names[0]})
    expected = set(_get_time_varying_names(stored))
    actual = set(_get_time_varying_names(delivery))
    missing = expected - actual - set(_QUALITY_NAMES)
    unexpected = (actual - expected) & set(delivery.data_vars)
    if missing or unexpected:
        raise GeohsiError(
            f"{store_name} has the variables {format_list(sorted(map(str, expected)))}, and the "
            f"delivery has {format_list(sorted(map(str, actual)))}."
        )
    for name in expected & actual:
        old, new = stored[name], delivery[name]
        if set(old.dims) != set(new.dims):
            raise GeohsiError(
                f"{name} has the dimensions ({format_list(old.dims)}) in {store_name}, and "
                f"({format_list(new.dims)}) in the delivery."
            )
        if name in stored_names and not old.dtype.kind == new.dtype.kind == "f":
            raise GeohsiError(
                Argument("append", subject=True),
                f" needs floats with NaN for no data. {name} is {old.dtype} in {store_name} and "
                f"{new.dtype} in the delivery. Open it with open_series first.",
            )
    return delivery.chunk() if not delivery.chunks else delivery


def _match_bands(stored: xr.Dataset, delivery: xr.Dataset, store_name: str) -> xr.Dataset:
    """Return the delivery with each dimension besides time, y and x in the store's order."""
    dims = {dim for name in _get_value_names(stored) for dim in stored[name].dims}
    for dim in dims - set(_PIXEL_DIMS):
        expected, actual = stored[dim].to_numpy(), delivery[dim].to_numpy()
        expected_keys = [normalize_band_name(str(label)) for label in expected]
        actual_keys = [normalize_band_name(str(label)) for label in actual]
        if sorted(expected_keys) != sorted(actual_keys):
            raise GeohsiError(
                f"{store_name} has the bands {format_list(expected, 20)}, and the delivery has "
                f"{format_list(actual, 20)}. Open it with ",
                Argument("bands", expected.tolist()),
                ".",
            )
        if expected_keys != actual_keys:
            delivery = delivery.isel({dim: [actual_keys.index(key) for key in expected_keys]})
    return delivery


def _match_grid(
    stored: xr.Dataset, delivery: xr.Dataset, store_name: str
) -> dict[Hashable, xr.Variable]:
    """Return the delivery's time-varying variables on the store's grid and spatial chunks."""
    grid, delivery_grid = Grid.from_xarray(stored), Grid.from_xarray(delivery)
    variables = {}
    for name in _get_time_varying_names(stored):
        if name not in delivery.variables:
            continue
        expected, variable = stored[name].variable, delivery[name].variable
        if set(_PIXEL_DIMS) <= set(variable.dims):
            variable = variable.transpose("time", ..., "y", "x")
            values = da.asarray(variable.data)
            if delivery_grid != grid:
                values = _resample_to_grid(values, delivery_grid, grid)
            values = rechunk_spatially(values, expected.chunksizes["y"], expected.chunksizes["x"])
            variable = xr.Variable(variable.dims, values.astype(expected.dtype), expected.attrs)
        variables[name] = variable.transpose(*expected.dims)
    if grid.transform and delivery_grid.transform:
        height, width = compute_union([grid, delivery_grid], grid).shape
        if (height, width) != grid.shape:
            warnings.warn(
                f"The delivery is cropped to the {grid.shape[0]} x {grid.shape[1]} pixels of "
                f"{store_name}; together they span {height} x {width}. To enlarge the store, "
                "open a list of both with open_series and overwrite it.",
                GeohsiWarning,
                stacklevel=5,
            )
    return variables


def _resample_to_grid(values: da.Array, source_grid: Grid, grid: Grid) -> da.Array:
    """Resample (time, ..., y, x). A flag stays set where all pixels under it are set."""
    cube = values.reshape(len(values), -1, *source_grid.shape)
    is_flag = cube.dtype == bool
    cube = align_cube(
        cube.astype("f4") if is_flag else cube, source_grid, grid, name="The delivery"
    )
    cube = cube.reshape(*values.shape[:-2], *grid.shape)
    return cube == 1 if is_flag else cube


def _add_quality(
    stored: xr.Dataset, variables: dict[Hashable, xr.Variable], value_names: list[Hashable]
) -> None:
    """Add any missing `observed` and `error` to `variables`, treating all values as observed."""
    has_value = variables[value_names[0]].notnull()
    for name in _QUALITY_NAMES:
        if name in variables or name not in _get_time_varying_names(stored):
            continue
        expected = stored[name].variable
        observed = has_value.all([dim for dim in has_value.dims if dim not in expected.dims])
        values = observed.transpose(*expected.dims).data
        if name == "error":
            values = da.where(values, np.float32(0), np.float32(np.nan))
        variables[name] = xr.Variable(expected.dims, values.astype(expected.dtype), expected.attrs)


def _merge_dates(existing: xr.Dataset, added: xr.Dataset, overwrite: bool) -> xr.Dataset:
    """Interleave two cubes. On a shared date, all bands of a pixel come from the same cube."""
    shared_dates = np.intersect1d(existing.time, added.time)
    parts = [existing, added]
    if shared_dates.size:
        old, new = existing.sel(time=shared_dates), added.sel(time=shared_dates)
        old_rank, new_rank = _rank_pixels(old), _rank_pixels(new)
        keeps_old = (old_rank > new_rank) if overwrite else (old_rank >= new_rank)
        shared = old.copy()
        for name, array in old.items():
            if set(_PIXEL_DIMS) <= set(array.dims):
                shared[name] = array.where(keeps_old, new[name])
        parts = [existing.drop_sel(time=shared_dates), shared, added.drop_sel(time=shared_dates)]
    merged = _concatenate_dates(parts)
    return merged if merged.indexes["time"].is_monotonic_increasing else merged.sortby("time")


def _rank_pixels(cube: xr.Dataset) -> xr.DataArray:
    """Return (time, y, x): 2 where a pixel was observed, 1 where filled, and 0 without data."""

    def reduce_bands(flags: xr.DataArray) -> xr.DataArray:
        return flags.any([dim for dim in flags.dims if dim not in _PIXEL_DIMS])

    has_value = sum(reduce_bands(cube[name].notnull()) for name in _get_value_names(cube)) > 0
    observed = reduce_bands(cube["observed"]) if "observed" in cube else True
    return xr.where(has_value, xr.where(observed, 2, 1), 0)


def _concatenate_dates(parts: list[xr.Dataset]) -> xr.Dataset:
    return xr.concat([part for part in parts if part.sizes["time"]], "time", data_vars="all")
