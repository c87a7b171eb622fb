"""Classes and values from real series, beside a forest and partial least squares."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import xarray as xr
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score
from sklearn.model_selection import RepeatedStratifiedKFold

import geohsi
from geohsi.labels.samples import LabelledPixels
from geohsi.metrics.baselines import predict_with_baseline

TABLES = {"sentinel2-rondonia": (3, 3), "cbers-cerrado": (5, 1)}  # fold and repeat counts


def load_table(path):
    samples = np.load(path)
    dates = np.atleast_2d(samples["dates"])[0].astype("datetime64[ns]")
    coords = {"time": dates, "band": samples["bands"]}
    return xr.DataArray(samples["values"], coords, ("sample", "time", "band")), samples["label"]


def predict_class_names(network, train, labels, test, seed):
    if network == "baseline":
        forest = RandomForestClassifier(300, random_state=seed)
        forest.fit(train.values.reshape(len(train), -1), labels)
        return forest.predict(test.values.reshape(len(test), -1))
    model = train.sits.fit(labels, network=network, seed=seed, progress=False)
    return np.array(model.legend.display_names)[test.sits.classify(model).values - 1]


def evaluate_classes(data_directory, name, networks, labels_per_class):
    table, labels = load_table(data_directory / f"{name}-samples.npz")
    fold_count, repeat_count = TABLES[name]
    splitter = RepeatedStratifiedKFold(n_splits=fold_count, n_repeats=repeat_count, random_state=0)
    scores, class_names = defaultdict(list), np.unique(labels)
    for seed, (train, test) in enumerate(splitter.split(labels, labels)):
        if labels_per_class:
            rng = np.random.default_rng(seed)
            groups = [train[labels[train] == class_name] for class_name in class_names]
            train = np.ravel([rng.choice(group, labels_per_class, False) for group in groups])
        for network in networks:
            predicted = predict_class_names(network, table[train], labels[train], table[test], seed)
            recalls = recall_score(labels[test], predicted, average=None)
            scores[network].append([np.mean(predicted == labels[test]), *recalls])
    print(f"{name}: overall, {', '.join(class_names)}")
    for network, fold_scores in scores.items():
        means = np.mean(fold_scores, axis=0)
        print(f"{network:14}", *(f"{mean:7.1%}" for mean in means), flush=True)


def evaluate_tree_cover(data_directory, networks):
    """Train on the western half of the site, and test on the eastern half."""
    directory, bands = data_directory / "sentinel2-romania", ["B3", "B4", "B8A", "B11"]
    cube = geohsi.open_series(
        directory / "cube.nc", bands=bands, scale=1e-4, cloud="SCL", clear=[4, 5, 6, 7]
    )
    cube = cube.sel(time="2018").compute()
    cover = geohsi.open_values(directory / "tree-cover-2018.tif", like=cube)
    is_west = cube.x < cube.x.median()
    train, test = cover.where(is_west), cover.where(~is_west)
    for network in networks:
        if network == "baseline":
            labels = LabelledPixels.from_scene(train, cube)
            layers = cube.sits.reconstruct(method="linear").values.reshape(-1, *cover.shape)
            train_features = layers[:, labels.rows, labels.columns].T
            all_features = layers.reshape(len(layers), -1).T
            values = predict_with_baseline(labels, train_features, all_features, seed=0)
            predicted = cover.copy(data=values.reshape(cover.shape))
        else:
            predicted = cube.sits.predict(cube.sits.fit(train, network=network, progress=False))
        report = geohsi.assess(predicted, test)
        print(f"tree cover  {network:14}RMSE {report.rmse:.2f}  R² {report.r2:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    networks, tasks = ["baseline", "auto", "discriminant", "bert"], [*TABLES, "tree-cover"]
    parser.add_argument("data", type=Path, help="the directory of the tables and the cube")
    parser.add_argument("--networks", nargs="+", default=networks)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--labels-per-class", type=int, help="subsample the training labels")
    args = parser.parse_args()
    for task in args.tasks:
        if task in TABLES:
            evaluate_classes(args.data, task, args.networks, args.labels_per_class)
        else:
            evaluate_tree_cover(args.data, args.networks)


if __name__ == "__main__":
    main()
