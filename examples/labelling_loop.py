"""Map Indian Pines from suggested labels, and validate the map on a stratified random sample.

The scene's reference map stands in for the analyst who would label the points in QGIS.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import geohsi
from geohsi.datasets import open_indian_pines


def fill_in_labels(points, reference):
    """Return the points with the class names of the reference map in their `label` column."""
    names = dict(zip(reference.class_codes, reference.class_names, strict=True))
    codes = reference.to_numpy()[points["row"], points["column"]]
    return points.assign(label=[names[code] for code in codes])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="output directory")
    parser.add_argument("--rounds", type=int, default=8, help="rounds of 20 after the first 40")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    scene, reference = open_indian_pines()
    is_known = reference > 0
    model, paths = None, []
    for number, count in enumerate([40] + [20] * args.rounds, 1):
        points = scene.hsi.suggest_labels(count, model=model, candidates=is_known, seed=args.seed)
        paths.append(args.output / f"round-{number}.gpkg")
        geohsi.write_points(fill_in_labels(points, reference), paths[-1], overwrite=True)
        labels = geohsi.open_labels(paths, like=scene)
        model = scene.hsi.fit(labels, seed=args.seed, progress=False)
        print(
            f"Round {number}: {int((labels > 0).sum())} labels, {len(model.legend.codes)} classes"
        )

    suspects = geohsi.find_label_errors(scene, labels, seed=args.seed)
    print("\nThe labels to check first:", suspects.drop(columns="geometry").head(), sep="\n")

    cover = scene.hsi.classify(model, mask=~is_known).compute()
    geohsi.write_geotiff(cover, args.output / "labelling_loop.tif", overwrite=True)
    sample = fill_in_labels(geohsi.sample_validation_points(cover, 300, seed=args.seed), reference)
    print("", geohsi.assess(cover, geohsi.open_labels(sample, like=scene), areas=True), sep="\n")

    figure, axes = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
    geohsi.plot_scene(scene, "false", ax=axes[0]).set_title("Suggested points")
    rows, columns = (labels > 0).to_numpy().nonzero()
    axes[0].scatter(scene.x[columns], scene.y[rows], s=14, c="yellow", edgecolors="black")
    geohsi.plot_map(scene.hsi.compute_novelty(model), ax=axes[1]).set_title("Novelty")
    geohsi.plot_map(cover, ax=axes[2]).set_title(f"Map from {len(rows)} labels")
    figure.savefig(args.output / "labelling_loop.png", dpi=120)
    print(f"\nWrote the points, labelling_loop.tif and labelling_loop.png in {args.output}")


if __name__ == "__main__":
    main()
