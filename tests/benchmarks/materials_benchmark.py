"""Speed, accuracy and memory of unmixing and matching, beside SciPy and NumPy.

GEOHSI_DATA=... python tests/benchmarks/materials_benchmark.py

Times include everything from a scene in memory to a computed result, except imports. SciPy is timed
on a sample of the pixels, in the same bands.
"""

import os
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from measuring import measure
from scipy.optimize import nnls

import geohsi
from geohsi.spectral.endmembers import Endmembers
from geohsi.spectral.scene import SceneArrays

DATA = Path(os.environ["GEOHSI_DATA"])
SAMPLE_COUNT = 5000
MEMORY_REPEATS = (6, 60)  # of the Potsdam mosaic along y; it is also repeated twice along x


def open_samson():
    published = np.load(DATA / "samson-abundances.npz")
    scene = xr.DataArray(np.load(DATA / "samson.npz")["spectra"], dims=("band", "y", "x"))
    library = xr.DataArray(published["endmembers"], dims=("spectrum", "band"))
    return scene, library, published["abundances"]


def open_berlin_library():
    return geohsi.open_library(DATA / "formats/envi-library/library_berlin.sli", scale=1e-4)


def open_potsdam():
    return geohsi.open_scene(str(DATA / "enmap-potsdam/tiles/*.tif")).spectra.compute()


def repeat_scene(scene, repeats, tile=np.tile):
    coords = {name: coord for name, coord in scene.coords.items() if coord.dims == ("band",)}
    return xr.DataArray(tile(scene.data, (1, *repeats)), coords, scene.dims)


def get_endmembers(scene, library):
    return Endmembers.from_library(library, scene, SceneArrays.from_xarray(scene), check=True)


def time_call(function, repeat_count=3):
    """Return the lowest wall-clock and CPU seconds of a few calls."""
    times = []
    for _ in range(repeat_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        function()
        times.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return np.min(times, axis=0)


def unmix_with_scipy(endmembers, pixels):
    matrix = np.ascontiguousarray(endmembers.spectra.T)
    weights = np.array([nnls(matrix, pixel, maxiter=3000)[0] for pixel in pixels])
    return endmembers.memberships @ weights.T


def match_with_numpy(endmembers, scene):
    pixels = scene.data[endmembers.bands].reshape(len(endmembers.bands), -1).T
    spectra = endmembers.spectra
    norms = np.outer(np.linalg.norm(pixels, axis=1), np.linalg.norm(spectra, axis=1))
    angles = np.arccos(np.clip(pixels @ spectra.T / norms, -1, 1))
    return angles.argmin(axis=1), angles.min(axis=1)


def print_speed(title, pixel_count, ours, rival):
    wall_ratio, cpu_ratio = rival / ours
    cells = f"{ours[0]:.3f} | {rival[0]:.3f} | {wall_ratio:.1f} | {cpu_ratio:.1f}"
    print(f"| {title} | {pixel_count:,} | {cells} |", flush=True)


def compare_unmixing_speed(title, scene, library, **options):
    endmembers = get_endmembers(scene, library)
    pixels = scene.data[endmembers.bands].reshape(len(endmembers.bands), -1).T
    indexes = np.random.default_rng(0).permutation(len(pixels))[:SAMPLE_COUNT]
    sample = np.ascontiguousarray(pixels[indexes], np.float64)
    rival = time_call(lambda: unmix_with_scipy(endmembers, sample)) * len(pixels) / len(sample)
    ours = time_call(lambda: scene.hsi.unmix_spectra(library, **options).compute())
    print_speed(title, len(pixels), ours, rival)


def compare_accuracy():
    print("| RMSE | geohsi | SciPy's nnls |\n|---|---|---|")
    scene, library, expected = open_samson()
    ours = scene.hsi.unmix_spectra(library).fraction.to_numpy()
    rival = unmix_with_scipy(get_endmembers(scene, library), scene.data.reshape(len(scene), -1).T)
    errors = [np.sqrt(np.mean((one.ravel() - expected.ravel()) ** 2)) for one in (ours, rival)]
    print(f"| Samson | {errors[0]:.3f} | {errors[1]:.3f} |")

    scene, library = open_potsdam(), open_berlin_library()
    points = DATA / "enmap-potsdam/vegetation-fraction.gpkg"
    expected = geohsi.open_values(points, like=scene, column="vegetation_fraction").to_numpy()
    is_labelled, endmembers = np.isfinite(expected), get_endmembers(scene, library)
    ours = scene.hsi.unmix_spectra(library).fraction.sel(label="vegetation").to_numpy()[is_labelled]
    weights = unmix_with_scipy(endmembers, scene.data[endmembers.bands][:, is_labelled].T)
    rival = weights[endmembers.class_names.index("vegetation")]
    errors = [np.sqrt(np.mean((one - expected[is_labelled]) ** 2)) for one in (ours, rival)]
    print(f"| Potsdam's vegetation | {errors[0]:.3f} | {errors[1]:.3f} |\n")


def compare_speed():
    print("| Job | Pixels | geohsi (s) | Rival (s) | Ratio | Ratio of CPU time |")
    print("|---|---|---|---|---|---|")
    scene, library, _ = open_samson()
    compare_unmixing_speed("Unmix Samson", scene, library)
    compare_unmixing_speed("Unmix Samson, repeated", repeat_scene(scene, (8, 8)), library)

    block, library = open_potsdam()[:, 64:, 96:], open_berlin_library()  # a part without gaps
    scene = repeat_scene(block, (5, 10))
    compare_unmixing_speed("Unmix Potsdam, repeated, with 75 spectra", scene, library)
    compare_unmixing_speed("The same with 10, by NNLS", scene, library[::8], method="nnls")
    compare_unmixing_speed("Unmix Potsdam with 75, by NNLS", block, library, method="nnls")
    endmembers = get_endmembers(scene, library)
    with np.errstate(invalid="ignore"):
        rival = time_call(lambda: match_with_numpy(endmembers, scene))
    ours = time_call(lambda: scene.hsi.match_spectra(library).compute())
    print_speed("Match Potsdam, repeated, against NumPy", scene[0].size, ours, rival)


def write_result(clock, name, repeat_count, directory):
    """Process a lazy scene whose every chunk is a fresh array, as a file's would be."""
    source = open_potsdam().chunk()
    scene = repeat_scene(source, (repeat_count, 2), da.tile) * np.float32(1)
    with clock():
        result = getattr(scene.hsi, name)(open_berlin_library())
        geohsi.write_geotiff(result, Path(directory, f"{name}{repeat_count}"), progress=False)


def compare_memory():
    print("\n| Peak memory (GB) | 0.37 million pixels | 3.7 million | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name in ("unmix_spectra", "match_spectra"):
            small, large = (
                measure(write_result, name, count, directory).gigabytes for count in MEMORY_REPEATS
            )
            print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    compare_accuracy()
    compare_speed()
    compare_memory()
