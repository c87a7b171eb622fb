"""One round of label suggestions beside a random forest's map, and its memory at 10 times the area.

    GEOHSI_DATA=... python tests/benchmarks/suggest_benchmark.py

A round fits the default model to 100 labels of Pavia University and suggests 20 more. The forest
has 100 trees and 300 labels a class, and maps three copies of Pavia on all cores, file to array.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from measuring import measure
from rasterio.windows import Window
from sklearn.ensemble import RandomForestClassifier

import geohsi

WINDOW_SIZE = 256


def load_pavia():
    arrays = np.load(Path(os.environ["GEOHSI_DATA"], "pavia-university.npz"))
    return arrays["spectra"], arrays["truth"]


def write_scene(path, spectra, repeats):
    values = np.tile(spectra, (1, *repeats))
    count, height, width = values.shape
    transform = Affine(1.3, 0, 500_000, 0, -1.3, 5_000_000)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32632", transform, values.dtype, tiled=True
    ) as file:
        file.write(values)
    return path


def run_round(clock, scene_path, model_path):
    """Time the second of two rounds, as an analyst's session has its libraries loaded."""
    scene, (_, truth) = geohsi.open_scene(scene_path), load_pavia()
    model, rounds = None, []
    for count in (80, 20):
        rounds.append(scene.hsi.suggest_labels(count, model=model, candidates=truth > 0))
        rounds[-1]["label"] = truth[rounds[-1]["row"], rounds[-1]["column"]]
        labels = geohsi.open_labels(rounds, like=scene)
        start = time.process_time()
        with clock():
            model = scene.hsi.fit(labels, progress=False)
            scene.hsi.suggest_labels(20, model=model)
        cpu_seconds = time.process_time() - start
    model.save(model_path)
    return f"{cpu_seconds:.1f}"


def map_with_forest(clock, scene_path):
    spectra, truth = load_pavia()
    rng = np.random.default_rng(0)
    classes = [np.flatnonzero(truth == code) for code in np.unique(truth[truth > 0])]
    indexes = np.concatenate([rng.choice(pixels, 300, replace=False) for pixels in classes])
    forest = RandomForestClassifier(100, random_state=0)
    forest.fit(spectra.reshape(len(spectra), -1)[:, indexes].T, truth.flat[indexes])

    def classify_window(window):
        with rasterio.open(scene_path) as file:
            block = file.read(window=window)
        return forest.predict(block.reshape(len(block), -1).T)

    with rasterio.open(scene_path) as file:
        whole = Window(0, 0, file.width, file.height)
    start = time.process_time()
    with clock(), ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(classify_window, rasterio.windows.subdivide(whole, WINDOW_SIZE, WINDOW_SIZE)))
    return f"{time.process_time() - start:.1f}"


def suggest_points(clock, scene_path, model_path):
    scene, model = geohsi.open_scene(scene_path), geohsi.load_model(model_path)
    start = time.process_time()
    with clock():
        scene.hsi.suggest_labels(20, model=model)
    return f"{time.process_time() - start:.1f}"


def main():
    spectra, _ = load_pavia()
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "pavia.model")
        single, triple, tenfold = (
            write_scene(Path(directory, f"{index}.tif"), spectra, repeats)
            for index, repeats in enumerate([(1, 1), (1, 3), (2, 5)])
        )
        results = {
            "One round on Pavia (fit, then suggest)": measure(run_round, single, model_path),
            "Random forest, mapping 3 x Pavia": measure(map_with_forest, triple),
            "Suggesting on Pavia": measure(suggest_points, single, model_path),
            "Suggesting on 10 x Pavia": measure(suggest_points, tenfold, model_path),
        }
    print("| Job | Seconds | CPU seconds | Peak memory (GB) |\n|---|---|---|---|")
    for title, result in results.items():
        print(f"| {title} | {result.seconds:.1f} | {result.remark} | {result.gigabytes:.2f} |")
    one_round, forest, small, large = results.values()
    print(f"\nA round takes {one_round.seconds / forest.seconds:.2f} of the forest's time.")
    print(f"Ten times the area takes {large.gigabytes / small.gigabytes:.2f} times the memory.")


if __name__ == "__main__":
    main()
