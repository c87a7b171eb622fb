"""Clustering pixels without labels."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import geohsi
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene


def test_clusters_separate_materials_by_spectrum_and_height():
    scene, labels = make_striped_scene()
    scene["lidar"] = scene.lidar.where(scene.lidar > 5, 0)  # so that it is a canopy height
    clusters = scene.hsi.cluster_pixels(3)
    assert clusters.chunks
    assert clusters.attrs["class_codes"] == [1, 2, 3]
    assert adjusted_rand_score(labels.values.ravel(), clusters.values.ravel()) == 1


def test_clusters_do_not_depend_on_chunks_or_tiles(monkeypatch):
    scene, _ = make_striped_scene(shape=(70, 90), lidar=False)
    monkeypatch.setattr("geohsi.models.clustering.SAMPLE_SIZE", 500)
    expected = scene.hsi.cluster_pixels(5).values
    monkeypatch.setattr("geohsi.models.clustering.TILE_SIDE", 40)
    np.testing.assert_array_equal(scene.chunk(y=66, x=70).hsi.cluster_pixels(5), expected)


def test_nodata_and_masked_pixels_are_zero_and_the_largest_cluster_is_first():
    scene, _ = make_striped_scene(lidar=False)
    spectra = scene.spectra.compute()
    spectra[:, :4] = np.nan
    mask = np.zeros((21, 30), bool)
    mask[:, :6] = True
    expected = np.tile([0] * 6 + [2] * 4 + [1] * 10 + [1] * 10, (21, 1))
    mask[:, 20:], expected[:, 20:], expected[:4] = True, 0, 0
    np.testing.assert_array_equal(spectra.hsi.cluster_pixels(2, mask=mask), expected)


def test_a_cube_and_its_table_are_clustered_by_season():
    cube = make_seasonal_cube()
    cube[:, :, 0, 0] = np.nan
    expected = np.tile([2] * 7 + [1] * 7, (9, 1))
    expected[0, 0] = 0
    table = cube.stack(sample=("y", "x")).reset_index("sample")
    np.testing.assert_array_equal(cube.sits.cluster_pixels(2), expected)
    np.testing.assert_array_equal(table.sits.cluster_pixels(2), expected.ravel())


@pytest.mark.parametrize(
    ("count", "message"), [(1, "from 2"), (1001, "at most 1,000"), (13, "only 12 pixels")]
)
def test_an_impossible_cluster_count_is_rejected(count, message):
    spectra = make_raster(np.random.default_rng(0).random((2, 3, 4)))
    with pytest.raises(geohsi.GeohsiError, match=message):
        spectra.hsi.cluster_pixels(count)
