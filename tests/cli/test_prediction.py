"""`classify`, `predict` and `check-device`."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import geopandas
import numpy as np
import pytest
import rasterio
from affine import Affine
from distributed import LocalCluster

import geohsi
from geohsi.datasets.device_check import DeviceCheck, NetworkCheck
from geohsi.networks import DenseEvaluator
from tests.helpers import TRANSFORM, write_tiff

pytestmark = pytest.mark.usefixtures("scene_files")

MODEL = "--model model.safetensors"
CLASSIFY = f"classify casi.tif --lidar dsm.tif {MODEL}"


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read().squeeze()


@pytest.fixture
def plots(scene_files):
    """Write two scenes of four rows, 40 rows apart, and return the map of either."""
    scene, _, model = scene_files
    plot = scene.isel(y=slice(4))
    for index, name in enumerate(["north", "south"]):
        transform = TRANSFORM @ Affine.translation(0, 40 * index)
        write_tiff(Path("hsi", f"{name}.tif"), plot.spectra.to_numpy(), transform)
        write_tiff(Path("dsm", f"{name}.tif"), plot.lidar.to_numpy(), transform)
    return plot.hsi.classify(model)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--smooth", {"smooth": 7}),
        ("--max-novelty 0.6 --mask fields.gpkg", {"max_novelty": 0.6, "mask": "fields.gpkg"}),
    ],
)
def test_classify_writes_the_map_of_the_api(run, scene_files, options, arguments):
    scene, _, model = scene_files
    assert run(f"{CLASSIFY} {options} -o cover.tif --json").json == {"output": "cover.tif"}
    np.testing.assert_array_equal(read_raster("cover.tif"), scene.hsi.classify(model, **arguments))


def test_each_requested_layer_is_written(run, get_error, scene_files):
    scene, _, model = scene_files
    options = "--probabilities --uncertainty --method margin --novelty --colors water=navy"
    run(f"{CLASSIFY} --smooth {options} -o maps")
    smoothed = geohsi.smooth(scene.hsi.probabilities(model)).compute()
    expected = {
        "classes": geohsi.most_likely(smoothed),
        "probabilities": smoothed,
        "uncertainty": geohsi.uncertainty(smoothed, method="margin"),
        "novelty": scene.hsi.compute_novelty(model),
    }
    for name, layer in expected.items():
        np.testing.assert_allclose(read_raster(f"maps/{name}.tif"), layer, atol=1e-4)
    assert geohsi.open_labels("maps/classes.tif", like=scene).class_colors[0] == "#000080"
    assert "-o cover," in get_error(f"{CLASSIFY} --uncertainty -o cover.tif")


def test_classes_probabilities_and_uncertainty_take_one_pass(run, monkeypatch):
    evaluate = Mock(wraps=DenseEvaluator.__call__)
    monkeypatch.setattr(DenseEvaluator, "__call__", lambda *arguments: evaluate(*arguments))
    run(f"{CLASSIFY} --smooth --probabilities --uncertainty -o maps")
    assert evaluate.call_count == 1


def test_a_sieved_map_and_its_polygons_agree(run, scene_files):
    scene, _, model = scene_files
    for output in ("cover.tif", "cover.gpkg"):
        run(f"{CLASSIFY} --min-size 300 --colors water=navy -o {output}")
    cover = geohsi.open_labels("cover.tif", like=scene)
    np.testing.assert_array_equal(cover, geohsi.sieve(scene.hsi.classify(model), 300))
    polygons = geopandas.read_file("cover.gpkg")
    assert polygons.area.min() >= 300 * 4
    assert polygons.area_ha.sum() == pytest.approx(cover.size * 4 / 1e4)
    assert cover.class_colors[cover.class_names.index("water")] == "#000080"


def test_several_sources_are_one_mosaic(run, plots):
    run(f"classify hsi/north.tif hsi/south.tif --lidar dsm/{{name}}.tif {MODEL} -o both.tif")
    mosaic = read_raster("both.tif")
    assert (mosaic.shape, np.count_nonzero(mosaic)) == ((44, 30), 2 * plots.size)


def test_a_name_in_the_output_gives_each_source_its_own_map(run, plots):
    line = f"classify 'hsi/*.tif' --lidar dsm/{{name}}.tif {MODEL} -o maps/{{name}}.tif --json"
    paths = run(line).json["outputs"]
    assert [Path(path) for path in paths] == [Path("maps/north.tif"), Path("maps/south.tif")]
    for path in paths:
        np.testing.assert_array_equal(read_raster(path), plots)


def test_no_map_is_written_if_any_output_is_rejected(get_error, plots):
    Path("south.tif").touch()
    line = f"--lidar dsm/{{name}}.tif {MODEL} -o"
    assert "south.tif exists" in get_error(f"classify hsi/*.tif {line} {{name}}.tif")
    assert "both write" in get_error(f"classify hsi/north.tif dsm/north.tif {line} {{name}}.tif")
    assert "is an input" in get_error(f"classify hsi/*.tif {line} dsm/{{name}}.tif --overwrite")
    assert not Path("north.tif").exists()


def test_messages_name_the_source_among_several(run, plots):
    write_tiff(Path("hsi/scaled.tif"), read_raster("hsi/north.tif") / 10_000)
    write_tiff(Path("everywhere.tif"), np.ones((4, 30), "u1"))
    options = f"--lidar dsm/north.tif --mask everywhere.tif {MODEL} -o {{name}}.tif"
    lines = run(f"classify hsi/north.tif hsi/scaled.tif {options}", status=1).stderr.splitlines()
    assert lines[0].startswith(f"geohsi: warning: {Path('hsi/north.tif')}: ")
    assert lines[-1].startswith(f"geohsi: error: {Path('hsi/scaled.tif')}: ")
    assert "--no-check" in lines[-1]


def test_a_cluster_computes_the_same_map(run, scene_files):
    scene, _, model = scene_files
    with LocalCluster(n_workers=1, processes=False, dashboard_address="127.0.0.1:0") as cluster:
        run(f"{CLASSIFY} --scheduler {cluster.scheduler_address} -o cover.tif")
        assert cluster.scheduler.n_tasks > 0
    np.testing.assert_array_equal(read_raster("cover.tif"), scene.hsi.classify(model))


def test_values_are_trained_on_predicted_and_assessed(run, get_error, cube):
    measured = cube.isel(band=3, drop=True).mean("time")
    geohsi.write_geotiff(measured, "nir.tif")
    run("train cube.zarr --values nir.tif --quantity 'Mean NIR' --network discriminant -o model")
    run("predict cube.zarr --model model -o predicted.zarr")
    run("predict cube.zarr --model model --interval --novelty -o layers")

    model = geohsi.load_model("model")
    expected = cube.sits.predict(model, interval=True).compute()
    actual = geohsi.open_values("predicted.zarr", like=cube)
    np.testing.assert_allclose(actual, expected.prediction, rtol=1e-5)
    assert actual.quantity == "Mean NIR"
    for name, layer in expected.assign(novelty=cube.sits.compute_novelty(model)).items():
        np.testing.assert_allclose(read_raster(f"layers/{name}.tif"), layer, rtol=1e-5)

    rmse = float(((expected.prediction - measured) ** 2).mean() ** 0.5)
    report = run("assess predicted.zarr --values nir.tif --json").json
    assert report["rmse"] == pytest.approx(rmse, 1e-3)
    assert "values of Mean NIR, not" in get_error("classify cube.zarr --model model -o a.tif")
    assert "not classes" in get_error("assess predicted.zarr --labels truth.tif")


def test_predict_rejects_a_model_of_classes(get_error):
    assert "not values" in get_error(f"predict casi.tif --lidar dsm.tif {MODEL} -o a.tif")


@pytest.mark.parametrize(("difference", "status"), [(0, 0), (0.5, 1)])
def test_check_device_fails_if_the_results_differ(run, monkeypatch, difference, status):
    network = replace(NetworkCheck("auto", 1, 1, 1, 1, 0, 0), difference_from_cpu=difference)
    result = DeviceCheck("GPU", (2, 3, 4), (network,))
    check_device = Mock(return_value=result)
    monkeypatch.setattr("geohsi.datasets.device_check.check_device", check_device)
    assert run("check-device --device cuda:1", status).stdout == f"{result}\n"
    check_device.assert_called_once_with("cuda:1")
