import numpy as np
import pytest
from sklearn.decomposition import PCA

import geohsi
from tests.helpers import make_raster


def build_correlated_bands(shape=(70, 150), band_count=9, mean=20_000):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(band_count, band_count))
    sources = rng.normal(size=(band_count, *shape))
    return (mean + np.einsum("ab,byx->ayx", mixing, sources)).astype("f4")


def compute_sklearn_pca(values, component_count):
    pixels = values.reshape(len(values), -1).T.astype("f8")
    valid = np.isfinite(pixels).all(axis=1)
    result = np.full((len(pixels), component_count), np.nan)
    result[valid] = PCA(component_count, whiten=True, svd_solver="full").fit_transform(
        pixels[valid]
    )
    return result.T.reshape(component_count, *values.shape[1:])


@pytest.mark.parametrize("chunks", [None, 7, (64, 70)])
def test_equals_scikit_learn_despite_a_large_mean(chunks):
    values = build_correlated_bands()
    components = geohsi.open_scene(make_raster(values), chunks=chunks).hsi.pca(5)
    assert components.chunks
    assert components.dims == ("component", "y", "x")
    np.testing.assert_allclose(components, compute_sklearn_pca(values, 5), atol=1e-5)


def test_bad_empty_and_constant_bands_and_nodata_are_excluded():
    values = build_correlated_bands()
    values[1], values[4] = np.nan, 7
    values[0, 3, 5] = values[2, :64, :70] = np.nan  # a whole chunk lacks a band
    scene = geohsi.open_scene(
        make_raster(values, good_band=("band", np.arange(9) != 6)), chunks=(64, 70)
    )
    expected = compute_sklearn_pca(values[[0, 2, 3, 5, 7, 8]], 4)
    np.testing.assert_allclose(scene.hsi.pca(4), expected, atol=1e-5)


def test_fitting_reads_each_chunk_once():
    read_sizes = []

    def record_read(block):
        read_sizes.append(block.size)
        return block

    values = make_raster(build_correlated_bands()).chunk(x=75)
    values.data = values.data.map_blocks(record_read, meta=values.data._meta)
    values.hsi.pca(3)
    assert sum(read_sizes) == values.size


def test_more_components_than_bands_are_refused():
    with pytest.raises(geohsi.GeohsiError, match="10 components .* 9 usable bands"):
        make_raster(build_correlated_bands()).hsi.pca(10)
