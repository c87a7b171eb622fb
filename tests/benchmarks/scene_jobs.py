"""Benchmark jobs on scenes, and their baselines. Importing torch is not timed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import import_module

import numpy as np
import rasterio
import xarray as xr
from inputs import LIDAR_FILE, PAVIA_LABELS_FILE, PAVIA_SCENE_FILE, SCENE_FILE
from rasterio.windows import Window

import geohsi
from geohsi.datasets import open_houston, open_indian_pines

_FOREST_STRIP_HEIGHT = 64


def open_simulated_scene(directory):
    return geohsi.open_scene(directory / SCENE_FILE, lidar=directory / LIDAR_FILE)


def fit_pavia(clock, directory, network, model_path):
    import_module("torch")
    with clock():
        scene = geohsi.open_scene(directory / PAVIA_SCENE_FILE)
        labels = geohsi.open_labels(directory / PAVIA_LABELS_FILE, like=scene)
        model = scene.hsi.fit(labels, network=network, progress=False)
    model.save(model_path, overwrite=True)


def map_pavia(clock, directory, model_path, output):
    import_module("torch")
    with clock():
        scene = geohsi.open_scene(directory / PAVIA_SCENE_FILE)
        geohsi.write_geotiff(scene.hsi.classify(geohsi.load_model(model_path)), output)


def map_pavia_with_forest(clock, directory, output):
    """Apply a scikit-learn forest to rasterio windows, in a thread pool. Fitting is not timed."""
    from sklearn.ensemble import RandomForestClassifier

    with rasterio.open(directory / PAVIA_LABELS_FILE) as file:
        labels, profile = file.read(1), file.profile
    height, width = labels.shape
    windows = [
        Window(0, top, width, min(_FOREST_STRIP_HEIGHT, height - top))
        for top in range(0, height, _FOREST_STRIP_HEIGHT)
    ]

    def read_pixels(window):
        with rasterio.open(directory / PAVIA_SCENE_FILE) as file:
            return file.read(window=window).reshape(file.count, -1).T

    features = [read_pixels(window)[labels[window.toslices()].ravel() > 0] for window in windows]
    forest = RandomForestClassifier(random_state=0)
    forest.fit(np.concatenate(features), labels[labels > 0])
    with clock(), ThreadPoolExecutor(os.cpu_count()) as pool:
        codes = pool.map(lambda window: forest.predict(read_pixels(window)), windows)
        with rasterio.open(output, "w", **profile) as file:
            file.write(np.concatenate(list(codes)).reshape(height, width), 1)


def map_scene(clock, directory, model_path, output, method="classify"):
    import_module("torch")
    with clock():
        accessor = open_simulated_scene(directory).hsi
        geohsi.write_geotiff(getattr(accessor, method)(geohsi.load_model(model_path)), output)


def measure_map_cpu_time(clock, directory, model_path, output, use_cluster):
    """Report the CPU time of all processes, after a warm-up that completes their imports."""
    from distributed import Client

    def warm_up():
        crop = open_simulated_scene(directory).isel(y=slice(8), x=slice(8))
        crop.hsi.classify(geohsi.load_model(model_path)).compute(scheduler="sync")

    def get_cpu_seconds():
        worker_seconds = client.run(time.process_time).values() if use_cluster else []
        return time.process_time() + sum(worker_seconds)

    context = Client(host="127.0.0.1", dashboard_address=None) if use_cluster else nullcontext()
    with context as client:
        warm_up()
        if use_cluster:
            client.run(warm_up)
        start = get_cpu_seconds()
        map_scene(clock, directory, model_path, output)
        wall_seconds = clock.seconds
        clock.seconds = get_cpu_seconds() - start
    return f"{wall_seconds:.1f} s of wall-clock time"


def run_window_loop(clock, directory, model_path, batch_size):
    """Time only the forward passes, without reading, extracting windows or writing."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    scene, model = open_simulated_scene(directory), geohsi.load_model(model_path)
    crop = scene.isel(y=slice(1), x=slice(batch_size))
    dense_probabilities = crop.hsi.probabilities(model).values[:, 0].T
    windows = model.features(crop).hsi.windows(model.window, edge=model.edge).isel(y=0)
    inputs = [torch.tensor(array.values).contiguous() for array in windows.values()]
    network = model.network.to(device)

    @torch.inference_mode()
    def run_batch():
        return network(*(tensor.to(device) for tensor in inputs)).softmax(dim=1).cpu().numpy()

    clock.extrapolate(run_batch, scene.sizes["y"] * scene.sizes["x"] / crop.sizes["x"])
    return f"probabilities within {np.abs(run_batch() - dense_probabilities).max():.0e}"


