"""The default model on ground that its labels do not show."""

import numpy as np
import pytest

import geohsi
from tests.helpers import make_raster, make_striped_scene


@pytest.fixture(scope="module")
def clouded():
    """A model, a scene with a simulated cloud, and the cloud's mask."""
    scene, labels = make_striped_scene(shape=(40, 48))
    points, _ = geohsi.split_labels(labels, train=60, method="random")
    is_cloud = np.zeros(labels.shape, bool)
    is_cloud[4:12, 2:10] = True
    spectra = scene.spectra.copy(data=np.where(is_cloud, np.float32(6000), scene.spectra))
    return scene.hsi.fit(points), scene.assign(spectra=spectra), is_cloud


def test_a_cloud_is_novel_and_not_confident(clouded):
    model, scene, is_cloud = clouded
    novelty = scene.hsi.compute_novelty(model).values
    confidence = scene.hsi.probabilities(model).values.max(axis=0)
    assert (novelty[is_cloud] > 1).all()
    assert (novelty[~is_cloud] > 1).mean() < 0.1
    assert confidence[is_cloud].max() < 0.5 < 0.9 < confidence[~is_cloud].mean()


def test_max_novelty_and_mask_leave_exactly_those_pixels_unmapped(clouded, tmp_path):
    model, scene, is_cloud = clouded
    model.save(tmp_path / "model")
    loaded = geohsi.load_model(tmp_path / "model")
    is_novel = scene.hsi.compute_novelty(model).values > 1
    np.testing.assert_array_equal(scene.hsi.classify(loaded, max_novelty=1) == 0, is_novel)
    np.testing.assert_array_equal(
        scene.hsi.classify(model, mask=make_raster(is_cloud)) == 0, is_cloud
    )


def test_a_largely_novel_scene_warns_with_the_fraction(clouded):
    model, scene, _ = clouded
    spectra = scene.spectra.where(scene.y > scene.y[9], 6000)
    with pytest.warns(geohsi.GeohsiWarning, match=r"About [789]\d% of the scene is unlike"):
        scene.assign(spectra=spectra).hsi.classify(model)


def test_a_roof_with_the_spectrum_of_a_road_is_no_road():
    """The labelled roofs have a spectrum of their own, so only its height tells the new one."""
    rng = np.random.default_rng(0)
    codes = np.tile(np.repeat([1, 2, 3], 16), (40, 1))  # grass, road and roof
    means = 2000 + rng.normal(0, 40, (12, 4))
    heights = np.where(codes == 3, 10.0, 0.0)
    new_roof = np.s_[28:38, 19:29]
    heights[new_roof] = 10
    scene = geohsi.open_scene(
        make_raster(means[:, codes] + rng.normal(0, 100, (12, *codes.shape))),
        lidar=make_raster(heights + rng.normal(0, 0.2, codes.shape)),
    )
    is_labelled = (rng.random(codes.shape) < 0.2) & (np.arange(40) < 24)[:, None]
    model = scene.hsi.fit(geohsi.open_labels(make_raster(codes * is_labelled), like=scene))
    assert (scene.hsi.classify(model).values[new_roof] == 3).mean() > 0.9


@pytest.mark.parametrize("network", ["auto", "svm"])
def test_rare_classes_are_not_novel_among_many_labels(network, monkeypatch):
    monkeypatch.setattr("geohsi.models.novelty._MAX_LABEL_COUNT", 64)
    rng = np.random.default_rng(0)
    codes = np.tile(np.repeat([1, 2], 20), (30, 1))
    for index in range(4):
        codes[3 + 6 * index : 5 + 6 * index, 5:7] = 3 + index
    spectra = rng.uniform(1000, 3000, (12, 7))[:, codes] + rng.normal(0, 50, (12, *codes.shape))
    scene = geohsi.open_scene(make_raster(spectra))
    model = scene.hsi.fit(geohsi.open_labels(make_raster(codes), like=scene), network=network)
    assert np.median(scene.hsi.compute_novelty(model).values[codes > 2]) < 1


def test_a_network_on_lda_components_of_few_labels_knows_its_own_scene():
    scene, labels = make_striped_scene(60)
    points, _ = geohsi.split_labels(labels, train=20, method="random")
    model = scene.hsi.fit(points, network="listnet", epochs=1)
    assert (scene.hsi.compute_novelty(model) > 1).mean() < 0.1
