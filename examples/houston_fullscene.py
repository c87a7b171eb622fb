"""Train LiSTNet, or another network, on Houston 2013 and map the whole scene.

Pass the directory of your copy. Without one, the same steps run on a simulated scene.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt

import geohsi
from geohsi.datasets import open_houston, simulate_houston

FILE_ROLES = ("hsi", "lidar", "train", "test")


def train_and_map(directory, paths, output_directory, *, title, stem, **fit_options):
    scene, train, test = open_houston(directory, **paths)
    sizes = scene.sizes
    print(f"{title}: {sizes['y']} x {sizes['x']} pixels, {sizes['band']} bands and LiDAR")

    model = scene.hsi.fit(train, **fit_options)
    model.save(output_directory / f"{stem}.safetensors", overwrite=True)

    start = time.perf_counter()
    geohsi.write_geotiff(
        scene.hsi.classify(model), output_directory / f"{stem}.tif", overwrite=True
    )
    print(f"Mapped the scene in {time.perf_counter() - start:.0f} s\n")

    cover = geohsi.open_labels(output_directory / f"{stem}.tif", like=scene)
    print(geohsi.assess(cover, test))
    figure, ax = plt.subplots(figsize=(16, 3.6), layout="constrained")
    geohsi.plot_map(cover, ax=ax).set_title(title)
    figure.savefig(output_directory / f"{stem}.png", dpi=150)
    print(f"\nWrote {stem}.tif, .png and .safetensors in {output_directory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="the directory of Houston 2013")
    for name in FILE_ROLES:
        parser.add_argument(f"--{name}", type=Path, help=f"the {name} file, if it is not found")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the output directory")
    parser.add_argument("--network", default="listnet", help="or auto, discriminant, cnn3d...")
    parser.add_argument("--recipe", choices=["fast", "reference"], default="fast")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    paths = {name: getattr(args, name) for name in FILE_ROLES}
    fit_options = {"network": args.network, "recipe": args.recipe, "epochs": args.epochs}

    if args.directory or any(paths.values()):
        train_and_map(
            args.directory, paths, args.output, title="Houston 2013", stem="houston", **fit_options
        )
        return
    print("No directory given, so this run uses a SIMULATED scene of Houston's size.")
    with tempfile.TemporaryDirectory() as directory:
        simulate_houston(directory)
        fit_options["epochs"] = args.epochs or 4
        train_and_map(
            directory, {}, args.output, title="Simulated scene", stem="simulated", **fit_options
        )
    print("The scene is simulated: these figures say nothing about accuracy on real data.")


if __name__ == "__main__":
    try:
        main()
    except geohsi.GeohsiError as error:
        sys.exit(f"Error: {error}")
