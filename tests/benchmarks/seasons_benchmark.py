"""Phenology and composites on PlanetScope's Harvard Forest series, beside zeit-cdts and xarray.

    pip install zeit-cdts
    GEOHSI_DATA=... python tests/benchmarks/seasons_benchmark.py

Speeds are measured on one thread, with the cube in memory. zeit-cdts gives no dates on a series
with gaps, so it gets 16-day maximum composites of EVI2 and its quickest curve.
"""

import os
import tempfile
import time
from pathlib import Path

import dask
import numpy as np
import xarray as xr
from measuring import measure

import geohsi

YEARS = (2023, 2024)


def time_call(function, *arguments):
    """Return the result, the CPU seconds and the wall-clock seconds of the quicker of two calls."""
    timings = []
    for _ in range(2):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        result = function(*arguments)
        timings.append((time.process_time() - cpu_start, time.perf_counter() - wall_start))
    return result, *min(timings)


def build_rival_input(cube):
    nir, red = cube.sel(band="nir", drop=True), cube.sel(band="red", drop=True)
    composites = (2.5 * (nir - red) / (nir + 2.4 * red + 1)).resample(time="16D").max()
    # Filling with pandas is many times quicker than xarray's interpolate_na.
    table = composites.stack(pixel=("y", "x")).to_pandas().interpolate(limit_direction="both")
    composites = composites.copy(data=table.to_numpy().reshape(composites.shape))
    return composites.assign_coords(time=composites.time + np.timedelta64(8, "D"))


def compute_rival_starts(composites):
    import zeit

    return zeit.phenology(composites, curve="zhang", n_jobs=1)["TRS5.sos"].compute()


def compute_starts(cube):
    return cube.sits.extract_phenology().compute().start.sel(season=0).dt.dayofyear


def print_phenology_table(cube, camera_days):
    composites = build_rival_input(cube)
    pixel_count = int(cube.notnull().any(("time", "band")).sum())
    jobs = {
        "geohsi, from the daily cube": (compute_starts, cube),
        "zeit-cdts, from the daily cube": (
            lambda cube: compute_rival_starts(build_rival_input(cube)),
            cube,
        ),
        "geohsi, from the composites": (compute_starts, composites),
        "zeit-cdts, from the composites": (compute_rival_starts, composites),
    }
    print("| Phenology | CPU s | Wall s | Start in 2023 (pixels dated) | In 2024 |")
    print("|---|---|---|---|---|")
    print("| Cameras | | | {:.1f} | {:.1f} |".format(*camera_days))
    for title, (function, argument) in jobs.items():
        starts, cpu_seconds, wall_seconds = time_call(function, argument)
        days = [starts.sel(year=year) for year in YEARS]
        cells = [f"{day.median():.0f} ({day.count() / pixel_count:.0%})" for day in days]
        print(f"| {title} | {cpu_seconds:.2f} | {wall_seconds:.2f} | {' | '.join(cells)} |")


def print_composite_table(cube):
    actual, *own_seconds = time_call(lambda: cube.sits.compute_composite("MS").compute())
    expected, *rival_seconds = time_call(lambda: cube.resample(time="MS").median())
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    print("\n| Monthly median | CPU s | Wall s |\n|---|---|---|")
    print("| geohsi | {:.2f} | {:.2f} |".format(*own_seconds))
    print("| xarray | {:.2f} | {:.2f} |".format(*rival_seconds))


def write_phenology(clock, store):
    with clock():
        seasons = geohsi.open_series(store).sits.extract_phenology()
        geohsi.write_zarr(seasons, store.with_name("seasons.zarr"), overwrite=True)


def print_memory_table(cube):
    print("\n| Store to store | Wall s | Peak GB |\n|---|---|---|")
    for area in (1, 10):
        repeated = xr.concat([cube.chunk()] * area, "x")
        repeated["x"] = float(cube.x[0]) + 3.0 * np.arange(repeated.sizes["x"])
        with tempfile.TemporaryDirectory() as directory:
            store = Path(directory) / "cube.zarr"
            geohsi.write_zarr(repeated, store)
            result = measure(write_phenology, store)
        print(f"| {area} x the area | {result.seconds:.1f} | {result.gigabytes:.2f} |")


def main():
    data_directory = Path(os.environ["GEOHSI_DATA"])
    cube = geohsi.open_series(data_directory / "planet-harv").compute()
    half_rise_days = np.load(data_directory / "phenocam-harvard.npz")["rising"][..., 2]
    with dask.config.set(scheduler="synchronous"):
        print_phenology_table(cube, np.nanmedian(half_rise_days, axis=0))
        print_composite_table(cube)
    print_memory_table(cube)


if __name__ == "__main__":
    main()
