"""Time geohsi against its baselines, each job in a new process. Use an otherwise idle machine."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import catalogue_jobs
import map_jobs
import module_jobs
import scene_jobs
import series_jobs
from inputs import (
    FORMATS,
    HARVARD_FOREST_SIZE,
    HOUSTON_SIZE,
    LIDAR_FILE,
    PAVIA_SIZE,
    PINES_SIZE,
    SCENE_FILE,
    TEN_HOUSTONS_SIZE,
    InputCache,
    add_input_arguments,
)
from measuring import HEADER, Clock, Measurement, measure, print_growth, print_row

SHORT_EPOCH_COUNT = 8  # of the fast recipe, on the 695 training pixels of Indian Pines
STARTUP_REPEAT_COUNT = 9


def benchmark_default_model(cache):
    """Use a real scene, because the cost of an ensemble depends on which members it keeps."""
    if cache.data_directory is None:
        print("default_model needs --data")
        return
    directory, model = cache.get_pavia(), cache.directory / "pavia.safetensors"
    baseline = measure(scene_jobs.map_pavia_with_forest, directory, cache.prepare_output())
    for network in ("auto", "discriminant"):
        print_row(f"{network} fit, Pavia", measure(scene_jobs.fit_pavia, directory, network, model))
        result = measure(scene_jobs.map_pavia, directory, model, cache.prepare_output())
        print_row(f"{network} map, Pavia, against a random forest", result, baseline)


def benchmark_maps(cache):
    for network, batch_size, sizes in (
        ("listnet", 128, (PINES_SIZE, HOUSTON_SIZE)),
        ("cnn3d", 16, (PINES_SIZE, PAVIA_SIZE)),
    ):
        for size in sizes:
            scene = cache.get_scene(size)
            model = cache.get_scene_model(scene, network)
            result = measure(scene_jobs.map_scene, scene, model, cache.prepare_output())
            baseline = measure(scene_jobs.run_window_loop, scene, model, batch_size)
            print_row(f"{network} map, {scene.name}", result, baseline)


def benchmark_own_networks(cache):
    scene = cache.get_scene(PAVIA_SIZE)
    for name in module_jobs.COMPONENT_COUNTS:
        result = measure(module_jobs.map_scene, scene, name, cache.prepare_output())
        baseline = measure(module_jobs.run_window_loop, scene, name)
        print_row(f"{name} map, {scene.name}", result, baseline)


def benchmark_cluster(cache):
    """Print CPU seconds, summed over all processes."""
    scene, job = cache.get_scene(HOUSTON_SIZE), scene_jobs.measure_map_cpu_time
    for network in ("listnet", "auto"):
        model = cache.get_scene_model(scene, network)
        result = measure(job, scene, model, cache.prepare_output(), use_cluster=True)
        baseline = measure(job, scene, model, cache.prepare_output(), use_cluster=False)
        print_row(f"{network} on a LocalCluster, against one process", result, baseline)


def benchmark_pca(cache):
    for size in (PINES_SIZE, HOUSTON_SIZE):
        scene = cache.get_scene(size)
        result = measure(scene_jobs.compute_pca, scene / SCENE_FILE)
        baseline = measure(scene_jobs.compute_sklearn_pca, scene / SCENE_FILE)
        print_row(f"PCA, {scene.name}", result, baseline)


def benchmark_bert(cache):
    store = cache.get_store(cache.get_harvard_forest())
    model = cache.get_series_model(store)
    baseline = measure(series_jobs.run_transformer, store)
    result = measure(series_jobs.fill_gaps, store, model_path=model)
    print_row("auto, Harvard Forest", result, baseline)
    print_row("embed, Harvard Forest", measure(series_jobs.embed_cube, store, model), baseline)
    for gaps in ("days", "clouds"):
        result = measure(series_jobs.fill_gaps, store, gaps, model)
        baseline = measure(series_jobs.run_transformer, store, gaps)
        print_row(f"auto, 24 dates with {gaps} masked", result, baseline)


def benchmark_smoothers(cache):
    for delivery in (cache.get_harvard_forest(), cache.get_delivery((512, 512, 40))):
        store = cache.get_store(delivery)
        baseline = measure(series_jobs.interpolate_with_xarray, store)
        for method in ("linear", "whittaker"):
            result = measure(series_jobs.fill_gaps, store, method=method)
            print_row(f"{method}, {delivery.name}", result, baseline)


def benchmark_start(cache):
    commands = {
        "baseline": ("-c", "import xarray, rioxarray"),
        "import geohsi": ("-c", "import geohsi"),
        "geohsi --help": ("-m", "geohsi", "--help"),
    }
    runs = {title: [] for title in commands}
    for _ in range(STARTUP_REPEAT_COUNT):
        for title, arguments in commands.items():
            runs[title].append(_time_python(*arguments))
    for title in ("import geohsi", "geohsi --help"):
        print_row(title, min(runs[title]), min(runs["baseline"]))
    for size in (PINES_SIZE, HOUSTON_SIZE):
        scene = cache.get_scene(size)
        model = cache.get_scene_model(scene)
        arguments = [scene / SCENE_FILE, "--lidar", scene / LIDAR_FILE, "--model", model]
        result = _time_python("-m", "geohsi", "classify", *arguments, "-o", cache.prepare_output())
        print_row(f"geohsi classify, {scene.name}", result)


def benchmark_files(cache):
    scene = cache.get_scene(HOUSTON_SIZE)
    baseline = measure(scene_jobs.compute_pca, scene / SCENE_FILE)
    for format_name in FORMATS:
        result = measure(scene_jobs.compute_pca, cache.get_converted_scene(scene, format_name))
        print_row(f"PCA of {format_name}, against plain GeoTIFF", result, baseline)
    for source, job, baseline_job in (
        (scene, scene_jobs.ingest_scene, scene_jobs.ingest_with_rioxarray),
        (cache.get_harvard_forest(), series_jobs.ingest_series, series_jobs.ingest_with_rioxarray),
    ):
        result = measure(job, source, cache.prepare_output(".zarr"))
        baseline = measure(baseline_job, source, cache.prepare_output(".zarr"))
        print_row(f"write_zarr, {source.name}", result, baseline)


def benchmark_sentinel2(cache):
    def measure_ingest(job, directory, **options):
        return measure(job, directory, cache.prepare_output(".zarr"), **options)

    sides = 1024, 3232
    directories = [cache.get_catalogue(side, "tif") for side in sides]
    results = [measure_ingest(catalogue_jobs.ingest_items, path) for path in directories]
    print_growth("Sentinel-2: ingest", *results)
    for suffix, side in (("tif", 2048), ("jp2", 1024)):
        directory = cache.get_catalogue(side, suffix)
        result = measure_ingest(catalogue_jobs.ingest_items, directory)
        for title, calibrated in (("odc-stac", True), ("its raw integers", False)):
            job = catalogue_jobs.ingest_with_odc_stac
            baseline = measure_ingest(job, directory, calibrated=calibrated)
            print_row(f"{directory.name}, against {title}", result, baseline)


def benchmark_steps(cache):
    scene = cache.get_scene(HOUSTON_SIZE)
    result = measure(scene_jobs.sum_windows, scene)
    print_row("windows, against a loop", result, measure(scene_jobs.sum_windows_in_loop, scene))
    store = scene_jobs.get_probability_store(cache, scene)
    for names in (["smooth"], ["assess"], ["write_geotiff", "rio.to_raster"]):
        results = [
            measure(scene_jobs.run_postprocessing, scene, store, name, cache.prepare_output())
            for name in names
        ]
        print_row(", against ".join(names), *results)


def benchmark_precision(cache):
    model = cache.get_pines_model()
    result = measure(scene_jobs.map_with_precision, model, "bfloat16")
    baseline = measure(scene_jobs.map_with_precision, model, "float32")
    print_row("bfloat16, against float32", result, baseline)


def benchmark_scale_scenes(cache):
    """The two columns are for one input, and for an input of ten times its area."""
    scenes = cache.get_scene(HOUSTON_SIZE), cache.get_scene(TEN_HOUSTONS_SIZE)
    results = [
        measure(scene_jobs.ingest_scene, scene, cache.prepare_output(".zarr")) for scene in scenes
    ]
    print_growth("scene: ingest", *results)
    print_growth("listnet: fit", *(measure(scene_jobs.fit_one_epoch, scene) for scene in scenes))
    for network in ("listnet", "auto"):
        model = cache.get_scene_model(scenes[0], network)
        results = [
            measure(scene_jobs.map_scene, scene, model, cache.prepare_output()) for scene in scenes
        ]
        print_growth(f"{network}: map", *results)
    small, large = (measure(scene_jobs.fit_scene, scene, "auto") for scene in scenes)
    print_growth("auto: fit", small, large)
    result = measure(scene_jobs.fit_scene, scenes[1], "auto", cache.get_million_labels(scenes[1]))
    print_growth("auto: fit, against a million labels", large, result)


def benchmark_scale_series(cache):
    deliveries = cache.get_delivery(HARVARD_FOREST_SIZE), cache.get_delivery((367, 335, 358))
    results = [
        measure(series_jobs.ingest_series, delivery, cache.prepare_output(".zarr"))
        for delivery in deliveries
    ]
    print_growth("series: ingest", *results)
    stores = [cache.get_store(delivery) for delivery in deliveries]
    results = [measure(series_jobs.pretrain_one_epoch, store) for store in stores]
    print_growth("series: pretrain", *results)
    for method, model in (("whittaker", None), ("auto", cache.get_series_model(stores[0]))):
        results = [
            measure(series_jobs.fill_to_store, store, cache.prepare_output(".zarr"), model, method)
            for store in stores
        ]
        print_growth(f"series: {method}", *results)


def benchmark_order(cache):
    delivery = cache.get_delivery((1667, 1667, 100))  # 25 km²
    for method in ("linear", "whittaker", "auto"):
        output = cache.prepare_output(".zarr")
        result = measure(series_jobs.write_weekly_ndvi, delivery, output, method)
        print_row(f"weekly NDVI, {delivery.name}, {method}", result)


def benchmark_train_auto(cache):
    splits = cache.get_pines_splits()
    result = measure(scene_jobs.train_on_pines, splits, "auto")
    baseline = measure(scene_jobs.train_on_pines, splits, "listnet")
    print_row("auto training on Indian Pines, against listnet", result, baseline)


def benchmark_train_listnet(cache):
    job, splits = scene_jobs.train_on_pines, cache.get_pines_splits()
    baseline = measure(job, splits, "listnet", recipe="reference")
    result = measure(job, splits, "listnet", epochs=SHORT_EPOCH_COUNT)
    print_row(f"listnet training, epochs={SHORT_EPOCH_COUNT}", result, baseline)
    print_row("listnet training, default", measure(job, splits, "listnet"), baseline)


def benchmark_train_cnn3d(cache):
    result = measure(scene_jobs.train_on_pines, None, "cnn3d", recipe="fast")
    baseline = measure(scene_jobs.train_on_pines, None, "cnn3d", recipe="reference")
    print_row("cnn3d training, default", result, baseline)


def _time_python(*arguments):
    clock = Clock()
    with clock():
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return Measurement(clock.seconds)


def _index_by_name(*benchmarks):
    return {benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks}


DEFAULT_GROUPS = _index_by_name(
    benchmark_default_model,
    benchmark_maps,
    benchmark_pca,
    benchmark_bert,
    benchmark_smoothers,
    benchmark_start,
    benchmark_files,
    benchmark_steps,
)
GROUPS = DEFAULT_GROUPS | _index_by_name(
    benchmark_own_networks,
    benchmark_cluster,
    benchmark_precision,
    benchmark_scale_scenes,
    benchmark_scale_series,
    benchmark_sentinel2,
    map_jobs.benchmark_values,
    map_jobs.benchmark_zonal,
    map_jobs.benchmark_polygons,
    map_jobs.benchmark_scale_maps,
    benchmark_order,
    benchmark_train_auto,
    benchmark_train_listnet,
    benchmark_train_cnn3d,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", choices=[*GROUPS, "all"], help="by default, the first eight"
    )
    add_input_arguments(parser)
    args = parser.parse_args()
    names = GROUPS if "all" in args.groups else args.groups or DEFAULT_GROUPS
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = InputCache(Path(args.keep or temporary_directory), args.data, args.scale)
        print(HEADER)
        for name in names:
            GROUPS[name](cache)


if __name__ == "__main__":
    main()
