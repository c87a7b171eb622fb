"""The discriminant, and the default model that is distilled from the ensemble."""

import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import geohsi
from geohsi.datasets import open_indian_pines
from geohsi.networks.context import compute_context
from tests.helpers import make_field_scene, make_striped_scene, predict_by_window


def compute_accuracy(scene, model, labels):
    return geohsi.assess(scene.hsi.classify(model), labels).overall_accuracy


@pytest.fixture(scope="module")
def contextual():
    scene, labels = make_field_scene()
    return scene, scene.hsi.fit(labels, network="discriminant")


@pytest.fixture(scope="module")
def distilled():
    scene, labels = make_field_scene()
    return scene, scene.hsi.fit(labels[:36])


@pytest.fixture(params=["contextual", "distilled"])
def fitted(request):
    scene, model = request.getfixturevalue(request.param)
    scene = scene.compute()
    scene.spectra[:, 20:23, 30:35] = np.nan
    scene.spectra[:, 24:, 40:] *= 0.5  # a shadow
    scene.spectra[:, :16, :24] *= 0.01  # and a lake
    return scene, model


def test_context_filter_preserves_edges_and_ignores_nodata():
    image = torch.ones(1, 40, 50, 3)
    image[:, :, 25:] = 30
    image[:, 20, 20] = 0
    *_, widest_context = compute_context(image, 4)
    expected = image[:, 15:-15, 15:-15]
    torch.testing.assert_close(widest_context[expected != 0], expected[expected != 0])


def test_context_outperforms_a_pixelwise_classifier_on_noisy_fields(contextual):
    scene, model = contextual
    test_scene, test_labels = make_field_scene(seed=1)
    # For Gaussian classes with one covariance, LDA is the optimal pixelwise classifier.
    pixelwise = scene.hsi.fit(make_field_scene()[1], network=LinearDiscriminantAnalysis())
    baseline_accuracy = compute_accuracy(test_scene, pixelwise, test_labels)
    assert compute_accuracy(test_scene, model, test_labels) > baseline_accuracy + 0.1


def test_window_is_smaller_for_spatially_uncorrelated_classes(contextual):
    _, model = contextual
    speckle, labels = make_field_scene((36, 48), size=1, noise=100)
    assert speckle.hsi.fit(labels, network="discriminant").window < model.window == 31


def test_dense_inference_equals_window_inference(fitted):
    scene, model = fitted
    scene = scene.isel(y=slice(15, 27), x=slice(10, 40))
    dense = scene.hsi.probabilities(model).to_numpy()
    has_data = ~np.isnan(dense)
    np.testing.assert_allclose(
        dense[has_data], predict_by_window(scene, model)[has_data], atol=1e-4
    )


def test_saved_model_gives_identical_probabilities_and_summary(fitted, tmp_path):
    scene, model = fitted
    model.save(tmp_path / "model")
    loaded = geohsi.load_model(tmp_path / "model")
    expected = scene.hsi.probabilities(model).compute()
    xr.testing.assert_identical(scene.hsi.probabilities(loaded).compute(), expected)
    assert str(loaded) == str(model)


@pytest.mark.parametrize(
    ("chunks", "tile_side", "max_retained_bytes"), [(7, 20, 1e9), (33, 16, 0), (-1, 30, 0)]
)
def test_probabilities_are_independent_of_chunks_and_tiles(
    fitted, chunks, tile_side, max_retained_bytes, monkeypatch
):
    scene, model = fitted
    expected = scene.hsi.probabilities(model).compute()
    monkeypatch.setattr("geohsi.models.scenes.inference.TILE_SIDE", tile_side)
    monkeypatch.setattr("geohsi.spectral.scene._MIN_CHUNK_PIXELS", 1)
    monkeypatch.setattr("geohsi.grid.chunks._MAX_RETAINED_BYTES", max_retained_bytes)
    actual = scene.chunk(y=chunks, x=chunks).hsi.probabilities(model)
    xr.testing.assert_allclose(actual, expected, atol=1e-5)


