"""Put real clouds back into clear cubes, and count how many of them `sits.screen` detects."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import xarray as xr

import geohsi

FOLD_COUNT = 5  # each fold restores the clouds of every fifth date
ENDPOINT_COUNT = 12  # cloudy dates that are tested as the first and as the last date
UDM2_CLOUD_BAND = 5


def open_planet(directory):
    """Return the clear cube, and a cube of only the values that UDM2 labels as cloud."""
    cube = geohsi.open_series(directory).compute()
    with tempfile.TemporaryDirectory() as cloud_directory:
        for image in directory.rglob("*_SR*.tif"):
            udm2 = next(image.parent.glob(image.name.split("_3B_")[0] + "_3B_udm2*.tif"))
            with rasterio.open(udm2) as file:
                layers, profile = file.read(), file.profile
            layers[0] = layers[UDM2_CLOUD_BAND]
            with rasterio.open(Path(cloud_directory, udm2.name), "w", **profile) as file:
                file.write(layers)
            Path(cloud_directory, image.name).symlink_to(image.resolve())
        clouds = geohsi.open_series(cloud_directory, like=cube).compute()
    return cube, clouds.reindex(time=cube.time)


def open_sentinel2(directory):
    options = {"bands": ["B3", "B4", "B8A", "B11"], "scale": 1e-4, "cloud": "SCL"}
    return [
        geohsi.open_series(directory / "cube.nc", clear=codes, **options).compute()
        for codes in ([4, 5, 6, 7], [8, 9])
    ]


def open_cbers(directory):
    options = {"bands": ["B13", "B14", "B15", "B16"], "scale": 1e-4, "cloud": "CMASK"}
    return [geohsi.open_series(directory, clear=code, **options).compute() for code in (0, 4)]


def measure_endpoint_recall(cube, clouds, is_cloud, sensitivity):
    """Return the fraction of clouds detected when the series is cut to start or end on them."""
    dates = np.flatnonzero(is_cloud.mean(["y", "x"]) > 0.1)
    dates = dates[(dates >= 4) & (dates < len(cube) - 4)]
    detected_count = cloud_count = 0
    for date in np.random.default_rng(0).permutation(dates)[:ENDPOINT_COUNT]:
        restored = cube.copy()
        restored[date] = cube[date].fillna(clouds[date])
        for part, index in ((restored[date:], 0), (restored[: date + 1], -1)):
            is_detected = part.sits.screen(sensitivity=sensitivity)[index]
            detected_count += int((is_detected & is_cloud[date]).sum())
            cloud_count += int(is_cloud[date].sum())
    return detected_count / cloud_count


def score_screen(cube, clouds, sensitivity):
    is_clear = cube.notnull().all("band")
    is_cloud = clouds.notnull().all("band") & ~is_clear
    is_between_clear = is_clear.shift(time=1, fill_value=False)
    is_between_clear &= is_clear.shift(time=-1, fill_value=False)
    folds = xr.DataArray(np.arange(len(cube)) % FOLD_COUNT, dims="time")
    is_detected = xr.zeros_like(is_clear)
    for fold in range(FOLD_COUNT):
        is_restored = is_cloud & (folds == fold)
        restored = cube.where(~is_restored, clouds)
        is_detected |= is_restored & restored.sits.screen(sensitivity=sensitivity).compute()

    start = time.process_time()
    is_marked = cube.sits.screen(sensitivity=sensitivity).compute()
    seconds = time.process_time() - start
    clear_fractions = is_clear.mean(["y", "x"])
    is_cloudless = is_clear & (clear_fractions > 0.97 * clear_fractions.max())
    return {
        "detected between clear dates": float(
            is_detected.where(is_cloud & is_between_clear).mean()
        ),
        "detected anywhere": float(is_detected.where(is_cloud).mean()),
        "detected at an end": measure_endpoint_recall(cube, clouds, is_cloud, sensitivity),
        "clear values marked": float(is_marked.where(is_clear).mean()),
        "marked on cloudless dates": float(is_marked.where(is_cloudless).mean()),
        "CPU seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the three cubes")
    parser.add_argument("--sensitivity", type=float, nargs="+", default=[1, 2])
    args = parser.parse_args()
    readers = {
        "planet-harv": open_planet,
        "sentinel2-romania": open_sentinel2,
        "cbers-cerrado": open_cbers,
    }
    scores = {}
    for site, open_site in readers.items():
        cube, clouds = open_site(args.data / site)
        for sensitivity in args.sensitivity:
            scores[site, sensitivity] = score_screen(cube, clouds, sensitivity)
    print(pd.DataFrame(scores).round(3).to_string())


if __name__ == "__main__":
    main()
