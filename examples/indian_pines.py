"""Map the real Indian Pines scene from some of its labels, and test the map on the rest."""

import argparse
import warnings
from pathlib import Path

import matplotlib.pyplot as plt

import geohsi
from geohsi.datasets import open_indian_pines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the output directory")
    parser.add_argument("--network", default="auto")
    parser.add_argument("--train", type=float, default=0.5, help="the training fraction")
    parser.add_argument("--method", choices=["blocks", "random"], default="blocks")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    scene, labels = open_indian_pines()
    # Some classes are one small field, which leaves no test pixels outside the buffer.
    with warnings.catch_warnings(
        record=True, action="always", category=geohsi.GeohsiWarning
    ) as caught_warnings:
        train, test = geohsi.split_labels(
            labels, train=args.train, method=args.method, seed=args.seed
        )
        model = scene.hsi.fit(train, network=args.network, epochs=args.epochs, seed=args.seed)
    print(model, *(warning.message for warning in caught_warnings), sep="\n\n", end="\n\n")
    cover = scene.hsi.classify(model).compute()
    geohsi.write_geotiff(cover, args.output / "indian_pines.tif", overwrite=True)
    print(geohsi.assess(cover, test, train=train))

    figure, axes = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
    geohsi.plot_map(train, ax=axes[0], legend=False).set_title(
        "Training labels (Purdue University)"
    )
    geohsi.plot_map(test, ax=axes[1], legend=False).set_title("Test labels")
    geohsi.plot_map(cover, ax=axes[2]).set_title(model.title)
    figure.savefig(args.output / "indian_pines.png", dpi=120)
    print(f"\nWrote indian_pines.tif and .png in {args.output}")


if __name__ == "__main__":
    main()
