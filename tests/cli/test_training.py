"""`train` and `cross-validate`."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from affine import Affine

import geohsi
from tests.helpers import TRANSFORM, make_raster, write_tiff

pytestmark = pytest.mark.usefixtures("scene_files")


@pytest.fixture
def fit(scene_files, monkeypatch):
    """Replace `geohsi.fit` by a mock that returns the shared model."""
    mock = Mock(return_value=scene_files[2])
    monkeypatch.setattr(geohsi, "fit", mock)
    return mock


@pytest.fixture
def crops(cube):
    codes = np.tile(np.arange(14, dtype="u1") // 7 + 1, (9, 1))
    geohsi.write_geotiff(make_raster(codes), "crops.tif")


def test_training_on_polygons_gives_the_model_of_the_api(run, scene_files):
    options = "--labels fields.gpkg --column cover --network svm --class-weight water=2"
    result = run(f"train casi.tif --lidar dsm.tif {options} -o new.safetensors --json").json
    scene = scene_files[0]
    labels = geohsi.open_labels("fields.gpkg", like=scene, column="cover")
    expected = scene.hsi.fit(labels, network="svm", class_weight={"water": 2})
    assert result == {"output": "new.safetensors", "model": expected.summary()}
    actual = geohsi.load_model("new.safetensors")
    np.testing.assert_allclose(
        scene.hsi.probabilities(actual), scene.hsi.probabilities(expected), atol=1e-4
    )


def test_options_are_passed_to_fit(run, fit):
    options = "--network forest --window 3 --components all --no-surface --shared-bands 450,550.5"
    run(f"train casi.tif --labels truth.tif {options} --class-weight balanced --seed 3 -o new")
    expected = {
        "network": "forest",
        "window": 3,
        "components": None,
        "surface": False,
        "bands": [450, 550.5],
        "class_weight": "balanced",
        "seed": 3,
    }
    assert {name: fit.call_args.kwargs[name] for name in expected} == expected


def test_shared_bands_may_name_another_scene(run, fit, scene_files):
    other = scene_files[0].spectra[:10]
    geohsi.write_geotiff(other, "other.tif")
    run("train casi.tif --labels truth.tif --shared-bands other.tif -o new")
    np.testing.assert_allclose(fit.call_args.kwargs["bands"].wavelength, other.wavelength, 1e-6)


def test_held_out_labels_are_reported_on(run, fit, monkeypatch):
    write_report = Mock()
    monkeypatch.setattr(geohsi, "write_report", write_report)
    line = "train casi.tif --lidar dsm.tif --labels truth.tif --train 20 --method random -o new"
    stdout = run(f"{line} --html report.html").stdout
    ((_, train_labels),) = fit.call_args.args[0]
    assert np.count_nonzero(train_labels) == 3 * 20
    assert "Overall accuracy" in stdout
    assert "11 x 11 window" in stdout
    assert write_report.call_args.args[1] == Path("report.html")
    assert {"model", "scene", "labels", "map"} <= write_report.call_args.kwargs.keys()


def test_each_scene_gets_its_own_lidar_and_labels(run, get_error, fit, scene_files):
    scene, labels, _ = scene_files
    for index, name in enumerate(["north", "south"]):
        transform = TRANSFORM @ Affine.translation(0, 40 * index)
        for directory, raster in {"hsi": scene.spectra, "dsm": scene.lidar, "gt": labels}.items():
            write_tiff(Path(directory, f"{name}.tif"), raster[..., :4, :].to_numpy(), transform)
    line = "train hsi/north.tif hsi/south.tif --lidar dsm/{name}.tif --train 0.5"
    line += " --labels gt/north.tif --labels gt/south.tif"
    assert run(f"{line} -o new --json").json["assessment"]["overlap"] == 0
    pairs = fit.call_args.args[0]
    assert [scene.lidar.shape for scene, _ in pairs] == [(1, 4, 30)] * 2
    assert sorted(np.count_nonzero(labels) for _, labels in pairs) == [0, 4 * 30]
    assert "3 files of labels" in get_error(f"{line} --labels truth.tif -o other")


@pytest.mark.parametrize(
    ("date_counts", "expected"), [((3, 2), [3, 2]), ((3, 1), [4])], ids=["pooled", "joined"]
)
def test_series_are_pooled_if_each_has_several_dates(run, fit, cube, crops, date_counts, expected):
    geohsi.write_geotiff(cube[: date_counts[0]], "first")
    geohsi.write_geotiff(cube[-date_counts[1] :], "second")
    run("train first second --labels crops.tif -o new")
    assert [series.sizes["time"] for series, _ in fit.call_args.args[0]] == expected


def test_dated_files_train_as_one_series(run, fit, cube, crops):
    geohsi.write_geotiff(cube[:3], "dates")
    paths = " ".join(sorted(path.as_posix() for path in Path("dates").glob("*.tif")))
    run(f"train {paths} --kind series --labels crops.tif -o new")
    assert [series.sizes["time"] for series, _ in fit.call_args.args[0]] == [3]


def test_a_pretrained_model_is_fine_tuned_and_applied(run, cube, crops):
    line = "train cube.zarr --labels crops.tif --pretrained bert.safetensors --epochs 1"
    result = run(f"{line} --train 0.3 --method random -o crops.safetensors --json").json
    assert result["assessment"]["overlap"] == 0
    run("classify cube.zarr --model crops.safetensors -o map.tif")
    expected = cube.sits.classify(geohsi.load_model("crops.safetensors"))
    np.testing.assert_array_equal(geohsi.open_labels("map.tif", like=cube), expected)


def test_an_option_for_scenes_is_rejected_for_a_series(get_error, crops):
    assert "--components" in get_error("train cube.zarr --labels crops.tif --components 3 -o new")


def test_cross_validation_tests_every_value_with_both_models(run, cube):
    geohsi.write_geotiff(cube.isel(band=3, drop=True).mean("time"), "nir.tif")
    line = "cross-validate cube.zarr --values nir.tif --network svm --folds 2 --block 4 --json"
    result = run(line).json
    assert result["pls"]["pixels"] == result["network"]["pixels"] == 9 * 14
    assert len(result["folds"]) == 2
    assert "blocks" in result["grouping"]
