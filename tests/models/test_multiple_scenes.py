"""Fitting, splitting and assessing several scenes together."""

import numpy as np
import pytest
import xarray as xr
from affine import Affine
from sklearn.linear_model import LogisticRegression

import geohsi
from tests.helpers import TRANSFORM, make_raster, make_striped_scene

FAST_OPTIONS = {"network": LogisticRegression()}


def test_fitting_two_halves_equals_fitting_the_full_scene():
    scene, labels = make_striped_scene()
    north = scene.isel(y=slice(8))
    south = scene.isel(y=slice(8, None), band=slice(None, None, -1))
    halves = [(north, labels[:8]), (south, labels[8:])]
    models = geohsi.fit(halves, **FAST_OPTIONS), scene.hsi.fit(labels, **FAST_OPTIONS)
    xr.testing.assert_allclose(*(scene.hsi.probabilities(model) for model in models), atol=1e-4)


def test_classes_are_merged_by_name_across_the_labelled_scenes():
    scene, labels = make_striped_scene()
    swapped = make_raster(np.select([labels == 10, labels == 300], [2, 1]))
    recoded_labels = geohsi.open_labels(swapped, like=scene, classes={1: "Roof", 2: "water"})
    pairs = [
        (scene, labels.where(labels < 300, 0)),
        (scene, recoded_labels),
        (scene * 1e6, labels * 0),
    ]
    model = geohsi.fit(pairs, **FAST_OPTIONS)
    assert sorted(model.legend.display_names) == ["Roof", "road", "water"]
    assert geohsi.assess(scene.hsi.classify(model), labels).overall_accuracy == 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda scene: scene.assign(spectra=scene.spectra / 1e4), "scene 2 are on another scale"),
        (
            lambda scene: scene.assign(spectra=scene.spectra * 10),
            "scene 2 are on another scale.* 0.1",
        ),
        (
            lambda scene: scene.assign(spectra=scene.spectra.copy(data=scene.spectra.data[::-1])),
            "if reversed",
        ),
        (
            lambda scene: scene.assign(spectra=scene.spectra.where(scene.band < 9)),
            "Scene 2 lacks 16 of",
        ),
        (lambda scene: scene.drop_vars("lidar"), "Scene 2: It has 0 LiDAR"),
        (lambda scene: scene.isel(band=slice(12)), "Scene 2: .* lacks 12"),
    ],
)
def test_error_identifies_the_incompatible_scene(transform, message):
    scene, labels = make_striped_scene()
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.fit([(scene, labels), (transform(scene), labels)], **FAST_OPTIONS)


def test_mosaic_prediction_equals_full_scene_prediction(trained, tmp_path):
    scene, _, model = trained
    for i, rows in enumerate((slice(9), slice(9, None))):
        for j, columns in enumerate((slice(13), slice(13, None))):
            geohsi.write_geotiff(scene.isel(y=rows, x=columns), tmp_path / f"{i}{j}")
    mosaic = geohsi.open_scene(f"{tmp_path}/*/spectra.tif", lidar=f"{tmp_path}/*/lidar.tif")
    xr.testing.assert_allclose(
        *(source.hsi.probabilities(model) for source in (mosaic, scene)), atol=1e-5
    )


def test_split_by_scene_keeps_every_class_in_both_subsets():
    class_pairs = [(1, 2), (1, 2), (1, 3), (1, 2), (1, 2), (2, 3), (0, 0)]
    transforms = [TRANSFORM @ Affine.translation(6 * i, 0) for i in range(7)]  # side by side
    labels = [
        make_raster(np.tile(pair, (4, 3)), transform)
        for pair, transform in zip(class_pairs, transforms, strict=True)
    ]
    for seed in range(5):
        train, test = geohsi.split_labels(labels, train=0.55, seed=seed)
        assert not any(a.any() and b.any() for a, b in zip(train, test, strict=True))
        assert set(np.unique(train)) == set(np.unique(test)) == {0, 1, 2, 3}
        np.testing.assert_array_equal(np.add(train, test), labels)
    with pytest.warns(geohsi.GeohsiWarning, match="left for 3.*several"):
        geohsi.split_labels(labels[:5], train=0.6)


def test_overlapping_flights_are_split_and_assessed_as_one_site():
    _, labels = make_striped_scene(shape=(90, 120))
    flights = [labels.isel(x=slice(100)), labels.isel(x=slice(30, None), y=slice(None, None, -1))]
    train, test = geohsi.split_labels(flights, train=0.3)
    assert geohsi.assess(flights, test, train=train).overlap == 0
    assert all(part.any() for part in (*train, *test))
    by_flight = geohsi.assess(
        flights, [flights[0] * 0, flights[1]], train=[flights[0], flights[1] * 0]
    )
    assert by_flight.overlap == pytest.approx((70 + 15) / 90)


def test_scenes_of_one_shape_without_georeferencing_are_split_identically():
    _, labels = make_striped_scene(shape=(90, 120))
    unreferenced = make_raster(labels.values, None, None)
    train, _ = geohsi.split_labels([unreferenced, unreferenced], train=0.3)
    np.testing.assert_array_equal(*train)
