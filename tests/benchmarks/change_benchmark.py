"""Change detection against nrt and zeit-cdts: accuracy, speed and memory.

    GEOHSI_DATA=... python tests/benchmarks/change_benchmark.py

A rival is skipped unless it is installed: `pip install --no-deps nrt nrt-data pooch numba llvmlite
netCDF4 cftime zeit-cdts`, with a NumPy that Numba supports. Every method gets the same Sentinel-2
cube in memory. CPU time is measured on one thread, and wall time with all cores.

Accuracy is scored on stable forest pixels, and on copies of them that switch to the series of an
open pixel at a random date.
"""

import os
import sys
import tempfile
import time
import types
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import dask
import numpy as np
import rioxarray
import xarray as xr
from dask.system import CPU_COUNT
from measuring import measure
from threadpoolctl import threadpool_limits

import geohsi

MONITORING_START = "2017-09-01"
SPLICE_COUNT = 500
SPLICE_SEED = 0
TOLERANCE = np.timedelta64(90, "D")


def open_romania():
    directory = Path(os.environ["GEOHSI_DATA"], "sentinel2-romania")
    cube = geohsi.open_series(directory / "cube.nc", scale=1e-4)
    cube = cube.sel(band=["B3", "B4", "B8A", "B11"]).compute()
    tree_cover = rioxarray.open_rasterio(directory / "tree-cover-2018.tif").to_numpy().ravel()
    return cube.assign_coords(band=["green", "red", "nir", "swir16"]), tree_cover


def build_cube(values, like):
    """Return `values` (time, band, y, x) as a cube with the dates and bands of `like`."""
    coords = {"time": like.time, "band": like.band}
    coords |= {"y": -20.0 * np.arange(values.shape[2]), "x": 20.0 * np.arange(values.shape[3])}
    return xr.DataArray(values, coords, ("time", "band", "y", "x"))


def compute_moisture(cube):
    nir, swir = (cube.sel(band=name, drop=True) for name in ("nir", "swir16"))
    return (nir - swir) / (nir + swir)


def build_splices(cube, tree_cover):
    """Return a cube of one row, with the spliced pixels before the stable ones, and their dates."""
    values, dates = cube.to_numpy().reshape(*cube.shape[:2], -1), cube.time.to_numpy()
    moisture = compute_moisture(cube).sel(time=slice("2016", "2020"))
    summers = moisture[moisture.time.dt.season == "JJA"].groupby("time.year").median()
    summers = summers.to_numpy().reshape(len(summers), -1)
    forest = np.flatnonzero((tree_cover >= 80) & (np.ptp(summers, axis=0) < 0.08))
    is_dry = summers[2:].max(axis=0) < np.median(summers[:, forest]) - 0.1
    open_land = np.flatnonzero((tree_cover < 20) & is_dry)

    rng = np.random.default_rng(SPLICE_SEED)
    first, last = dates.searchsorted(np.array([MONITORING_START, "2020-05"], "M8[ns]"))
    indexes = rng.integers(first, last, SPLICE_COUNT)
    is_before = np.arange(len(dates))[:, None, None] < indexes
    before, after = (
        values[..., rng.choice(pixels, SPLICE_COUNT)] for pixels in (forest, open_land)
    )
    row = np.concatenate([np.where(is_before, before, after), values[..., forest]], axis=-1)
    return build_cube(row[:, :, None], cube), dates[indexes]


def run_geohsi(cube, thread_count, **options):
    with dask.config.set(num_workers=thread_count):
        changes = cube.sits.detect_changes(**options).compute()
    dates = changes.date.where(changes.status == 2) if "since" in options else changes.date
    return dates.to_numpy()


