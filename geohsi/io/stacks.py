"""Whole series in single files: a NetCDF, or a raster with a band for each date."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from ..core.errors import GeohsiError
from ..grid import Grid
from .cubes import read_cube
from .dated import IMAGE_SUFFIXES, parse_date
from .files import File
from .formats.gdal import read_gdal
from .formats.netcdf import open_netcdf_dataset
from .options import ReadOptions
from .raster import Raster
from .sensor_table import list_mask_rules

_NETCDF_SUFFIXES = (".nc", ".nc4")


def read_stacks(
    files: Sequence[File], options: ReadOptions
) -> list[tuple[xr.DataArray, list[File]]]:
    """Return each cube among `files`, with the files that it is read from.

    Rasters on the same grid are the bands of one cube.
    """
    cubes = []
    for file in files:
        if file.suffix in _NETCDF_SUFFIXES and (dataset := _open_netcdf_series(file)):
            cubes.append((read_cube(dataset, options), [file]))

    datasets_by_grid: dict[Grid, dict[File, xr.Dataset]] = defaultdict(dict)
    raster_files = [file for file in files if file.suffix in (*IMAGE_SUFFIXES, ".vrt")]
    for index, file in enumerate(raster_files):
        # Among files that are named by date, the first shows that none is a stack. Opening the
        # others would read every header of a delivery twice.
        if index > 0 and not datasets_by_grid and parse_date(file.name, file) is not None:
            continue
        try:
            raster = read_gdal(file)
        except GeohsiError:  # the reader of dated files reports it, if it needs the file
            continue
        if dataset := _split_dated_bands(raster, Path(file.name).stem, options):
            datasets_by_grid[raster.grid][file] = dataset

    calibrated_options = replace(options, scale=1, offset=0)
    for grid, datasets in datasets_by_grid.items():
        merged = xr.merge(datasets.values(), join="outer", compat="no_conflicts")
        cube = read_cube(merged.assign_coords(grid.build_coords()), calibrated_options)
        cubes.append((cube, list(datasets)))
    return cubes


def is_netcdf_series(file: File) -> bool:
    """Return whether `file` is a NetCDF with several dates."""
    if file.suffix not in _NETCDF_SUFFIXES:
        return False
    try:
        dataset = _open_netcdf_series(file)
    except GeohsiError:  # opening it as a scene reports the error
        return False
    return dataset is not None and dataset.sizes["time"] > 1


def _open_netcdf_series(file: File) -> xr.Dataset | None:
    """Return the file's variables with their dates along `time`, or None if it has no dates."""
    dataset = open_netcdf_dataset(file)
    date_names = [
        name for name, coord in dataset.coords.items() if coord.dtype.kind == "M" and coord.ndim < 2
    ]
    if not date_names:
        return None
    if "time" not in date_names and len(date_names) == 1:
        dataset = dataset.rename({date_names[0]: "time"})
    return dataset if "time" in dataset.dims else dataset.expand_dims("time")


def _split_dated_bands(raster: Raster, file_stem: str, options: ReadOptions) -> xr.Dataset | None:
    """Return calibrated variables (time, y, x) if the bands' names have several dates."""
    names = raster.band_names or ()
    if len(names) < 2:
        return None
    parsed_dates = [parse_date(name, raster.name) for name in names]
    if None in parsed_dates or len(set(parsed_dates)) == 1:
        return None
    dates = np.array(parsed_dates, "datetime64[ns]")

    # If dates repeat, the last word of each name says which spectral band it is.
    variables = [re.split(r"[\W_]", name)[-1] for name in names]
    if len(set(dates)) == len(dates) or not all(word[:1].isalpha() for word in variables):
        is_renamed = isinstance(options.bands, list) and len(options.bands) == 1
        variable = next(iter(options.bands or ())) if is_renamed else file_stem
        variables = [variable] * len(names)

    mask_rules = [options.mask_rule] if options.mask_rule else []
    mask_rules += list_mask_rules(None)
    stored = replace(raster, gain=1.0, offset=0.0).to_dask()
    arrays = {}
    for variable in dict.fromkeys(variables):
        indices = np.flatnonzero(np.array(variables) == variable)
        layer = raster.select_bands(indices.tolist())
        if not any(rule.matches(variable) for rule in mask_rules):
            layer = options.calibrate_raster(layer)
        scale = np.reshape(layer.gain, (-1, 1, 1)).astype(np.float32)
        offset = np.reshape(layer.offset, (-1, 1, 1)).astype(np.float32)
        values = stored[indices] * scale + offset
        arrays[variable] = xr.DataArray(values, {"time": dates[indices]}, ("time", "y", "x"))
    return xr.Dataset(arrays)
