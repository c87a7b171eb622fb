"""Compare the time and memory of this checkout with another release's, through the public API.

Each job runs in a new process for each release, and each release trains its own models. The
process time includes the imports, of which a release may defer some into the job.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import map_jobs
import module_jobs
import scene_jobs
import series_jobs
from inputs import HOUSTON_SIZE, PAVIA_SIZE, PINES_SIZE, SCENE_FILE, InputCache, add_input_arguments
from measuring import measure, run_in_new_process

import geohsi

CHECKOUT = Path(__file__).resolve().parents[2]


def list_jobs(shared_cache, release_cache):
    """Yield the title, function and arguments of each job, just before it runs."""
    output = release_cache.prepare_output
    if shared_cache.data_directory is not None:
        pavia, model = shared_cache.get_pavia(), release_cache.directory / "pavia.safetensors"
        for network in ("auto", "discriminant"):
            yield f"{network} fit, Pavia", scene_jobs.fit_pavia, (pavia, network, model)
            yield f"{network} map, Pavia", scene_jobs.map_pavia, (pavia, model, output())

    for network, size in (("listnet", PAVIA_SIZE), ("cnn3d", PINES_SIZE)):
        scene = shared_cache.get_scene(size)
        model = release_cache.get_scene_model(scene, network)
        yield f"{network} map", scene_jobs.map_scene, (scene, model, output())
    yield "adopted HybridSN map", module_jobs.map_scene, (scene, "HybridSN", output())

    scene = shared_cache.get_scene(HOUSTON_SIZE)
    yield "listnet fit, one epoch", scene_jobs.fit_one_epoch, (scene,)
    yield "PCA", scene_jobs.compute_pca, (scene / SCENE_FILE,)
    yield "scene to Zarr", scene_jobs.ingest_scene, (scene, output(".zarr"))

    delivery = shared_cache.get_harvard_forest()
    yield "series to Zarr", series_jobs.ingest_series, (delivery, output(".zarr"))
    store = release_cache.get_store(delivery)
    yield "pretrain, one epoch", series_jobs.pretrain_one_epoch, (store,)
    model = release_cache.get_series_model(store)
    for method in ("linear", "whittaker"):
        yield f"fill, {method}", series_jobs.fill_gaps, (store, None, None, method)
    yield "fill, auto with a model", series_jobs.fill_gaps, (store, None, model)
    yield "embed, 24 dates", series_jobs.embed_cube, (store, model, "days")

    landscape = map_jobs.get_landscape(shared_cache, 3162)
    cover = landscape / map_jobs.MAP_FILE
    yield "zonal_stats", map_jobs.run_zonal_stats, (landscape, map_jobs.MAP_FILE)
    sieved = release_cache.directory / "sieved.tif"
    yield "sieve", map_jobs.run_sieve, (cover, sieved)
    yield "write_vector", map_jobs.run_write_vector, (sieved, output(".gpkg"))


def get_package_root():
    return Path(geohsi.__file__).resolve().parents[1]


def measure_release(root, shared_cache, name):
    """Return the measurement and the process time of each job, with geohsi from `root`."""
    sys.path.insert(0, str(root))  # new processes inherit this
    try:
        imported_root = run_in_new_process(get_package_root)
        if imported_root != root:
            sys.exit(f"Expected to import geohsi from {root}, got {imported_root}.")
        release_cache = replace(shared_cache, directory=shared_cache.directory / name)
        results = {}
        for title, job, arguments in list_jobs(shared_cache, release_cache):
            start = time.perf_counter()
            results[title] = measure(job, *arguments), time.perf_counter() - start
            print(f"{name}: {title}: {results[title][0]}", file=sys.stderr, flush=True)
        return results
    finally:
        sys.path.remove(str(root))


def format_change(old, new):
    return f"{old:.2f} to {new:.2f} ({new / old - 1:+.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the other release")
    add_input_arguments(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = InputCache(Path(args.keep or temporary_directory), args.data, args.scale)
        new_results = measure_release(CHECKOUT, cache, "this")
        old_results = measure_release(args.release.resolve(), cache, "other")
    print("| Job | Job time (s) | Process time (s) | Peak memory (GB) |\n|---|---|---|---|")
    for title, (new, new_process_seconds) in new_results.items():
        old, old_process_seconds = old_results[title]
        changes = (
            format_change(old.seconds, new.seconds),
            format_change(old_process_seconds, new_process_seconds),
            format_change(old.gigabytes, new.gigabytes),
        )
        print(f"| {title} | {' | '.join(changes)} |")


if __name__ == "__main__":
    main()