def run_nrt(cube, thread_count, name, **fit_options):
    """Monitor NDMI, without the trend term, which only adds false alarms here."""
    sys.modules.setdefault("fiona", types.ModuleType("fiona"))  # only its sample data needs it
    monitor = getattr(import_module(f"nrt.monitor.{name.lower()}"), name)(trend=False)
    moisture = compute_moisture(cube)
    is_new = moisture.time >= np.datetime64(MONITORING_START)
    monitor.fit(moisture[~is_new], n_threads=thread_count, **fit_options)
    dates = moisture.time[is_new].to_numpy().astype("M8[s]").tolist()
    for image, date in zip(moisture[is_new].to_numpy(), dates, strict=True):
        monitor.monitor(image, date)
    detection_dates = monitor.detection_date.astype("M8[D]")
    return np.where(monitor.mask == 3, detection_dates, np.datetime64("NaT", "D"))


def run_zeit_sccd(cube, thread_count):
    import zeit

    bands = {"detection_bands": [0, 1, 2, 3], "tmask_bands": [0, 3]}
    return zeit.extract_events(zeit.sccd(cube * 1e4, n_jobs=thread_count, **bands)).date.to_numpy()


def run_zeit_bfast_monitor(cube, thread_count):
    import zeit

    moisture = compute_moisture(cube)
    result = zeit.bfast_monitor(moisture, monitor_start=MONITORING_START, n_jobs=thread_count)
    return result.break_date.to_numpy()


def list_methods():
    methods = {
        "geohsi": run_geohsi,
        "geohsi, NDMI": partial(run_geohsi, index="NDMI"),
        "geohsi, confirmed alerts": partial(run_geohsi, since=MONITORING_START),
    }
    if find_spec("nrt"):
        for name in ("IQR", "EWMA", "CuSum", "MoSum"):
            methods[f"nrt {name}"] = partial(run_nrt, name=name)
        methods["nrt CCDC"] = partial(run_nrt, name="CCDC", method="OLS", screen_outliers=None)
    if find_spec("zeit"):
        methods["zeit-cdts S-CCD"] = run_zeit_sccd
        methods["zeit-cdts BFAST Monitor"] = run_zeit_bfast_monitor
    return methods


def measure_seconds(method, cube, thread_count, clock):
    start = clock()
    with threadpool_limits(thread_count):
        method(cube, thread_count)
    return clock() - start


def compare_methods(cube, tree_cover):
    splices, expected = build_splices(cube, tree_cover)
    timed_cube = build_cube(np.tile(cube.to_numpy(), (3, 5)), cube)
    print("| Method | Dated within 90 days | False alarms | Pixels per CPU second | Per second |")
    print("|---|---|---|---|---|")
    for name, method in list_methods().items():
        dates = method(splices, 1).ravel()  # which also compiles Numba's functions
        dated = np.mean(np.abs(dates[:SPLICE_COUNT] - expected) <= TOLERANCE)
        false_alarms = np.mean(~np.isnat(dates[SPLICE_COUNT:]))
        cpu_rate = timed_cube[0, 0].size / measure_seconds(method, timed_cube, 1, time.process_time)
        rate = timed_cube[0, 0].size / measure_seconds(
            method, timed_cube, CPU_COUNT, time.perf_counter
        )
        print(
            f"| {name} | {dated:.1%} | {false_alarms:.1%} | {cpu_rate:,.0f} | {rate:,.0f} |",
            flush=True,
        )


def detect_in_store(clock, store, output):
    with clock():
        geohsi.write_geotiff(
            geohsi.open_series(store).sits.detect_changes(), output, progress=False
        )


def compare_memory(cube):
    print("\n| Pixels | Store to GeoTIFFs, all cores | Peak memory |\n|---|---|---|")
    for repeats in ((4, 5), (10, 20)):
        large = build_cube(np.tile(cube.to_numpy(), repeats), cube).rio.write_crs(cube.rio.crs)
        with tempfile.TemporaryDirectory() as directory:
            store = Path(directory, "cube.zarr")
            geohsi.write_zarr(large, store, progress=False)
            result = measure(detect_in_store, store, Path(directory, "changes"))
        print(f"| {large[0, 0].size:,} | {result.seconds:.1f} s | {result.gigabytes:.2f} GB |")


def main():
    cube, tree_cover = open_romania()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the rivals warn of every gap
        compare_methods(cube, tree_cover)
    compare_memory(cube)


if __name__ == "__main__":
    main()
