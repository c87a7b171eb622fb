"""The RMSE of predicted values on real scenes, beside a forest and partial least squares."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.cross_decomposition import PLSRegression

import geohsi


def load_canopy_plots(data_directory):
    """Return training and test pairs of spectra and canopy height. Every fourth plot is a test."""
    train, test = [], []
    for path in sorted((data_directory / "idtrees/HSI").glob("*.tif")):
        scene = geohsi.open_scene(path).compute()
        heights = geohsi.open_values(
            data_directory / "idtrees/CHM" / path.name, like=scene, check=False
        )
        is_test = int(path.stem.split("_")[1]) % 4 == 0
        (test if is_test else train).append((scene, heights.compute()))
    return train, test


def evaluate_canopy_height(data_directory, networks):
    train, test = load_canopy_plots(data_directory)
    for name, options in networks.items():
        model = geohsi.fit(train, **options)
        predictions = [scene.hsi.predict(model) for scene, _ in test]
        report = geohsi.assess(predictions, [heights for _, heights in test])
        print(
            f"canopy height        {name:14}{report.rmse:7.2f} m   R² {report.r2:.2f}", flush=True
        )


def evaluate_vegetation_fraction(data_directory, networks):
    scene = geohsi.open_scene(str(data_directory / "enmap-potsdam/tiles/*.tif")).compute()
    points = data_directory / "enmap-potsdam/vegetation-fraction.gpkg"
    values = geohsi.open_values(points, like=scene, column="vegetation_fraction")
    for name, options in networks.items():
        runs = [geohsi.cross_validate(scene, values, seed=seed, **options) for seed in range(3)]
        rmse, pls_rmse = np.mean([(run.network.rmse, run.baseline.rmse) for run in runs], axis=0)
        print(f"vegetation fraction  {name:14}{rmse:7.3f}     baseline {pls_rmse:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of idtrees/ and enmap-potsdam/")
    parser.add_argument("networks", nargs="*", default=["auto", "forest", "pls"])
    args = parser.parse_args()
    pls = {"network": PLSRegression(15), "components": None}
    networks = {name: pls if name == "pls" else {"network": name} for name in args.networks}
    evaluate_canopy_height(args.data, networks)
    evaluate_vegetation_fraction(args.data, networks)


if __name__ == "__main__":
    main()
