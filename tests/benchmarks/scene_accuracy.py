"""Accuracy on fourteen real tasks with fixed splits, beside a per-pixel SVM and a random forest."""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import geopandas
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import geohsi
from geohsi.datasets import open_indian_pines

MAX_BASELINE_LABELS = 6000
SPECIES_COUNT = 8
PLOT_FOLD_COUNT = 4


class LabelledScene(NamedTuple):
    """A scene and its labels. A split is a list of these, and a task is a list of splits."""

    scene: xr.Dataset
    train: xr.DataArray
    test: xr.DataArray


def load_splits(data_directory, name, scene, labels):
    """Read a file with a raster for each split, in which 1 marks training and 2 test pixels."""
    rasters = np.load(data_directory / "splits" / f"{name}.npy")
    return [[LabelledScene(scene, labels * (role == 1), labels * (role == 2))] for role in rasters]


def load_pines(data_directory, name):
    return load_splits(data_directory, name, *open_indian_pines())


def load_pines_695(data_directory, _):
    scene, directory = open_indian_pines()[0], data_directory / "indian-pines-splits"
    train = geohsi.open_labels(directory / "train695.tif", like=scene)
    test = geohsi.open_labels(directory / "test9671.tif", like=scene)
    return [[LabelledScene(scene, train, test)]]


def load_potsdam(data_directory, name):
    scene = geohsi.open_scene(data_directory / "enmap-potsdam/tiles/*.tif").compute()
    labels = geohsi.open_labels(data_directory / "enmap-potsdam/landcover.tif", like=scene)
    has_data = scene.spectra.notnull().any("band").values
    return load_splits(data_directory, name, scene, labels * has_data)


def load_samson(data_directory, name):
    arrays = np.load(data_directory / "samson.npz")
    scene = geohsi.open_scene(xr.DataArray(arrays["spectra"], dims=("band", "y", "x")))
    return load_splits(data_directory, name, scene, xr.DataArray(arrays["truth"], dims=("y", "x")))


def load_idtrees(data_directory, _):
    """Return the folds of a cross-validation over whole plots."""
    directory = data_directory / "idtrees"
    stems = pd.read_csv(directory / "Field/train_data.csv").drop_duplicates("indvdID")
    crowns = pd.concat(map(geopandas.read_file, sorted(directory.glob("ITC/*.shp"))))
    crowns = crowns.merge(stems, on="indvdID")
    species = list(crowns.taxonID.value_counts().index[:SPECIES_COUNT])
    splits = [[] for _ in range(PLOT_FOLD_COUNT)]
    for path in sorted(directory.glob("HSI/*.tif")):
        plot = geohsi.open_scene(path, lidar=directory / "CHM" / path.name).compute()
        labels = geohsi.open_labels(crowns, like=plot, column="taxonID", classes=species)
        test_fold = int(path.stem.split("_")[1]) % PLOT_FOLD_COUNT
        for fold, split in enumerate(splits):
            is_test = fold == test_fold
            split.append(LabelledScene(plot, labels * (not is_test), labels * is_test))
    return splits


def load_arrays(path, layer_count=None):
    """Return a scene, its reference codes where all bands have data, and all the file's arrays."""
    arrays, lidar = np.load(path), None
    if "lidar" in arrays:
        lidar = xr.DataArray(arrays["lidar"][:layer_count], dims=("layer", "y", "x"))
    spectra = xr.DataArray(arrays["spectra"].astype("f4"), dims=("band", "y", "x"))
    codes = xr.DataArray(arrays["truth"], dims=("y", "x")) * spectra.notnull().all("band")
    return geohsi.open_scene(spectra, lidar=lidar).compute(), codes, arrays


