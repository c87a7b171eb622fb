"""Hide clear values of real cubes in five ways, fill them, and print each method's error."""

import argparse
import time
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import geohsi

SITES = {  # the path of each cube, and the arguments that open it
    "planet-harv": ("planet-harv", {}),
    "sentinel2-romania": (
        "sentinel2-romania/cube.nc",
        {"bands": ["B3", "B4", "B8A", "B11"], "scale": 1e-4, "cloud": "SCL", "clear": [4, 5, 6, 7]},
    ),
    "cbers-cerrado": (
        "cbers-cerrado",
        {"bands": ["B13", "B14", "B15", "B16"], "scale": 1e-4, "cloud": "CMASK", "clear": 0},
    ),
}
FOLD_COUNT = 7
GAP_DAYS = 60
MAX_END_DAYS = 150
FIRST_SEED = 100  # the defaults were chosen on masks with seeds below 20


def build_masks(cube, rng):
    """Return the masks "gap", "days", "cloud" and "shapes", which hide different dates."""
    days = (cube.time - cube.time[0]).dt.days.to_numpy()
    is_missing = cube.isnull().any("band")
    cloud_fractions = is_missing.where(~is_missing.all("time")).mean(["y", "x"]).to_numpy()
    is_interior = (days > GAP_DAYS) & (days < days[-1] - GAP_DAYS)
    centre = rng.choice(days[is_interior & (cloud_fractions < 0.5)])
    is_in_gap = np.abs(days - centre) <= GAP_DAYS / 2
    folds = np.where(is_in_gap, -1, rng.permutation(len(days)) % FOLD_COUNT)
    folds = xr.DataArray(folds, {"time": cube.time})

    axis = cube[rng.choice(["y", "x"])]
    is_in_half = (axis < axis.mean()) ^ (rng.random() < 0.5)
    cloudy_dates = np.flatnonzero((cloud_fractions > 0.15) & (cloud_fractions < 0.8))
    shapes = is_missing.copy(data=is_missing.to_numpy()[rng.choice(cloudy_dates, len(days))])
    return {
        "gap": folds == -1,
        "days": folds == 0,
        "cloud": (folds == 1) & is_in_half,
        "shapes": (folds == 2) & shapes,
    }


def truncate_series(cube, rng):
    """Return the cube without a random part of its last quarter, and a mask of its new end."""
    span = cube.indexes["time"][-1] - cube.indexes["time"][0]
    last_date = cube.indexes["time"][-1] - span * rng.uniform(0, 0.25)
    truncated = cube.sel(time=cube.time <= last_date)
    hidden_span = min(pd.Timedelta(days=MAX_END_DAYS), span / 5)
    return truncated, {"end": truncated.time > last_date - hidden_span}


def fill_with_monthly_median(cube, is_hidden):
    """Fill with each pixel's median of the same month, and linearly where it has none."""
    visible = cube.where(~is_hidden).transpose(*cube.dims)
    medians = visible.groupby("time.month").median().sel(month=cube.time.dt.month, drop=True)
    return visible.fillna(medians).sits.reconstruct(method="linear")


def fill_with_dineof(cube, is_hidden):
    """Fill one band at a time with pydineof, and the wholly empty dates linearly."""
    from pydineof import run_2D  # not a dependency

    visible = cube.where(~is_hidden).dropna("time", how="all")
    is_ever_clear = visible.notnull().any("time").all("band")
    bands = [
        run_2D(visible.sel(band=band), is_ever_clear, nev=10, ncv=16, seed=0) for band in cube.band
    ]
    filled = visible.fillna(xr.concat(bands, "band").reindex_like(visible))
    return filled.reindex(time=cube.time).sits.reconstruct(method="linear")


