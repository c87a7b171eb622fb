import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import geohsi
from tests.helpers import make_raster, make_striped_scene


def make_labels(codes, classes=None):
    return geohsi.open_labels(make_raster(codes), like=make_raster(codes), classes=classes)


RNG = np.random.default_rng(0)
CODES = RNG.choice([0, 3, 7, 9], (12, 20), p=[0.2, 0.5, 0.2, 0.1]).repeat(12, 0).repeat(12, 1)
LABELS = make_labels(CODES, {3: "oak", 7: "pine", 9: "birch"})


def test_metrics_equal_those_of_scikit_learn():
    mapped = np.where(RNG.random(CODES.shape) < 0.7, CODES, RNG.choice([0, 3, 7, 11], CODES.shape))
    report = geohsi.assess(make_labels(mapped).chunk(50).T, LABELS)
    is_compared = (CODES > 0) & (mapped > 0)
    pair = CODES[is_compared], mapped[is_compared]
    assert report.overall_accuracy == pytest.approx(metrics.accuracy_score(*pair))
    assert report.kappa == pytest.approx(metrics.cohen_kappa_score(*pair))
    recall = metrics.recall_score(*pair, labels=[3, 7, 9], average=None)
    assert report.average_accuracy == pytest.approx(recall.mean())
    np.testing.assert_allclose(report.per_class.f1, metrics.f1_score(*pair, average=None))
    np.testing.assert_array_equal(report.confusion, metrics.confusion_matrix(*pair))
    assert report.unmapped == ((CODES > 0) & (mapped == 0)).sum()
    assert "birch" in str(report)


def test_named_classes_match_by_name_and_lists_are_pooled():
    renumbered = geohsi.open_labels(LABELS, like=LABELS, classes=["Birch", "PINE", "oak"])
    report = geohsi.assess([renumbered, LABELS], [LABELS, LABELS])
    assert report.overall_accuracy == 1
    assert report.per_class.pixels.sum() == 2 * (CODES > 0).sum()
    with pytest.warns(geohsi.GeohsiWarning, match="no class named pine, birch"):
        geohsi.assess(make_labels(CODES, {3: "oak", 7: "Kiefer"}), LABELS)
    with pytest.raises(geohsi.GeohsiError, match="share no class name"):
        geohsi.assess(make_labels(CODES, {3: "Eiche"}), LABELS)


def test_coordinates_that_differ_by_rounding_are_one_grid():
    assert geohsi.assess(LABELS.assign_coords(x=LABELS.x + 1e-9), LABELS).overall_accuracy == 1


def test_crops_of_an_unreferenced_scene_align_by_pixel_position():
    unreferenced = make_raster(CODES, None, None)
    labels = geohsi.open_labels(unreferenced, like=unreferenced)
    for crop in (labels[::-1], labels[20:50, 7:], labels[::2]):
        assert geohsi.assess(crop, labels).overall_accuracy == 1
    with pytest.raises(geohsi.GeohsiError, match="does not overlap"):
        geohsi.assess(labels[:20], labels[20:40])


def test_overlap_counts_test_pixels_with_a_training_pixel_in_their_window():
    cover = make_raster(np.ones((9, 20), int))
    train, test = cover * 0, cover * 0
    train[4, 4], test[4, [5, 9, 10, 19]] = 1, 1
    assert geohsi.assess(cover, test, train=train, window=11).overlap == 0.5
    report = geohsi.assess(cover.assign_attrs(window=3), test, train=train)
    assert "25.0% of the test pixels have a training pixel inside their 3 x 3" in str(report)


def test_the_default_split_leaves_no_overlap():
    _, labels = make_striped_scene(shape=(90, 120))
    train, test = geohsi.split_labels(labels, train=0.3)
    assert geohsi.assess(labels, test, train=train).overlap == 0


def test_class_names_are_escaped_in_html():
    names = {1: "<b>oak & ash</b>", 2: "=1+1"}
    labels = geohsi.open_labels(
        codes := make_raster(np.tile([1, 2], (2, 2))), like=codes, classes=names
    )
    report = geohsi.assess(labels, labels)
    assert list(report.to_dataframe().index) == list(names.values())
    assert "&lt;b&gt;oak &amp; ash" in report._repr_html_()


@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 999), min_size=3, max_size=3, unique=True), st.booleans())
def test_renumbering_the_classes_renumbers_the_confusion_matrix(new_codes, areas):
    mapped, true = np.random.default_rng(0).integers(3, size=(2, 9, 14))
    original, renumbered = (
        geohsi.assess(
            make_raster(np.take(codes, mapped)), make_raster(np.take(codes, true)), areas=areas
        )
        for codes in ([1, 2, 3], new_codes)
    )
    order = list(map(str, new_codes))
    np.testing.assert_allclose(renumbered.confusion.loc[order, order], original.confusion)
    assert renumbered.kappa == pytest.approx(original.kappa)