def load_random_pixels(file_name, count_per_class, draw_count, data_directory, _):
    scene, labels, _ = load_arrays(data_directory / file_name)
    splits = []
    for seed in range(draw_count):
        rng, is_train = np.random.default_rng(seed), np.zeros(labels.shape, bool)
        for code in np.setdiff1d(labels, [0]):
            pixels = np.flatnonzero(labels.values == code)
            is_train.flat[rng.choice(pixels, min(count_per_class, len(pixels) // 2), False)] = True
        splits.append([LabelledScene(scene, labels * is_train, labels * ~is_train)])
    return splits


def load_random_polygons(file_name, draw_count, data_directory, _):
    """Train on half of each class's polygons."""
    scene, labels, arrays = load_arrays(data_directory / file_name)
    splits, polygon_ids = [], arrays["group"]
    for seed in range(draw_count):
        rng, is_train = np.random.default_rng(seed), np.zeros(labels.shape, bool)
        for code in np.setdiff1d(labels, [0]):
            in_class = labels.values == code
            ids = rng.permutation(np.unique(polygon_ids[in_class]))
            is_train |= in_class & np.isin(polygon_ids, ids[: max(len(ids) // 2, 1)])
        splits.append([LabelledScene(scene, labels * is_train, labels * ~is_train)])
    return splits


def load_muufl_blocks(data_directory, name):
    scene, labels, _ = load_arrays(data_directory / "muufl.npz", layer_count=1)
    return load_splits(data_directory, name, scene, labels)


def load_pavia_fixed(data_directory, _):
    scene, _, arrays = load_arrays(data_directory / "pavia-university.npz")
    train, test = (xr.DataArray(arrays[name], dims=("y", "x")) for name in ("train", "test"))
    return [[LabelledScene(scene, train, test)]]


TASKS = {
    "pines-695": load_pines_695,
    "pines-10": load_pines,
    "pines-disjoint": load_pines,
    "pines-blocks": load_pines,
    "potsdam-blocks": load_potsdam,
    "samson-boxes": load_samson,
    "idtrees": load_idtrees,
    "muufl-10": partial(load_random_pixels, "muufl.npz", 10, 3),
    "muufl-150": partial(load_random_pixels, "muufl.npz", 150, 1),
    "muufl-blocks": load_muufl_blocks,
    "pavia-30": partial(load_random_pixels, "pavia-university.npz", 30, 3),
    "pavia-fixed": load_pavia_fixed,
    "chiapas-polygons": partial(load_random_polygons, "chiapas-landsat7.npz", 10),
    "carolina-polygons": partial(load_random_polygons, "north-carolina-landsat.npz", 4),
}
BASELINES = {
    "baseline-svm": make_pipeline(StandardScaler(), SVC(C=100)),
    "baseline-forest": RandomForestClassifier(100, random_state=0),
}


def extract_pixels(split, subset):
    """Return the features and codes of the labelled pixels of `subset`, "train" or "test"."""
    features, codes = [], []
    for item in split:
        labels = getattr(item, subset).values
        layers = np.vstack(list(item.scene.values()))
        features.append(layers[:, labels > 0].T)
        codes.append(labels[labels > 0])
    return np.nan_to_num(np.concatenate(features)), np.concatenate(codes)


def compute_accuracies(split, network):
    """Return the overall accuracy and the mean recall on the test pixels."""
    test_features, expected = extract_pixels(split, "test")
    if network in BASELINES:
        features, codes = extract_pixels(split, "train")
        indexes = np.random.default_rng(0).permutation(len(codes))[:MAX_BASELINE_LABELS]
        predicted = BASELINES[network].fit(features[indexes], codes[indexes]).predict(test_features)
    else:
        model = geohsi.fit([(item.scene, item.train) for item in split], network=network)
        predicted = np.concatenate(
            [
                item.scene.hsi.classify(model).values[item.test.values > 0]
                for item in split
                if item.test.any()
            ]
        )
    is_correct = pd.Series(predicted == expected)
    return is_correct.mean(), is_correct.groupby(expected).mean().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the scenes and of splits/")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--networks", nargs="+", default=["auto", "discriminant", *BASELINES])
    args = parser.parse_args()
    warnings.simplefilter("ignore", geohsi.GeohsiWarning)
    for name in args.tasks:
        splits = TASKS[name](args.data, name)
        for network in args.networks:
            start = time.perf_counter()
            accuracies = [compute_accuracies(split, network) for split in splits]
            overall, average = 100 * np.mean(accuracies, axis=0)
            seconds = (time.perf_counter() - start) / len(splits)
            print(
                f"{name:16}{network:16}{overall:5.1f} / {average:5.1f}{seconds:5.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