def train_on_pines(clock, splits_directory, network, **options):
    """Train on the fixed split in `splits_directory`, or on a random fifth if it is None."""
    import_module("torch")
    scene, labels = open_indian_pines()
    if splits_directory is None:
        train, test = geohsi.split_labels(labels, train=0.2, method="random")
    else:
        train = geohsi.open_labels(splits_directory / "train695.tif", like=scene)
        test = geohsi.open_labels(splits_directory / "test9671.tif", like=scene)
    with clock():
        model = scene.hsi.fit(train, network=network, **options)
    return f"{geohsi.assess(scene.hsi.classify(model), test).overall_accuracy:.2%}"


def map_with_precision(clock, model_path, precision):
    """Map Indian Pines, repeated 4 x 4 times so that the duration is measurable."""
    scene, model = open_indian_pines()[0].compute(), geohsi.load_model(model_path)
    is_changed = scene.hsi.classify(model, precision=precision) != scene.hsi.classify(model)
    large = geohsi.open_scene(xr.DataArray(np.tile(scene.spectra, (4, 4)), dims=("band", "y", "x")))
    with clock():
        large.hsi.classify(model, precision=precision).compute()
    return None if precision == "float32" else f"{float(is_changed.mean()):.2%} of labels change"


def fit_one_epoch(clock, directory):
    """Time reading, preprocessing, and one epoch of LiSTNet on up to 188 labels per class."""
    import_module("torch")
    scene, labels, _ = open_houston(directory)
    train, _ = geohsi.split_labels(labels, train=188, method="random")
    with clock():
        scene.hsi.fit(train, network="listnet", epochs=1)


def fit_scene(clock, directory, network, labels_path=None):
    """Fit to the labels in `labels_path`, or by default to the scene's training labels."""
    import_module("torch")
    scene, labels, _ = open_houston(directory)
    if labels_path is not None:
        labels = geohsi.open_labels(labels_path, like=scene)
    with clock():
        scene.hsi.fit(labels, network=network)


def compute_pca(clock, path):
    with clock():
        geohsi.open_scene(path).hsi.pca(30).compute()


def compute_sklearn_pca(clock, path):
    from sklearn.decomposition import PCA

    with clock(), rasterio.open(path) as file:
        pixels = file.read().reshape(file.count, -1).T.astype(np.float64)
        PCA(30, whiten=True).fit_transform(pixels)


def ingest_scene(clock, directory, output):
    with clock():
        geohsi.write_zarr(open_simulated_scene(directory), output)


def ingest_with_rioxarray(clock, directory, output):
    import rioxarray

    with clock():
        cube = rioxarray.open_rasterio(directory / SCENE_FILE, masked=True)
        dataset = cube.drop_attrs().drop_encoding().to_dataset(name="spectra")
        dataset.to_zarr(output, consolidated=False)


def sum_windows(clock, directory):
    """Sum every 11 x 11 window of 30 components."""
    components = geohsi.open_scene(directory / SCENE_FILE).hsi.pca(30).compute()
    with clock():
        components.hsi.windows(11).data.sum(axis=(3, 4)).compute()


def sum_windows_in_loop(clock, directory):
    components = geohsi.open_scene(directory / SCENE_FILE).hsi.pca(30).compute()
    with clock():
        padded = np.pad(components.values, ((0, 0), (5, 5), (5, 5)), "reflect")
        for y, x in np.ndindex(components.shape[1:]):
            padded[:, y : y + 11, x : x + 11].sum(axis=(1, 2))


def get_probability_store(cache, directory):
    model_path = cache.get_scene_model(directory)
    name = f"{directory.name}.probabilities.zarr"
    return cache.get_or_create(name, _write_probabilities, directory, model_path)


def _write_probabilities(path, directory, model_path):
    model = geohsi.load_model(model_path)
    geohsi.write_zarr(open_simulated_scene(directory).hsi.probabilities(model), path)


def run_postprocessing(clock, directory, store, step_name, output):
    """Time one step on the probabilities in `store`, after loading them into memory."""
    _, _, test = open_houston(directory)
    dataset = xr.open_zarr(store, consolidated=False, decode_coords="all")
    probabilities = dataset.probabilities.compute()
    cover = geohsi.most_likely(probabilities)
    steps = {
        "smooth": lambda: geohsi.smooth(probabilities).compute(),
        "assess": lambda: geohsi.assess(cover, test, areas=True),
        "write_geotiff": lambda: geohsi.write_geotiff(probabilities, output),
        "rio.to_raster": lambda: probabilities.rio.to_raster(
            output, driver="COG", compress="deflate"
        ),
    }
    with clock():
        steps[step_name]()