def score_methods(cube, masks, is_contaminated, extra_methods):
    """Return a table of errors over linear interpolation's, with a column for each mask."""
    is_hidden = reduce(or_, masks.values())

    def fill(model=None, **options):
        return cube.sits.reconstruct(model, mask=is_hidden, progress=False, **options).compute()

    def average_by_mask(values):
        return pd.Series({name: float(values.where(mask).mean()) for name, mask in masks.items()})

    default = fill(quality=True)
    results = {
        "auto": default.reflectance,
        "whittaker": fill(method="whittaker"),
        "whittaker with same_day": fill(method="whittaker", same_day=True),
        "monthly median": fill_with_monthly_median(cube, is_hidden),
    }
    if "bert" in extra_methods:
        model = cube.sits.pretrain(mask=is_hidden, progress=False)
        results |= {"auto with a model": fill(model), "bert": fill(model, method="bert")}
    if "pydineof" in extra_methods:
        results["pydineof"] = fill_with_dineof(cube, is_hidden)

    errors = {name: abs(filled - cube).compute() for name, filled in results.items()}
    baseline = abs(fill(method="linear") - cube)
    rows = {
        name: average_by_mask(error) / average_by_mask(baseline) for name, error in errors.items()
    }
    clean_errors = average_by_mask(errors["auto"].where(~is_contaminated))
    rows["auto, on screened values"] = clean_errors / average_by_mask(
        baseline.where(~is_contaminated)
    )
    is_covered = (errors["auto"] <= default.error).where(errors["auto"].notnull())
    rows["within auto's 90 % interval"] = average_by_mask(is_covered)
    rows["auto minus whittaker"] = rows["auto"] - rows["whittaker"]
    return pd.DataFrame(rows).T


def measure_sparse_coverage(cube, clear_count, rng):
    """Return the intervals' coverage for a tenth of the pixels that keep `clear_count` dates."""
    is_clear = cube.notnull().all("band")
    ranks = np.where(is_clear, rng.random(is_clear.shape), 2).argsort(axis=0).argsort(axis=0)
    is_sparse = rng.random(is_clear.shape[1:]) < 0.1
    return measure_coverage(cube, is_clear.copy(data=(ranks >= clear_count) & is_sparse))


def measure_unseen_coverage(cube, side):
    """Return the intervals' coverage in a square whose brightest third is hidden on some dates."""
    crop = cube.isel(y=slice(2, 2 + side), x=slice(2, 2 + side))
    brightness = (crop / crop.median(["time", "y", "x"])).median("time").mean("band")
    is_selected = xr.DataArray(np.arange(len(crop)) % 4 == 1, dims="time")
    is_selected &= crop.notnull().mean(["band", "y", "x"]) > 0.8
    return measure_coverage(crop, is_selected & (brightness > float(brightness.quantile(2 / 3))))


def measure_coverage(cube, mask):
    result = cube.sits.reconstruct(mask=mask, quality=True).compute()
    errors = abs(result.reflectance - cube)
    return float((errors <= result.error).where(mask & errors.notnull()).mean())


def measure_cpu_seconds(cube, method):
    start = time.process_time()
    cube.sits.reconstruct(method=method, progress=False).compute()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the cubes")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=SITES)
    parser.add_argument("--also", nargs="+", choices=["bert", "pydineof"], default=[])
    parser.add_argument("--draws", type=int, default=20, help="the number of random sets of masks")
    args = parser.parse_args()
    for site in args.sites:
        path, options = SITES[site]
        cube = geohsi.open_series(args.data / path, **options).compute()
        is_contaminated = cube.sits.screen().compute()
        tables = []
        for seed in range(FIRST_SEED, FIRST_SEED + args.draws):
            rng = np.random.default_rng(seed)
            cases = (cube, build_masks(cube, rng)), truncate_series(cube, rng)
            scores = [score_methods(*case, is_contaminated, args.also) for case in cases]
            tables.append(pd.concat(scores, axis=1))
        by_row = pd.concat(tables).groupby(level=0, sort=False)
        summary = by_row.mean()
        summary.loc["its standard error"] = by_row.sem().loc["auto minus whittaker"]
        print(site, summary.round(3), sep="\n")

        rng = np.random.default_rng(FIRST_SEED)
        for count in (1, 4):
            coverage = measure_sparse_coverage(cube, count, rng)
            print(f"Coverage with {count} clear dates: {coverage:.2f}")
        for side in (10, 45):
            coverage = measure_unseen_coverage(cube, side)
            print(f"Coverage on unseen ground, {side} x {side}: {coverage:.2f}")
        for method in ("linear", "whittaker", "auto"):
            print(f"{method}: {measure_cpu_seconds(cube, method):.2f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
