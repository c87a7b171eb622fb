"""Global state, precision, out-of-memory recovery and clusters."""

import io
import os
import random

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import rasterio
import torch
import xarray as xr
from distributed import Client

import geohsi
from geohsi.core.progress import create_progress_bar
from geohsi.models.scenes.inference import TilePredictor
from geohsi.timeseries import network_filling
from tests.helpers import make_seasonal_cube, make_striped_scene


def get_global_state():
    cudnn = torch.backends.cudnn
    return (
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision),
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),  # noqa: NPY002
    )


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_results_neither_depend_on_nor_change_global_state(scheduler, tmp_path):
    scene, labels = make_striped_scene(shape=(8, 15))
    cube = make_seasonal_cube(n_dates=20, shape=(3, 5), step=18)

    def run_job():
        scene.hsi.fit(labels[:4], epochs=1).save(tmp_path / "model", overwrite=True)
        probabilities = scene.hsi.probabilities(geohsi.load_model(tmp_path / "model"))
        filled = cube.sits.reconstruct(cube.sits.pretrain(epochs=1))
        return [result.compute(scheduler=scheduler) for result in (probabilities, filled)]

    expected = run_job()
    torch.rand(3)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = get_global_state()
            for actual, expected_result in zip(run_job(), expected, strict=True):
                xr.testing.assert_equal(actual, expected_result)
            assert get_global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)


def test_splitting_a_tile_after_an_out_of_memory_error_preserves_the_result(
    trained, pretrained, monkeypatch
):
    scene, _, model = trained
    cube, series_model = pretrained
    lazy = scene.hsi.probabilities(model), cube.sits.reconstruct(series_model, times="20D")
    expected = [result.compute() for result in lazy]
    out_of_memory_functions = set()

    def limit_width(function, max_width, index=1):
        def call(*arguments):
            if arguments[index].shape[-1] > max_width:
                out_of_memory_functions.add(function)
                raise torch.OutOfMemoryError
            return function(*arguments)

        return call

    monkeypatch.setattr(TilePredictor, "_evaluate", limit_width(TilePredictor._evaluate, 18, 2))
    refine = limit_width(network_filling.refine_estimates, 40)
    monkeypatch.setattr(network_filling, "refine_estimates", refine)
    for result, expected_result in zip(lazy, expected, strict=True):
        xr.testing.assert_allclose(result, expected_result, atol=1e-5)
    assert len(out_of_memory_functions) == 2


def check_reduced_precision(trained, pretrained, **options):
    scene, _, model = trained
    cube, series_model = pretrained
    cube = cube.isel(y=slice(3))
    for call in (
        lambda **options: scene.hsi.probabilities(model, **options),
        lambda **options: cube.sits.embed(series_model, **options),
        lambda **options: cube.sits.reconstruct(series_model, times="20D", **options),
    ):
        reduced = call(**options).compute()
        assert reduced.dtype == "float32"
        assert 0 < abs(reduced - call()).max() < 0.05


def test_bfloat16_is_close_to_float32_on_the_cpu(trained, pretrained):
    check_reduced_precision(trained, pretrained, device="cpu", precision="bfloat16")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_reduced_precision_is_close_to_float32_on_cuda(trained, pretrained, precision):
    check_reduced_precision(trained, pretrained, device="cuda", precision=precision)


@pytest.mark.cuda
@pytest.mark.parametrize("network", ["auto", "discriminant", "listnet", "cnn3d"])
def test_cuda_is_deterministic_and_matches_the_cpu(trained, network):
    scene, labels, _ = trained
    before = get_global_state()
    models = [scene.hsi.fit(labels, network=network, epochs=2, device="cuda") for _ in range(2)]
    first, second = (scene.hsi.probabilities(model, device="cuda").compute() for model in models)
    xr.testing.assert_equal(first, second)
    xr.testing.assert_allclose(first, scene.hsi.probabilities(models[0], device="cpu"), atol=1e-4)
    assert get_global_state() == before


def test_graph_has_few_tasks_per_tile_and_one_copy_of_the_weights(trained):
    scene, _, model = trained
    blank = {
        name: (array.dims, da.zeros((len(array), 2048, 2048), chunks=256))
        for name, array in scene.items()
    }
    large_scene = xr.Dataset(blank)
    class_map = large_scene.hsi.classify(model, check=False).data
    graph = dict(class_map.__dask_optimize__(class_map.dask, class_map.__dask_keys__()))
    weight_bytes = sum(weight.nbytes for weight in model.network.parameters())
    assert len(graph) < 30 * class_map.npartitions
    assert len(cloudpickle.dumps(graph)) < 1.5 * weight_bytes


def test_cluster_output_is_unaffected_by_a_worker_crash(trained, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("geohsi.models.scenes.inference.TILE_SIDE", 8)
    scene, _, model = trained
    cube, series_model = pretrained
    geohsi.write_zarr(scene, tmp_path / "scene.zarr")
    class_map = geohsi.open_scene(tmp_path / "scene.zarr").hsi.classify(model)
    expected = class_map.to_numpy()
    filled = cube.sits.reconstruct(series_model).compute()

    def exit_once(block, block_id=None):
        if block_id == (1, 2) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os._exit(1)
        return block

    failing = class_map.copy(data=class_map.data.map_blocks(exit_once, meta=class_map.data._meta))
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        geohsi.write_geotiff(failing, tmp_path / "cover.tif")
        geohsi.write_zarr(cube.sits.reconstruct(series_model), tmp_path / "filled.zarr")
    assert (tmp_path / "killed").exists()
    with rasterio.open(tmp_path / "cover.tif") as file:
        np.testing.assert_array_equal(file.read(1), expected)
    xr.testing.assert_allclose(geohsi.open_series(tmp_path / "filled.zarr"), filled, atol=1e-5)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_a_terminal(is_terminal, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr("geohsi.core.progress._DELAY_SECONDS", 0)
    with create_progress_bar("Mapping", 2) as bar:
        bar.update(2)
    assert ("left" in stderr.getvalue()) == bool(stderr.getvalue()) == is_terminal
