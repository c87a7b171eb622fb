"""Hide a July and August of a PlanetScope delivery, reconstruct them, and compare.

Pass the delivery's directory or zip. Without one, the same steps run on a small simulated delivery.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import geohsi
from geohsi.datasets import simulate_delivery

CROP_SIDE = 128  # pixels


def compare_methods(source, output_directory, *, title, epochs):
    cube = geohsi.open_series(source)
    print(f"{title}: {dict(cube.sizes)}")
    for dim in ("y", "x"):
        start = max((cube.sizes[dim] - CROP_SIDE) // 2, 0)
        cube = cube.isel({dim: slice(start, start + CROP_SIDE)})
    cube = cube.compute()

    is_summer = cube.time.dt.month.isin([7, 8])
    if not cube.isel(time=is_summer).notnull().any():
        sys.exit("Error: the delivery has no clear pixel in July or August to hide.")
    is_hidden = is_summer & (cube.time.dt.year == cube.time.dt.year[is_summer].max())
    is_residual_cloud = cube.sits.screen(mask=is_hidden).compute()
    model = cube.sits.pretrain(mask=is_residual_cloud | is_hidden, epochs=epochs)
    filled = {
        "auto": cube.sits.reconstruct(model, mask=is_hidden).compute(),
        "whittaker": cube.sits.reconstruct(mask=is_hidden, method="whittaker").compute(),
        "linear": cube.sits.reconstruct(mask=is_hidden, method="linear").compute(),
    }
    print("Mean absolute error on the hidden values:")
    for method, result in filled.items():
        print(f"  {method:10} {float(abs(result - cube).isel(time=is_hidden).mean()):.4f}")

    # The clouds that Planet's mask missed would be spikes in the NDVI, so they are replaced too.
    weekly = cube.sits.reconstruct(model, mask=is_residual_cloud | is_hidden, times="7D").compute()
    geohsi.write_zarr(filled["auto"], output_directory / "gapfill.zarr", overwrite=True)
    figure = plt.figure(figsize=(14, 10), layout="constrained")
    figure.suptitle(f"{title}: July and August hidden and reconstructed")
    top, bottom = figure.subfigures(2, height_ratios=[4, 5])
    plot_clearest_pixel(top, cube, filled, weekly, is_hidden)
    plot_images(bottom, cube, filled["auto"], is_hidden)
    figure.savefig(output_directory / "gapfill.png", dpi=110)
    print(f"Wrote gapfill.zarr and gapfill.png in {output_directory}")


def plot_clearest_pixel(figure, cube, filled, weekly, is_hidden):
    """Plot the near-infrared and NDVI series of the pixel with the most clear dates."""
    pixel = cube.sel(band="nir", drop=True).count("time").argmax(("y", "x"))
    nir_ax, ndvi_ax = figure.subplots(2, sharex=True)
    for method, color in (("linear", "0.7"), ("auto", "tab:green")):
        nir = filled[method].isel(pixel).sel(band="nir")
        nir_ax.plot(cube.time, nir, color=color, label=method)
    ndvi_ax.plot(weekly.time, weekly.sits.compute_index("NDVI").isel(pixel), color="tab:green")
    for ax, observed, name in (
        (nir_ax, cube.sel(band="nir").isel(pixel), "nir"),
        (ndvi_ax, cube.sits.compute_index("NDVI").isel(pixel), "weekly NDVI"),
    ):
        ax.plot(cube.time, observed.where(~is_hidden), "k.", markersize=4, label="observed")
        ax.plot(cube.time, observed.where(is_hidden), "ro", markersize=4, label="hidden")
        ax.set_ylabel(name)
    nir_ax.legend(ncols=4)


def plot_images(figure, cube, filled, is_hidden):
    """Plot the two clearest hidden dates, and the two other dates closest to half cloudy."""
    clear_fraction = cube.sel(band="nir", drop=True).notnull().mean(("y", "x"))
    hidden_indexes = np.argsort(-clear_fraction.where(is_hidden).values)[:2]
    cloudy_indexes = np.argsort(abs(clear_fraction - 0.5).where(~is_hidden).values)[:2]
    date_indexes = [*hidden_indexes, *cloudy_indexes]
    for axes, index in zip(figure.subplots(2, len(date_indexes)).T, date_indexes, strict=True):
        observed = cube.isel(time=index).sel(band=["nir", "red", "green"])
        reconstructed = filled.isel(time=index).sel(band=["nir", "red", "green"])
        white_level = reconstructed.quantile(0.99, ("y", "x")) * [1.1, 2, 2]
        labels = "hidden" if is_hidden[index] else "cloudy", "reconstructed"
        for ax, image, label in zip(axes, (observed, reconstructed), labels, strict=True):
            ax.imshow((image / white_level).clip(0, 1).fillna(1).transpose("y", "x", "band"))
            ax.set(title=f"{image.time.dt.date.item()}, {label}", xticks=[], yticks=[])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "delivery", nargs="?", type=Path, help=f"cropped to {CROP_SIDE} x {CROP_SIDE} pixels"
    )
    parser.add_argument("--output", type=Path, default=Path("output"), help="the output directory")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    if args.delivery:
        compare_methods(args.delivery, args.output, title=args.delivery.name, epochs=args.epochs)
        return
    print("No delivery given, so this run uses a SIMULATED one.")
    with tempfile.TemporaryDirectory() as directory:
        simulate_delivery(directory)
        compare_methods(directory, args.output, title="Simulated delivery", epochs=args.epochs or 4)
    print("The delivery is simulated: these figures say nothing about errors on real data.")


if __name__ == "__main__":
    try:
        main()
    except geohsi.GeohsiError as error:
        sys.exit(f"Error: {error}")
