"""Validation samples of real maps: the coverage of their intervals, and their time and memory.

With --held-out, it instead compares the default model's own estimate and its confidence with its
accuracy on the test labels of scene_accuracy.py. The real data is read from GEOHSI_DATA.
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from measuring import measure
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier

import geohsi
from geohsi.datasets import open_indian_pines

POINT_COUNT = 500
TRAINING_PIXEL_COUNT = 400
MAP_SIDE = 4096


def load_scenes(data):
    """Yield the name, the spectra (band, y, x) and the reference codes (y, x) of each scene."""
    scene, labels = open_indian_pines()
    yield "Indian Pines", scene.spectra.values, labels.values
    for name, file in [("Pavia University", "pavia-university.npz"), ("MUUFL", "muufl.npz")]:
        arrays = np.load(data / file)
        yield name, arrays["spectra"], arrays["truth"]
    scene = geohsi.open_scene(data / "enmap-potsdam/tiles/*.tif").compute()
    labels = geohsi.open_labels(data / "enmap-potsdam/landcover.tif", like=scene)
    yield "Potsdam", scene.spectra.values, labels.values * scene.spectra[50].notnull().values


def classify_reference_pixels(spectra, truth):
    """Return the maps of a forest and of a linear discriminant, with 0 where `truth` is 0."""
    pixels, codes = np.nan_to_num(spectra[:, truth > 0].T.astype(float)), truth[truth > 0]
    train = np.random.default_rng(0).choice(len(codes), TRAINING_PIXEL_COUNT, replace=False)
    features = PCA(20, random_state=0).fit(pixels[train]).transform(pixels)
    maps = []
    for classifier in RandomForestClassifier(30, random_state=0), LinearDiscriminantAnalysis():
        mapped = np.zeros(truth.shape, np.uint8)
        mapped[truth > 0] = classifier.fit(features[train], codes[train]).predict(features)
        maps.append(xr.DataArray(mapped, dims=("y", "x"), attrs={"nodata": 0}))
    return maps


def measure_coverage(maps, truth, sample_count):
    """Return rows for samples of the first map, which are used on both maps."""
    true_areas = pd.Series(truth[truth > 0]).astype(str).value_counts()
    accuracies = [np.mean(cover.values[truth > 0] == truth[truth > 0]) for cover in maps]
    accuracy_hits, area_hits = np.zeros((2, len(maps), sample_count))
    for seed in range(sample_count):
        points = geohsi.sample_validation_points(maps[0], POINT_COUNT, seed=seed)
        points["label"] = truth[points["row"], points["column"]]
        labels = geohsi.open_labels(points, like=maps[0])
        for index, cover in enumerate(maps):
            adjusted = geohsi.assess(cover, labels).adjusted
            error = adjusted.overall_accuracy - accuracies[index]
            accuracy_hits[index, seed] = abs(error) <= adjusted.margin
            # A class that neither the map nor the sample has gets no interval, which is a miss.
            table = adjusted.per_class.reindex(true_areas.index)
            area_hits[index, seed] = ((table.area - true_areas).abs() <= table.area_margin).mean()
    return zip(accuracies, accuracy_hits.mean(axis=1), area_hits.mean(axis=1), strict=True)


def sample_with_geohsi(clock, path):
    import geopandas  # noqa: F401  (neither job is timed with its imports)

    sample_validation_points = geohsi.sample_validation_points
    start = time.process_time()
    with clock():
        sample_validation_points(path, POINT_COUNT)
    return f"{time.process_time() - start:.2f}"


def sample_with_numpy(clock, path):
    start, rng = time.process_time(), np.random.default_rng(0)
    with clock(), rasterio.open(path) as file:
        codes = file.read(1)
        classes, counts = np.unique_counts(codes[codes != file.nodata])
        for code, count in zip(classes, counts, strict=True):
            size = round(POINT_COUNT * count / counts.sum())
            rng.choice(np.flatnonzero(codes == code), size, replace=False)
    return f"{time.process_time() - start:.2f}"


def write_repeated_map(codes, height, path):
    """Write the classified pixels of a map, repeated to fill `height` rows."""
    pixels = np.resize(codes[codes > 0], (height, MAP_SIDE))
    profile = {"crs": "EPSG:32632", "transform": rasterio.Affine(2, 0, 5e5, 0, -2, 5e6)}
    profile |= {"nodata": 0, "tiled": True, "compress": "deflate"}
    with rasterio.open(path, "w", "GTiff", MAP_SIDE, height, 1, dtype="uint8", **profile) as file:
        file.write(pixels, 1)


def print_speed(codes):
    print("\n| Pixels | Sampler | Wall time | CPU time | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for height in MAP_SIDE, 10 * MAP_SIDE:
            write_repeated_map(codes, height, path := Path(directory) / f"{height}.tif")
            for name, job in [("geohsi", sample_with_geohsi), ("NumPy", sample_with_numpy)]:
                seconds, gigabytes, cpu_seconds = measure(job, path)
                print(
                    f"| {height * MAP_SIDE:,} | {name} | {seconds:.2f} s | {cpu_seconds} s "
                    f"| {gigabytes:.2f} GB |",
                    flush=True,
                )


def print_coverage(data, sample_count):
    print("| Scene | Map | True accuracy | Accuracy covered | Areas covered |")
    print("|---|---|---|---|---|")
    for name, spectra, truth in load_scenes(data):
        rows = measure_coverage(classify_reference_pixels(spectra, truth), truth, sample_count)
        for title, row in zip(["stratified", "other"], rows, strict=True):
            print(f"| {name} | {title} |", *(f"{value:.1%} |" for value in row), flush=True)


def print_held_out_estimates(data):
    from scene_accuracy import TASKS

    print("| Task | Test accuracy | Held-out estimate | Interval holds it | Mean confidence |")
    print("|---|---|---|---|---|")
    for name, load_draws in TASKS.items():
        rows = []
        for draw in load_draws(data, name):
            model = geohsi.fit([(scene, train) for scene, train, _ in draw], progress=False)
            tests = [(scene, test.values) for scene, _, test in draw if test.any()]
            truth = np.concatenate([test[test > 0] for _, test in tests])
            probabilities = np.hstack(
                [scene.hsi.probabilities(model).values[:, test > 0] for scene, test in tests]
            )
            accuracy = np.mean(np.take(model.legend.codes, probabilities.argmax(axis=0)) == truth)
            low, high = model.held_out.interval or (np.nan, np.nan)
            confidence = np.nanmean(probabilities.max(axis=0))
            rows.append((accuracy, model.held_out.accuracy, low <= accuracy <= high, confidence))
        table = pd.DataFrame(rows, dtype=float)
        accuracy, estimate, _, confidence = 100 * table.mean()
        hits = f"{table[2].sum():.0f} of {table[1].count()}"
        print(
            f"| {name} | {accuracy:.1f} | {estimate:.1f} | {hits} | {confidence:.1f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--samples", type=int, default=200, help="for each map; 0 measures only speed"
    )
    parser.add_argument("--held-out", action="store_true")
    arguments, data = parser.parse_args(), Path(os.environ["GEOHSI_DATA"])
    warnings.simplefilter("ignore", geohsi.GeohsiWarning)
    if arguments.held_out:
        print_held_out_estimates(data)
        return
    if arguments.samples:
        print_coverage(data, arguments.samples)
    arrays = np.load(data / "muufl.npz")
    print_speed(classify_reference_pixels(arrays["spectra"], arrays["truth"])[0].values)


if __name__ == "__main__":
    main()
