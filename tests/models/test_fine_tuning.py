"""Fine-tuning a model on new labels."""

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import geohsi
from tests.helpers import make_field_scene, make_striped_scene

NAMES = {1: "wheat", 2: "rye", 3: "oats", 4: "maize"}
MODULE_TRAINING = {"learning_rate": 0.03, "epochs": 12}


def build_module(class_count=3):
    return nn.Sequential(nn.Conv2d(6, 3, 3), nn.ELU(), nn.Flatten(), nn.Linear(3, class_count))


def make_fields(seed, *names):
    """Return a scene, sparse labels of `names` that are numbered from 1, and the full labels."""
    scene, codes = make_field_scene((36, 48), size=6, noise=100, seed=seed)
    is_labelled = np.random.default_rng(0).random(codes.shape) < 0.2
    sparse_codes = xr.zeros_like(codes)
    for code, name in NAMES.items():
        if name in names:
            sparse_codes.values[is_labelled & (codes.values == code)] = names.index(name) + 1
    labels = geohsi.open_labels(sparse_codes, like=scene, classes=dict(enumerate(names, 1)))
    return scene, labels, geohsi.open_labels(codes, like=scene, classes=NAMES)


@pytest.fixture(scope="module")
def small_listnet():
    scene, labels = make_striped_scene(shape=(5, 9))
    return scene, labels, scene.hsi.fit(labels, network="listnet", epochs=1)


@pytest.mark.parametrize(
    "options",
    [
        {"network": "discriminant"},
        {"network": "svm"},
        {"network": build_module(), "window": 3, "components": 6} | MODULE_TRAINING,
    ],
    ids=["discriminant", "svm", "module"],
)
def test_fine_tuning_adds_new_classes_and_keeps_old_ones(options, tmp_path):
    scene, labels, _ = make_fields(0, "wheat", "rye", "oats")
    base_model = scene.hsi.fit(labels, **options)
    before = scene.hsi.probabilities(base_model).compute()
    new_scene, new_labels, all_labels = make_fields(1, "maize", "rye", "wheat")
    is_module = isinstance(options["network"], nn.Module)
    training_options = MODULE_TRAINING if is_module else {}
    tuned_model = new_scene.hsi.fit(new_labels, pretrained=base_model, **training_options)

    assert dict(zip(tuned_model.legend.codes, tuned_model.legend.names, strict=True)) == NAMES
    assert (
        geohsi.assess(new_scene.hsi.classify(tuned_model), all_labels).per_class.recall.min() > 0.6
    )
    xr.testing.assert_equal(tuned_model.features(new_scene), base_model.features(new_scene))
    xr.testing.assert_equal(scene.hsi.probabilities(base_model), before)
    tuned_model.save(tmp_path / "model")
    loaded = geohsi.load_model(tmp_path / "model", network=build_module(4) if is_module else None)
    xr.testing.assert_equal(new_scene.hsi.classify(loaded), new_scene.hsi.classify(tuned_model))


def test_stored_labels_are_added_without_duplicates(tmp_path):
    scene, labels, _ = make_fields(0, "wheat", "rye", "oats")
    scene.hsi.fit(labels, network="discriminant").save(tmp_path / "model")
    model = geohsi.load_model(tmp_path / "model")
    assert model.label_counts == {code: int((labels == code).sum()) for code in (1, 2, 3)}
    assert scene.hsi.fit(labels, pretrained=model).label_counts == model.label_counts
    assert scene.hsi.fit(labels.where(labels < 3, 0), pretrained=model).label_counts[3] > 0


def test_fine_tuning_starts_from_the_pretrained_weights(small_listnet):
    scene, labels, base_model = small_listnet
    crop = scene.isel(y=slice(1, 4))
    tuned_model = crop.hsi.fit(labels, pretrained=base_model, epochs=1, learning_rate=1e-9)
    for actual, expected in zip(
        tuned_model.network.parameters(), base_model.network.parameters(), strict=True
    ):
        torch.testing.assert_close(actual, expected)
    xr.testing.assert_equal(tuned_model.features(scene), base_model.features(scene))


def test_labels_of_another_task_replace_the_classes(small_listnet):
    scene, labels, base_model = small_listnet
    halves = geohsi.open_labels(1 + (labels > 10), like=scene, classes={1: "wet", 2: "dry"})
    assert scene.hsi.fit(halves, pretrained=base_model, epochs=1).legend.names == ("wet", "dry")


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda scene: scene, {"network": "cnn3d"}, "determines network="),
        (lambda scene: scene, {"components": 5}, "determines components="),
        (lambda scene: scene.assign(spectra=scene.spectra / 1e4), {}, "check=False"),
        (lambda scene: scene.drop_vars("lidar"), {}, "LiDAR"),
    ],
)
def test_input_that_conflicts_with_the_model_is_rejected(trained, transform, options, message):
    scene, labels, model = trained
    with pytest.raises(geohsi.GeohsiError, match=message):
        transform(scene).hsi.fit(labels, pretrained=model, **options)


def test_series_model_cannot_be_fine_tuned_on_a_scene(pretrained):
    scene, labels = make_striped_scene()
    _, series_model = pretrained
    with pytest.raises(geohsi.GeohsiError, match="model of a scene"):
        scene.hsi.fit(labels, pretrained=series_model)
