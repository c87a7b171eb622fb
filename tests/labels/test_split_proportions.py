import numpy as np
import pytest
from scipy.ndimage import distance_transform_cdt

import geohsi
from tests.helpers import make_raster


def make_labels(codes, classes=None):
    return geohsi.open_labels(make_raster(codes), like=make_raster(codes), classes=classes)


RNG = np.random.default_rng(0)
CODES = RNG.choice([0, 3, 7, 9], (12, 20), p=[0.2, 0.5, 0.2, 0.1]).repeat(12, 0).repeat(12, 1)
LABELS = make_labels(CODES, {3: "oak", 7: "pine", 9: "birch"})


def test_a_random_split_is_stratified_disjoint_and_seeded():
    train, test = geohsi.split_labels(LABELS, train=0.2, method="random")
    np.testing.assert_array_equal(train + test, CODES)
    for code in (3, 7, 9):
        assert (train == code).sum() == round((code == CODES).sum() * 0.2)
    assert train.attrs == test.attrs == LABELS.attrs
    assert train.equals(geohsi.split_labels(LABELS, train=0.2, method="random")[0])
    assert not train.equals(geohsi.split_labels(LABELS, train=0.2, method="random", seed=1)[0])
    assert (geohsi.split_labels(LABELS, train=10, method="random")[0] > 0).sum() == 30


def test_a_block_split_keeps_a_buffer_and_every_class():
    train, test = (part.values for part in geohsi.split_labels(LABELS, train=0.3))
    assert distance_transform_cdt(train == 0)[test > 0].min() == 16
    for code in (3, 7, 9):
        assert 0.2 < (train == code).sum() / (code == CODES).sum() < 0.45
        assert (test == code).any()


@pytest.mark.parametrize("train", [0, 1.0, 1.5, -0.2])
def test_a_fraction_outside_zero_to_one_is_refused(train):
    with pytest.raises(geohsi.GeohsiError, match="between 0 and 1"):
        geohsi.split_labels(LABELS, train=train)


@pytest.mark.parametrize("fraction", [0.3, 0.7])
def test_a_clustered_class_gets_its_fraction_and_few_labels_are_dropped(fraction):
    codes = CODES.copy()
    codes[:30, :40] = 1
    parts = geohsi.split_labels(make_labels(codes), train=fraction)
    train, test = (np.bincount(part.values.ravel())[[1, 3, 7, 9]] for part in parts)
    np.testing.assert_allclose(train / (train + test), fraction, atol=0.07)
    assert (train + test).sum() > 0.85 * np.count_nonzero(codes)


def test_a_split_warns_of_untested_and_unbalanced_classes():
    codes = np.zeros((40, 90), int)
    codes[:, :50], codes[:3, 70:73], codes[[20, 35], 88] = 1, 2, 3
    message = "No test pixel is left for 2. Training gets 50% of 3, where 80% was asked for"
    with pytest.warns(geohsi.GeohsiWarning, match=message):
        geohsi.split_labels(make_labels(codes), train=0.8, buffer=9)
