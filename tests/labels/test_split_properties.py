"""Splits and folds are disjoint, for any labels and arguments. The examples are seeded."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from scipy.ndimage import maximum_filter

import geohsi
from geohsi.labels.grouping import assign_folds
from geohsi.labels.samples import LabelledPixels
from tests.helpers import make_raster

# An unbalanced split gives a warning, but must still be disjoint.
pytestmark = pytest.mark.filterwarnings("ignore::geohsi.GeohsiWarning")
seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 1000)
training_sizes = st.one_of(st.floats(0.05, 0.95), st.integers(1, 50))


@st.composite
def code_arrays(draw):
    """Return square patches of up to three classes, from single pixels to large fields."""
    height, width = draw(st.integers(20, 40)), draw(st.integers(41, 60))
    patch_size = draw(st.sampled_from([1, 4, 15]))
    patches = np.random.default_rng(draw(seeds)).choice([0, 0, 3, 7, 300], (height, width))
    patches[0, 0] = 3
    return patches.repeat(patch_size, axis=0).repeat(patch_size, axis=1)[:height, :width]


def split_or_reject(labels, **options):
    try:
        return geohsi.split_labels(labels, **options)
    except geohsi.GeohsiError as error:
        if "leaves no test pixel" not in str(error):
            raise
        reject()


@seeded
@given(code_arrays(), training_sizes, seeds)
def test_a_random_split_partitions_the_labels(codes, size, seed):
    train, test = split_or_reject(make_raster(codes), train=size, method="random", seed=seed)
    assert not ((train > 0) & (test > 0)).any()
    np.testing.assert_array_equal(train + test, codes)


@seeded
@given(code_arrays(), training_sizes, seeds, st.integers(0, 5), st.none() | st.integers(2, 20))
def test_a_block_split_tests_exactly_the_labels_beyond_the_buffer(codes, size, seed, buffer, block):
    train, test = split_or_reject(
        make_raster(codes), train=size, seed=seed, buffer=buffer, block=block
    )
    is_train = train.values > 0
    np.testing.assert_array_equal(train, codes * is_train)
    np.testing.assert_array_equal(test, codes * ~maximum_filter(is_train, 2 * buffer + 1))


@seeded
@given(code_arrays(), st.sampled_from(["blocks", "random"]), seeds)
def test_a_split_of_values_is_disjoint(codes, method, seed):
    values = make_raster(np.where(codes > 0, codes - 3, np.nan)).assign_attrs(quantity="height")
    train, test = split_or_reject(values, train=0.5, method=method, seed=seed, buffer=0)
    assert not (train.notnull() & test.notnull()).any()
    np.testing.assert_array_equal(train.fillna(test), values)


@seeded
@given(code_arrays(), st.integers(1, 15), st.booleans(), seeds)
def test_split_of_overlapping_scenes_is_disjoint(codes, shift, has_other_site, seed):
    full = make_raster(codes)
    scenes = [full[:, :25], full[:, shift:]]
    if has_other_site:
        scenes.append(full.assign_coords(x=full.x + 1000))
    trains, tests = split_or_reject(scenes, train=0.5, seed=seed, buffer=0)
    for train in trains[:2]:
        for test in tests[:2]:
            assert not ((train > 0) & (test > 0)).any()  # xarray intersects the coordinates


@seeded
@given(code_arrays(), seeds)
def test_every_class_is_spread_over_several_folds(codes, seed):
    samples = LabelledPixels.from_scene(make_raster(codes), make_raster(codes))
    folds, _ = assign_folds(samples, np.random.default_rng(seed))
    assert folds.shape == (np.count_nonzero(codes),)
    for code in samples.legend.codes:
        class_folds = folds[samples.codes == code]
        assert len(class_folds) == 1 or 1 < len(np.unique(class_folds)) <= 5
