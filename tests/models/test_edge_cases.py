"""Fitting and prediction on degenerate input."""

import numpy as np
import pytest
import torch
import xarray as xr

import geohsi
from geohsi.models.trainer import set_conv3d_layout
from geohsi.networks import CNN3D
from tests.helpers import make_pixels, make_raster, make_striped_scene


@pytest.mark.parametrize("crop", [{"y": [3], "x": [4]}, {"y": [3]}, {"x": [4]}])
def test_single_pixel_row_or_column_is_classified_and_written(trained, crop, tmp_path):
    scene, labels, model = trained
    probabilities = geohsi.smooth(scene.isel(crop).hsi.probabilities(model))
    class_map = geohsi.most_likely(probabilities)
    geohsi.write_geotiff(class_map, tmp_path / "图 1.tif")
    np.testing.assert_array_equal(
        geohsi.open_labels(tmp_path / "图 1.tif", like=class_map), class_map
    )
    assert geohsi.assess(class_map, labels.isel(crop)).overall_accuracy > 0.6


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -np.inf])
def test_empty_scene_is_classified_as_nodata(trained, fill_value):
    scene, _, model = trained
    assert not xr.full_like(scene, fill_value).hsi.classify(model).any()


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -np.inf])
def test_fitting_an_empty_scene_is_rejected(fill_value):
    scene, labels = make_striped_scene()
    with pytest.raises(geohsi.GeohsiError, match="No pixel"):
        xr.full_like(scene, fill_value).hsi.fit(labels)


@pytest.mark.parametrize("network", ["auto", "listnet", "cnn3d"])
def test_300_single_label_classes_with_constant_and_infinite_values_give_probabilities(
    network, tmp_path
):
    spectra = make_pixels((3, 16, 20), "f4")
    spectra[0] = 7
    spectra[1, -1, -1] = np.inf
    scene = geohsi.open_scene(make_raster(spectra))
    codes = np.arange(1, 321).reshape(16, 20)
    model = scene.hsi.fit(make_raster(codes * (codes <= 300)), network=network, epochs=1)
    model.save(tmp_path / "模型 1")
    probabilities = scene.hsi.probabilities(geohsi.load_model(tmp_path / "模型 1")).compute()
    assert probabilities.shape == (300, 16, 20)
    np.testing.assert_allclose(probabilities.sum("label"), 1, atol=1e-5)


@pytest.mark.parametrize(("code", "message"), [(0, "mark no pixel"), (10, "two classes")])
def test_fewer_than_two_classes_are_rejected(code, message):
    scene, labels = make_striped_scene()
    with pytest.raises(geohsi.GeohsiError, match=message):
        scene.hsi.fit(xr.full_like(labels, code))


def test_constant_lidar_is_dropped_with_a_warning():
    scene, labels = make_striped_scene(shape=(4, 12))
    with pytest.warns(geohsi.GeohsiWarning, match="LiDAR is constant"):
        model = scene.assign(lidar=scene.lidar * 0).hsi.fit(labels, epochs=1)
    assert model.summary()["lidar_layers"] == 0


def test_gradients_are_independent_of_the_memory_layout():
    network = CNN3D(3, 38).eval()
    windows = torch.randn(4, 38, 19, 19)
    gradients = []
    for channels_last in (False, True):
        set_conv3d_layout(network, channels_last=channels_last)
        loss = network(windows).square().sum()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3, check_stride=False)


def test_tiles_without_data_never_reach_the_network(trained, pretrained, monkeypatch):
    scene, _, model = trained
    cube, series_model = pretrained
    monkeypatch.setattr("geohsi.timeseries.series._TILE_SIZE", 1)
    filled = cube.where(cube.x < cube.x[7]).sits.reconstruct(series_model, times="20D")
    monkeypatch.setattr("geohsi.runtime.inference.InferenceSession.acquire", pytest.fail)
    assert not (scene * np.nan).hsi.classify(model).any()
    assert filled[..., 7:].isnull().all()
