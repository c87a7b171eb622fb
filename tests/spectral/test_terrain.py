"""A surface model is converted to height above ground, and other layers are left unchanged."""

import numpy as np
import pytest
import xarray as xr

import geohsi
from tests.helpers import make_raster

ROOFS = np.kron(np.random.default_rng(0).random((8, 10)) < 0.3, np.ones((8, 8), int))
Y, X = np.indices(ROOFS.shape)


def build_urban_scene(ground, heights=12 * ROOFS, seed=0):
    """Return a scene in which only the LiDAR distinguishes roofs from streets."""
    rng = np.random.default_rng(seed)
    surface = ground + heights + rng.normal(0, 0.2, ROOFS.shape)
    return geohsi.open_scene(
        make_raster(rng.normal(900, 50, (5, *Y.shape))), lidar=make_raster(surface)
    )


@pytest.mark.parametrize("network", ["auto", "listnet", "forest"])
@pytest.mark.parametrize("training_ground", [20, 0.2 * X])
def test_a_model_generalises_to_higher_ground_and_to_slopes(network, training_ground, monkeypatch):
    monkeypatch.setattr("geohsi.models.estimators.FOREST_TREE_COUNT", 20)
    sparse_labels = make_raster((ROOFS + 1) * ((X + 3 * Y) % 7 == 0))
    model = build_urban_scene(training_ground).hsi.fit(sparse_labels, network=network, epochs=2)
    for ground in (420, -30, 400 + 0.3 * X - 0.2 * Y):
        assert (build_urban_scene(ground, seed=1).hsi.classify(model) == ROOFS + 1).mean() > 0.93


def test_height_above_ground_is_not_normalised_again_under_a_closed_canopy():
    stands = np.select([X < 6, X < 70], [0, 10], 25)
    scene = build_urban_scene(0, stands)
    model = scene.hsi.fit(make_raster(stands + 1), network="discriminant")
    assert model.summary()["heights"] == ["as given"]
    assert (build_urban_scene(0, 10 + 0 * X).hsi.classify(model) == 11).mean() > 0.99


@pytest.mark.parametrize(
    ("options", "heights"),
    [
        ({}, ["from the local ground", "as given"]),
        ({"surface": False}, ["as given"] * 2),
        ({"surface": [False, True]}, ["as given", "from the local ground"]),
        ({"recipe": "reference", "epochs": 1}, ["as given"] * 2),
    ],
)
def test_surface_models_are_detected_per_layer(options, heights):
    scene = build_urban_scene(50).isel(y=slice(16), x=slice(24))
    scene = scene[["spectra"]].assign(lidar=xr.concat([scene.lidar, scene.lidar - 50], "layer"))
    assert scene.hsi.fit(make_raster(ROOFS + 1), **options).summary()["heights"] == heights


def test_ground_estimate_is_independent_of_tiles_and_ignores_nodata(monkeypatch):
    scene = build_urban_scene(100 + 0.1 * X).compute()
    scene.lidar[0, 30:34, 40:50] = np.nan
    model = scene.hsi.fit(make_raster(ROOFS + 1), network="discriminant")
    expected = model.features(scene).compute()
    monkeypatch.setattr("geohsi.spectral.terrain._TILE_SIDE", 17)
    xr.testing.assert_equal(model.features(scene.chunk(x=70)), expected)
    assert (scene.hsi.classify(model) == 0).sum() == 40
