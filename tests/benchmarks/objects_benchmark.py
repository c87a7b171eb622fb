"""Objects against SLIC, crowns against a tuned watershed, and memory at ten times the area.

    GEOHSI_DATA=... python tests/benchmarks/objects_benchmark.py [objects] [crowns] [memory]

Times are CPU times, the lowest of three runs, from arrays in memory.
"""

import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from measuring import measure
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from skimage.feature import peak_local_max
from skimage.segmentation import slic, watershed

import geohsi

DATA = Path(os.environ["GEOHSI_DATA"])
OBJECT_SIZES = (25, 100, 400)
SLIC_COMPACTNESSES = (0.1, 0.2, 0.4)
MIN_BOX_IOU = 0.4


def measure_cpu_time(function):
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def compute_achievable_accuracy(ids, truth):
    """Return the percentage of labels that equal their object's most frequent label."""
    counts = pd.DataFrame({"id": ids[truth > 0], "label": truth[truth > 0]}).value_counts()
    return 100 * counts.groupby("id").max().sum() / counts.sum()


def run_slic_with_count(image, object_count, compactness):
    """Return SLIC's ids for the coarsest seed grid that gives at least `object_count` objects."""
    pixel_count = image[..., 0].size
    for step in range(round((pixel_count / object_count) ** 0.5) + 1, 1, -1):
        ids = slic(image, pixel_count // step**2, compactness, convert2lab=False)
        if ids.max() >= object_count:
            break
    return ids


def compare_objects(name, spectra, truth):
    from sklearn.decomposition import PCA

    image = np.ascontiguousarray(np.moveaxis(spectra, 0, -1))
    scene = xr.DataArray(spectra, dims=("band", "y", "x"))

    def compute_components():
        return PCA(3).fit_transform(image.reshape(truth.size, -1)).reshape(*truth.shape, 3)

    components = compute_components()
    for size in OBJECT_SIZES:
        ids = scene.hsi.segment_objects(size).to_numpy()
        rivals = [run_slic_with_count(components, ids.max(), one) for one in SLIC_COMPACTNESSES]
        best = max(rivals, key=lambda rival: compute_achievable_accuracy(rival, truth))
        cells = [
            f"{compute_achievable_accuracy(one, truth):.2f} % ({one.max():,})"
            for one in (ids, best)
        ]
        print(f"| {name}, size {size} | {cells[0]} | {cells[1]} | |", flush=True)

    count = truth.size // 100
    seconds = measure_cpu_time(lambda: scene.hsi.segment_objects(100).to_numpy())
    rival_times = [
        measure_cpu_time(lambda: slic(compute_components(), count, 0.2, convert2lab=False)),
        measure_cpu_time(lambda: slic(image, count, 0.5)),
    ]
    cells = [f"{rival:.3f} s (x {rival / seconds:.1f})" for rival in rival_times]
    print(f"| {name}, time | {seconds:.3f} s | {cells[0]} | {cells[1]} |", flush=True)


def report_objects():
    print("| Labels kept (objects) | geohsi | PCA and SLIC, best compactness | SLIC, all bands |")
    print("|---|---|---|---|")
    for name in ("muufl", "pavia-university"):
        arrays = np.load(DATA / f"{name}.npz")
        truth = arrays["truth"] if "truth" in arrays else arrays["train"] | arrays["test"]
        compare_objects(name, arrays["spectra"].astype(np.float32), truth)


def read_plots():
    """Return training and test plots: heights, and the boxes that lie mostly inside, in pixels."""
    bounds = pd.concat(map(geopandas.read_file, DATA.glob("idtrees/ITC/*.shp"))).bounds
    train, test = [], []
    for path in sorted(DATA.glob("idtrees/CHM/*.tif")):
        heights = geohsi.open_scene(path).spectra[0].compute()
        inverse = ~heights.rio.transform()
        corners = *(inverse @ (bounds.minx, bounds.maxy)), *(inverse @ (bounds.maxx, bounds.miny))
        boxes = np.column_stack(corners)
        clipped = boxes.clip(0, heights.shape[::-1] * 2)
        is_inside = compute_box_areas(clipped) > compute_box_areas(boxes) / 2
        (train if int(path.stem.split("_")[1]) % 4 else test).append((heights, clipped[is_inside]))
    return train, test


def compute_box_areas(boxes):
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def count_matches(segment, plots):
    """Return the number of one-to-one matches, of drawn crowns and of found crowns."""
    totals = np.zeros(3, int)
    for heights, drawn in plots:
        windows = filter(None, ndimage.find_objects(np.asarray(segment(heights))))
        found = np.reshape([(x.start, y.start, x.stop, y.stop) for y, x in windows], (-1, 4))
        lower = np.maximum(drawn[:, None, :2], found[:, :2])
        upper = np.minimum(drawn[:, None, 2:], found[:, 2:])
        overlaps = compute_box_areas(np.concatenate([lower, upper], axis=-1))
        unions = compute_box_areas(drawn)[:, None] + compute_box_areas(found) - overlaps
        is_match = overlaps >= MIN_BOX_IOU * unions
        matches = is_match[linear_sum_assignment(is_match, maximize=True)].sum()
        totals += matches, len(drawn), len(found)
    return totals


def create_watershed(sigma, min_distance, min_height, compactness):
    def segment(heights):
        heights = np.nan_to_num(heights.to_numpy())
        smoothed = ndimage.gaussian_filter(heights, sigma)
        tops = peak_local_max(smoothed, min_distance, min_height, exclude_border=False)
        markers = np.zeros(heights.shape, int)
        markers[*tops.T] = np.arange(len(tops)) + 1
        return watershed(-smoothed, markers, mask=heights >= min_height, compactness=compactness)

    return segment


def report_crowns():
    train, test = read_plots()
    methods = {"geohsi": lambda heights: heights.hsi.segment_crowns()}
    for name, compactnesses in (("Watershed", (0,)), ("Compact watershed", (0.3, 1, 10))):
        candidates = product((0, 0.4, 0.7, 1), (1, 2), (2, 3, 5), compactnesses)
        best = max(candidates, key=lambda one: count_matches(create_watershed(*one), train)[0])
        methods[f"{name}, tuned to {best}"] = create_watershed(*best)
    print("| Test plots | Matched | Found | Recall | Precision |\n|---|---|---|---|---|")
    for name, segment in methods.items():
        matches, drawn, found = count_matches(segment, test)
        print(
            f"| {name} | {matches} of {drawn} | {found} | {matches / drawn:.1%} | "
            f"{matches / found:.1%} |",
            flush=True,
        )


def write_repeated_scene(directory, repeats):
    """Write MUUFL's spectra (every fourth band) and heights, repeated to a larger area."""
    arrays = np.load(DATA / "muufl.npz")
    for name, values in (("spectra", arrays["spectra"][::4]), ("lidar", arrays["lidar"][:1])):
        values = np.tile(values.astype(np.float32), (1, *repeats))
        profile = {"crs": "EPSG:32616", "transform": rasterio.Affine(1, 0, 3e5, 0, -1, 3.4e6)}
        with rasterio.open(
            directory / f"{name}.tif",
            "w",
            "GTiff",
            *values.shape[::-1],
            dtype="float32",
            tiled=True,
            **profile,
        ) as file:
            file.write(values)


def segment_to_file(clock, directory, method):
    with clock():
        scene = geohsi.open_scene(directory / "spectra.tif", lidar=directory / "lidar.tif")
        ids = getattr(scene.hsi, method)()
        geohsi.write_geotiff(ids, directory / "ids.tif", overwrite=True, progress=False)


def report_memory():
    print("| Peak memory | 1.4 M pixels | 14 M pixels | Ratio |\n|---|---|---|---|")
    results = {"segment_objects": [], "segment_crowns": []}
    for repeats in ((4, 5), (12, 17)):
        with tempfile.TemporaryDirectory() as directory:
            write_repeated_scene(Path(directory), repeats)
            for method, measures in results.items():
                measures.append(measure(segment_to_file, Path(directory), method))
    for method, (small, large) in results.items():
        print(f"| {method} | {small} | {large} | {large.gigabytes / small.gigabytes:.2f} |")


if __name__ == "__main__":
    reports = {"objects": report_objects, "crowns": report_crowns, "memory": report_memory}
    for group in sys.argv[1:] or reports:
        reports[group]()
        print()
