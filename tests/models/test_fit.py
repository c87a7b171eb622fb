"""The options and the input validation of fitting a scene."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import geohsi
from tests.helpers import make_raster, make_striped_scene


def flatten_weights(model):
    return torch.cat([parameter.flatten() for parameter in model.network.parameters()])


def test_seed_determines_the_weights_without_changing_the_global_rng():
    scene, labels = make_striped_scene(shape=(3, 11))  # 33 labels: a last batch of one
    state = torch.get_rng_state()
    first, repeated, other = (
        scene.hsi.fit(labels, network="listnet", epochs=1, seed=seed) for seed in (0, 0, 1)
    )
    assert torch.equal(flatten_weights(first), flatten_weights(repeated))
    assert not torch.equal(flatten_weights(first), flatten_weights(other))
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture(scope="module")
def default_listnet():
    scene, labels = make_striped_scene(shape=(3, 11))
    return scene, labels, scene.hsi.fit(labels, network="listnet", epochs=1)


@pytest.mark.parametrize(
    ("option", "step_count"),
    [
        ({"learning_rate": 1e-4}, 2),
        ({"batch_size": 8}, 5),
        ({"augment": False}, 2),
        ({"class_weight": {10: 9}}, 2),
    ],
)
def test_each_training_option_changes_the_weights(default_listnet, option, step_count):
    scene, labels, default_model = default_listnet
    model = scene.hsi.fit(labels, network="listnet", epochs=1, **option)
    assert not torch.equal(flatten_weights(default_model), flatten_weights(model))
    assert len(model.history) == step_count


@pytest.mark.parametrize(
    ("network", "components", "channel_count"),
    [("cnn3d", "auto", 38), ("cnn3d", 30, 30), ("listnet", None, 40), ("discriminant", 30, 30)],
)
def test_components_sets_the_channel_count(network, components, channel_count):
    scene, labels = make_striped_scene(40, (3, 11))
    model = scene.hsi.fit(labels, network=network, components=components, epochs=1)
    assert len(model.features(scene).spectra) == channel_count


def test_bands_dropped_in_training_are_ignored_in_prediction():
    scene, labels = make_striped_scene(shape=(4, 9), lidar=False)
    scene = scene.compute()
    scene.spectra[2] = np.nan
    scene.spectra[5] = 0
    model = scene.hsi.fit(labels, epochs=1)
    expected = scene.hsi.probabilities(model).compute()
    scene.spectra[2] = 1e6
    scene.spectra[5] = np.nan
    np.testing.assert_array_equal(scene.hsi.probabilities(model), expected)


def test_dark_region_of_the_training_scene_passes_the_scale_check():
    scene, labels = make_striped_scene(6, (70, 140), lidar=False)
    scene = scene.where(scene.x < scene.x[70], scene / 400).chunk(70)
    model = scene.hsi.fit(labels[:1], network=LogisticRegression())
    assert model.features(scene).spectra.notnull().all()


def test_class_entirely_on_nodata_is_dropped_with_a_warning():
    scene, labels = make_striped_scene(shape=(4, 12))
    with pytest.warns(geohsi.GeohsiWarning, match="All labels of water lie on nodata"):
        model = scene.where(labels != 10).hsi.fit(labels, network=LogisticRegression())
    assert model.legend.codes == (40, 300)


def test_labels_are_cropped_to_the_scene():
    scene, labels = make_striped_scene(shape=(4, 12))
    model = scene.isel(x=slice(4, None)).hsi.fit(labels, network=LogisticRegression())
    assert model.legend.codes == (40, 300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"labels": make_raster(np.ones((5, 5), int), None, None)},
            "5 x 5 pixels and the scene 21 x 30",
        ),
        ({"labels": make_raster(np.ones((21, 30), int))}, "two classes"),
        ({"labels": make_raster(np.zeros((21, 30), int))}, "no pixel"),
        ({"network": "resnet"}, "'listnet', 'cnn3d'"),
        ({"network": "cnn3d", "recipe": "slow"}, "'fast', 'reference'"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 1}, "batch_size"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"network": "discriminant", "learning_rate": 1}, "does not apply"),
        ({"class_weight": {"lake": 2}}, "names lake, but the labels have the classes water"),
        ({"class_weight": "equal"}, "'balanced'"),
        ({"surface": [True, True]}, "each of the 1 LiDAR"),
        ({"window": 5}, "fixed window size"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_invalid_argument_is_rejected(trained, arguments, message):
    scene, labels, _ = trained
    with pytest.raises(geohsi.GeohsiError, match=message):
        scene.hsi.fit(**{"labels": labels} | arguments)


def test_concurrent_fits_equal_sequential_fits():
    scene, labels = make_striped_scene(shape=(3, 9))

    def compute_loss_history(seed):
        return scene.hsi.fit(labels, network="listnet", epochs=4, seed=seed).history

    expected = [compute_loss_history(seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(compute_loss_history, (1, 2)))
    np.testing.assert_array_equal(actual, expected)
