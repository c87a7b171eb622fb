import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import geohsi
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene


@pytest.mark.parametrize("network", ["listnet", LogisticRegression()])
def test_cross_validation_tests_each_point_once(network):
    scene, labels = make_striped_scene(shape=(60, 90))
    points, _ = geohsi.split_labels(labels, train=12, method="random")
    result = geohsi.cross_validate(scene, points, folds=3, network=network, epochs=12)
    assert result.folds.test.sum() == result.network.confusion.to_numpy().sum() == 36
    assert min(result.network.overall_accuracy, result.baseline.overall_accuracy) > 0.6
    assert "3 folds of whole blocks" in str(result)


def test_groups_prevent_leakage_within_a_field():
    """Each field has its own spectrum and an arbitrary class, so only a leak can score."""
    rng, fields = np.random.default_rng(0), np.arange(40).repeat(5).reshape(10, 20)
    scene = make_raster(rng.normal(9, 1, (6, 40))[:, fields] + rng.normal(0, 0.01, (6, 10, 20)))
    labels, options = make_raster(1 + fields % 2), {"network": LogisticRegression(), "folds": 2}
    by_field = geohsi.cross_validate(scene, labels, groups=make_raster(fields), **options)
    by_pixel = geohsi.cross_validate(scene, labels, block=1, **options)
    assert by_field.baseline.overall_accuracy < 0.7 < 0.8 < by_pixel.baseline.overall_accuracy


@pytest.mark.parametrize("is_table", [False, True])
def test_cubes_and_tables_are_cross_validated(is_table):
    source, labels = (
        make_seasonal_cube(20, (6, 8), step=18),
        make_raster(np.tile([1] * 4 + [2] * 4, (6, 1))),
    )
    if is_table:
        source, labels = (
            source.stack(sample=("y", "x")).reset_index("sample"),
            labels.values.ravel(),
        )
    result = geohsi.cross_validate(source, labels, folds=2, block=2, epochs=12)
    assert result.grouping == ("clusters" if is_table else "blocks")
    assert min(result.network.overall_accuracy, result.baseline.overall_accuracy) > 0.9


def test_the_buffer_never_removes_a_whole_class():
    scene, _ = make_striped_scene(shape=(60, 90))
    codes = np.zeros((60, 90), int)
    codes[2::14, 5], codes[2::14, 45], codes[28:36, 80] = 1, 2, 3
    options = {"folds": 2, "block": 2, "buffer": 8, "network": LogisticRegression()}
    result = geohsi.cross_validate(scene, make_raster(codes), **options)
    assert result.network.per_class.recall.min() == 1
