import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

import geohsi
from geohsi import sieve
from tests.helpers import forbid_compute, make_raster
from tests.postprocessing.speckle import NAMES, iterate_patches, make_speckled_map


@pytest.mark.parametrize(("size", "noise"), [(2, 0.3), (5, 1), (12, 0.4), (60, 0.6), (10**12, 0)])
def test_no_small_patch_remains_under_any_tiling(size, noise, monkeypatch):
    cover = make_speckled_map(size, noise=noise)
    before, after = cover.to_numpy(), sieve(cover, size).to_numpy()
    assert np.array_equal(after == 0, before == 0)
    assert all((after[p] == before[p]).all() for p in iterate_patches(before) if p.sum() >= size)
    for patch in (p for p in iterate_patches(after) if p.sum() < size):
        assert not after[ndimage.binary_dilation(patch) & ~patch].any()
    for tile_size, chunks in ((6, 9), (11, (1, 37))):
        monkeypatch.setattr("geohsi.postprocessing.sieve.TILE_SIZE", tile_size)
        lazy = cover.copy(data=cover.chunk().data.rechunk(chunks))
        assert np.array_equal(sieve(lazy, size), after)


def test_a_small_patch_joins_the_class_with_the_longest_border():
    codes = np.array([[1, 1, 1, 1, 2, 2, 2], [1, 1, 1, 1, 3, 3, 2], [1, 1, 1, 1, 2, 2, 2]])
    assert np.array_equal(sieve(make_raster(codes), 3), np.where(codes == 3, 2, codes))
    assert np.array_equal(sieve(make_raster(codes), 2), codes)


def test_the_sieve_is_lazy_and_keeps_the_legend(tmp_path):
    cover = make_speckled_map(0)
    geohsi.write_geotiff(cover, path := tmp_path / "cover.tif")
    with forbid_compute():
        from_array, from_file = sieve(cover.chunk(8), 4), sieve(path, 4)
    assert from_array.attrs == from_file.attrs == cover.attrs
    assert np.array_equal(from_array, from_file)
    geohsi.write_geotiff(from_file, path, overwrite=True)
    assert geohsi.open_labels(path, like=cover).class_names == list(NAMES.values())


def test_masks_and_masked_maps_are_sieved():
    cover = make_speckled_map(1)
    assert np.array_equal(sieve(cover.where(cover != 2), 4) == 0, cover.isin([0, 2]))
    mask = np.zeros((5, 8), bool)
    mask[:, 4:], mask[2, [1, 6]] = True, [True, False]
    assert np.array_equal(sieve(make_raster(mask), 2), np.broadcast_to(np.arange(8) > 3, (5, 8)))


def test_codes_with_one_name_form_one_patch_and_are_kept():
    codes = np.array([[3, 3, 3, 3, 1, 2, 3, 2], [3, 3, 3, 3, 1, 2, 3, 3], [3] * 8])
    cover = geohsi.with_legend(make_raster(codes), {1: "paved", 2: "paved", 3: "tree"})
    codes[0, 7] = 3
    np.testing.assert_array_equal(sieve(cover, 4), codes)


law = settings(max_examples=20, derandomize=True, deadline=None, database=None)
# Class indexes from 0 to 3, and -1 for nodata.
class_indexes = arrays(
    "i2",
    st.tuples(st.integers(2, 9), st.integers(2, 12)),
    elements=st.integers(-1, 3),
    fill=st.nothing(),
)
sizes = st.integers(2, 12)


def sieve_in_small_tiles(codes, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("geohsi.postprocessing.sieve.TILE_SIZE", 5)
        return sieve(make_raster(codes).assign_attrs(nodata=-1), size).to_numpy()


@law
@given(class_indexes, sizes)
def test_the_sieve_is_idempotent(codes, size):
    sieved = sieve_in_small_tiles(codes, size)
    np.testing.assert_array_equal(sieve_in_small_tiles(sieved, size), sieved)


@law
@given(class_indexes, sizes, st.lists(st.integers(0, 999), min_size=4, max_size=4, unique=True))
def test_renumbering_the_classes_renumbers_the_sieved_map(codes, size, new_codes):
    lookup = np.array([*new_codes, -1])
    expected = lookup[sieve(make_raster(codes).assign_attrs(nodata=-1), size)]
    np.testing.assert_array_equal(sieve_in_small_tiles(lookup[codes], size), expected)