def test_window_bounds_the_receptive_field(contextual):
    scene, model = contextual
    full, cropped = (
        s.hsi.probabilities(model).values for s in (scene, scene.isel(x=slice(9, None)))
    )
    is_changed = np.abs(full[..., 9:] - cropped).max(axis=(0, 1)) > 1e-5
    assert 10 <= np.flatnonzero(is_changed).max() < model.window // 2
    assert geohsi.smooth(scene.hsi.probabilities(model)).window == model.window + 6


def test_fitted_model_is_independent_of_chunks(contextual, monkeypatch):
    monkeypatch.setattr("geohsi.spectral.scene._MIN_CHUNK_PIXELS", 1)
    scene, model = contextual
    again = scene.chunk(y=23, x=31).hsi.fit(make_field_scene()[1], network="discriminant")
    xr.testing.assert_allclose(*(scene.hsi.probabilities(m) for m in (model, again)), atol=1e-3)


def test_probabilities_are_calibrated():
    scene, labels = make_field_scene(noise=1500)
    test_scene, test_labels = make_field_scene(noise=1500, seed=1)
    probabilities = test_scene.hsi.probabilities(
        scene.hsi.fit(labels, network="discriminant")
    ).compute()
    accuracy = float((geohsi.most_likely(probabilities) == test_labels).mean())
    assert 0.4 < accuracy < 0.9
    assert float(probabilities.max("label").mean()) == pytest.approx(accuracy, abs=0.07)


@pytest.mark.parametrize("side", [1, 4])
def test_one_pixel_or_polygon_per_class_suffices(side):
    scene, labels = make_striped_scene()
    sparse_labels = labels * 0
    for column in (3, 13, 23):
        box = {"y": slice(8, 8 + side), "x": slice(column, column + side)}
        sparse_labels[box] = labels[box]
    model = scene.hsi.fit(sparse_labels.assign_attrs(labels.attrs))
    assert compute_accuracy(scene, model, labels) > 0.95
    assert "untested" in str(model)


@pytest.fixture(scope="module")
def rare_class():
    """A scene, labels in which class 7 is a random 4% of the water, and the mask of class 7."""
    scene, labels = make_striped_scene(lidar=False)
    is_rare = (labels == 10) & (np.random.default_rng(0).random(labels.shape) < 0.04)
    names = {7: "rare", 10: "water", 40: "road", 300: "roof"}
    return scene, geohsi.open_labels(labels.where(~is_rare, 7), like=scene, classes=names), is_rare


def test_class_with_low_held_out_recall_causes_a_warning(rare_class):
    scene, labels, _ = rare_class
    with pytest.warns(geohsi.GeohsiWarning, match="hardly finds the held-out labels of rare"):
        scene.hsi.fit(labels, network="discriminant")


@pytest.mark.filterwarnings("ignore:The model hardly finds .* water")  # which looks the same
def test_class_weight_restores_the_recall_of_a_rare_class(rare_class):
    scene, labels, is_rare = rare_class
    model = scene.hsi.fit(labels, network="discriminant", class_weight={"Rare": 20})
    assert (scene.hsi.classify(model).values[is_rare] == 7).mean() > 0.8


@pytest.mark.filterwarnings("ignore:The model hardly finds")
def test_discriminant_outperforms_an_svm_on_indian_pines_with_few_labels():
    scene, labels = open_indian_pines()
    train, test = geohsi.split_labels(labels, train=10, method="random")
    discriminant, svm = (scene.hsi.fit(train, network=name) for name in ("discriminant", "svm"))
    assert compute_accuracy(scene, discriminant, test) > compute_accuracy(scene, svm, test) + 0.15


def test_accelerator_matches_the_cpu(fitted, accelerator):
    scene, model = fitted
    on_accelerator, on_cpu = (
        scene.hsi.probabilities(model, device=device) for device in (accelerator, "cpu")
    )
    xr.testing.assert_allclose(on_accelerator, on_cpu, atol=1e-3 if accelerator == "mps" else 1e-4)
