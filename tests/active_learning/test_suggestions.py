"""Suggesting the pixels to label."""

import numpy as np
import pytest
import shapely

import geohsi
from tests.helpers import make_raster, make_seasonal_cube
from tests.labels.helpers import make_features

SHAPE = (36, 48)


@pytest.fixture(scope="module")
def patchwork():
    """A scene of four large fields and one small one, its classes, and a model that lacks that."""
    rng = np.random.default_rng(0)
    truth = np.array([[1, 2], [3, 4]]).repeat(18, 0).repeat(24, 1)
    truth[4:9, 5:11] = 5
    spectra = rng.uniform(1000, 3000, (8, 6))[:, truth] + rng.normal(0, 60, (8, *SHAPE))
    scene = geohsi.open_scene(make_raster(spectra.astype("f4")))
    codes = np.where((rng.random(SHAPE) < 0.05) & (truth < 5), truth, 0)
    labels = geohsi.open_labels(make_raster(codes), like=scene, classes=dict(enumerate("abcd", 1)))
    return scene, truth, labels, scene.hsi.fit(labels, network="discriminant")


def test_the_first_points_cover_every_class_and_avoid_edges(patchwork):
    scene, truth, *_ = patchwork
    points = scene.hsi.suggest_labels(5)
    assert sorted(truth[points.row, points.column]) == [1, 2, 3, 4, 5]
    assert points.label.isna().all()
    assert points.crs == scene.rio.crs
    np.testing.assert_array_equal(points.geometry.x, scene.x[points.column.to_numpy()])
    np.testing.assert_array_equal(points.geometry.y, scene.y[points.row.to_numpy()])
    for row, column in zip(points.row, points.column, strict=True):
        assert np.ptp(truth[row - 1 : row + 2, column - 1 : column + 2]) == 0


def test_a_model_suggests_the_class_that_it_lacks_and_reports_its_predictions(patchwork):
    scene, truth, _, model = patchwork
    points = scene.hsi.suggest_labels(10, model=model)
    assert 5 in truth[points.row, points.column]
    probabilities = scene.hsi.probabilities(model).values[:, points.row, points.column]
    assert points.prediction.tolist() == ["abcd"[index] for index in probabilities.argmax(axis=0)]
    np.testing.assert_allclose(points.confidence, probabilities.max(axis=0), atol=1e-4)
    novelty = scene.hsi.compute_novelty(model).values[points.row, points.column]
    np.testing.assert_allclose(points.novelty, novelty, rtol=1e-3)


def test_points_are_distinct_candidates_that_the_model_has_no_label_for(patchwork):
    scene, _, labels, model = patchwork
    area = make_features([shapely.box(20, 10, 30, 20)])
    rows, columns = np.nonzero(labels.values[10:20, 20:30] == 0)
    assert len(rows) < 100
    points = scene.hsi.suggest_labels(len(rows), model=model, candidates=area)
    expected = set(zip(rows + 10, columns + 20, strict=True))
    assert set(zip(points.row, points.column, strict=True)) == expected
    with pytest.raises(geohsi.GeohsiError, match=f"only {len(rows)} candidates"):
        scene.hsi.suggest_labels(len(rows) + 1, model=model, candidates=area)


def test_identical_pixels_still_give_the_requested_count():
    spectra = make_raster(np.array([[[1.0, 5.0]], [[2.0, 3.0]]]).repeat(4, 1).repeat(3, 2))
    points = spectra.hsi.suggest_labels(20)
    assert len(set(zip(points.row, points.column, strict=True))) == 20


def test_a_table_goes_round_the_loop_without_repeating_a_sample():
    table = make_seasonal_cube(shape=(3, 6)).stack(sample=("y", "x")).reset_index("sample")
    first = table.sits.suggest_labels(12)
    first["label"] = np.where(first.row % 6 < 3, "spring", "summer")
    model = table.sits.fit(geohsi.open_labels(first, like=table), network="discriminant")
    second = table.sits.suggest_labels(6, model=model)
    assert sorted([*first.row, *second.row]) == list(range(18))
    assert second.prediction.tolist() == np.where(second.row % 6 < 3, "spring", "summer").tolist()


def test_a_model_of_values_suggests_novel_pixels(patchwork):
    scene, truth, labels, _ = patchwork
    values = geohsi.open_values(make_raster(np.where(labels > 0, truth, np.nan)), like=scene)
    points = scene.hsi.suggest_labels(10, model=scene.hsi.fit(values, network="discriminant"))
    assert 5 in truth[points.row, points.column]
    assert "confidence" not in points


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count must be a whole number from 1"),
        ({"count": 2001}, "count must be at most 2,000"),
        ({"count": 1, "model": "a.model"}, "Expected a model of a scene"),
        ({"count": 1, "candidates": np.zeros(SHAPE, bool)}, "only 0 candidates"),
    ],
)
def test_invalid_arguments_are_rejected(patchwork, arguments, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        patchwork[0].hsi.suggest_labels(**arguments)
