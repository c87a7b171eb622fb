"""Adopting a module that was trained outside geohsi."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale
from torch import nn

import geohsi
from tests.helpers import make_striped_scene, randomize_parameters


class Conv3dClassifier(nn.Module):
    """Takes (N, 1, 6, 5, 5), or with `bands_last` (N, 1, 5, 5, 6), and optional LiDAR."""

    def __init__(self, bands_last=False, band_count=6):
        super().__init__()
        self.conv = nn.Conv3d(1, 2, (1, 1, band_count) if bands_last else (band_count, 1, 1))
        self.head = nn.Linear(50, 3)

    def forward(self, x, lidar=None):
        features = self.conv(x).relu().view(len(x), -1)
        logits = self.head(features)
        return logits if lidar is None else logits * lidar.mean((2, 3)), features


def compute_reference_probabilities(module, pixels, shape, bands_last=False, lidar=None):
    def extract_windows(pixels):
        padded = np.pad(pixels.reshape(*shape, -1), [(2, 2), (2, 2), (0, 0)])
        return torch.tensor(sliding_window_view(padded, (5, 5), (0, 1))).flatten(0, 1).float()

    windows = extract_windows(pixels)
    if bands_last:
        windows = windows.movedim(1, -1)
    spectra = windows[:, None].contiguous()
    logits, _ = module(spectra, None if lidar is None else extract_windows(lidar))
    return logits.softmax(1).T.reshape(3, *shape).detach().numpy()


def flatten_pixels(array):
    return array.to_numpy().reshape(len(array), -1).T.astype("f8")


@pytest.mark.parametrize(
    ("bands_last", "lidar", "whiten"),
    [(False, False, True), (True, True, True), (False, False, False)],
)
def test_adopted_module_matches_a_reference_pipeline_before_and_after_saving(
    bands_last, lidar, whiten, tmp_path
):
    scene, _ = make_striped_scene(lidar=lidar)
    module = randomize_parameters(Conv3dClassifier(bands_last))
    if not whiten:  # otherwise the large components saturate the softmax
        module.head.weight.data /= 1000
    model = scene.hsi.adopt(
        module, window=5, components=6, classes=["water", "road", "roof"], standardise=whiten
    )
    pixels = PCA(6, whiten=whiten).fit_transform(flatten_pixels(scene.spectra))
    heights = scale(flatten_pixels(scene.lidar)) if lidar else None
    actual = scene.hsi.probabilities(model).compute()
    expected = compute_reference_probabilities(module, pixels, (21, 30), bands_last, heights)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert actual.class_name.values.tolist() == ["water", "road", "roof"]

    model.save(tmp_path / "model")
    loaded = geohsi.load_model(tmp_path / "model", network=Conv3dClassifier(bands_last))
    xr.testing.assert_allclose(scene.hsi.probabilities(loaded), actual, atol=1e-5)


def test_module_without_components_keeps_the_channel_of_a_constant_band():
    scene, _ = make_striped_scene(6, lidar=False)
    module = randomize_parameters(Conv3dClassifier())
    scene = scene.compute()
    scene.spectra[2] = 0
    model = scene.hsi.adopt(module, window=5, components=None, classes=3)
    expected = compute_reference_probabilities(
        module, scale(flatten_pixels(scene.spectra)), (21, 30)
    )
    np.testing.assert_allclose(scene.hsi.probabilities(model), expected, atol=1e-4)


def test_ambiguous_layout_must_be_specified_only_for_trained_weights():
    scene, labels = make_striped_scene(lidar=False)
    module = nn.Sequential(nn.Flatten(), nn.Linear(150, 3))
    options = {"window": 5, "components": 6}
    with pytest.raises(geohsi.GeohsiError, match=r"NCHW \(N, 6, 5, 5\), N1HWC .* layout=") as error:
        scene.hsi.adopt(module, classes=3, **options)
    assert error.value.argument == "layout"
    assert scene.hsi.adopt(module, classes=3, layout="n1hwc", **options).module.layout == "N1HWC"
    assert scene.hsi.fit(labels, network=module, epochs=1, **options).module.layout == "NCHW"


def test_module_with_bands_last_layout_is_trainable():
    scene, labels = make_striped_scene(lidar=False)
    model = scene.hsi.fit(
        labels,
        network=Conv3dClassifier(bands_last=True),
        window=5,
        components=6,
        epochs=5,
        learning_rate=0.02,
    )
    assert geohsi.assess(scene.hsi.classify(model), labels).overall_accuracy > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 7}, r"\(N, 6, 7, 7\).*\(N, 1, 6, 7, 7\).*\(N, 1, 7, 7, 6\)"),
        ({"components": 8}, r"\(N, 1, 8, 5, 5\)"),
        ({"components": 30}, "30 components cannot come from 24"),
        ({"classes": 4}, r"3 values for \(N, 1, 6, 5, 5\), but there are 4 classes"),
        ({"classes": [3, 1, 2]}, "must increase"),
        ({"classes": "water"}, "classes must be"),
        ({"layout": "NHWC"}, "layout must be"),
        ({"module": "weights.pth"}, "torch.nn.Module with its weights loaded"),
    ],
)
def test_incompatible_module_or_option_is_rejected(change, message):
    valid_arguments = {"module": Conv3dClassifier(), "window": 5, "components": 6, "classes": 3}
    with pytest.raises(geohsi.GeohsiError, match=message):
        make_striped_scene(lidar=False)[0].hsi.adopt(**valid_arguments | change)


def test_final_softmax_is_not_applied_twice(tmp_path):
    scene = make_striped_scene(lidar=False)[0]
    options = {"window": 1, "components": 6, "classes": 3}
    without_softmax = randomize_parameters(nn.Sequential(nn.Conv2d(6, 3, 1), nn.Flatten()))
    with_softmax = nn.Sequential(*without_softmax, nn.Softmax(1))
    scene.hsi.adopt(with_softmax, **options).save(tmp_path / "model")
    actual = scene.hsi.probabilities(geohsi.load_model(tmp_path / "model", network=with_softmax))
    expected = scene.hsi.probabilities(scene.hsi.adopt(without_softmax, **options))
    xr.testing.assert_allclose(actual, expected, atol=1e-5)
