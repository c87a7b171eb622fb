"""Fitting a scene with the user's PyTorch module or scikit-learn classifier."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC
from torch import nn

import geohsi
from tests.helpers import make_striped_scene


class TwoInputModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(9, 3)

    def forward(self, spectra, lidar):
        return self.head(torch.cat([spectra, lidar], dim=1)[..., 1, 1])


def build_cnn(channel_count):
    layers = nn.Conv2d(channel_count, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 3))


@pytest.fixture(
    scope="module",
    params=[(TwoInputModule, 1), (lambda: build_cnn(9), 1), (lambda: build_cnn(8), 0)],
    ids=["two inputs", "stacked lidar", "no lidar"],
)
def fitted(request):
    build_module, layer_count = request.param
    scene, labels = make_striped_scene(lidar=layer_count > 0)
    module = build_module()
    initial_weights = [weight.clone() for weight in module.parameters()]
    model = scene.hsi.fit(
        labels, network=module, window=3, components=8, epochs=6, learning_rate=0.02
    )
    return SimpleNamespace(
        scene=scene,
        labels=labels,
        layer_count=layer_count,
        build_module=build_module,
        module=module,
        initial_weights=initial_weights,
        model=model,
        probabilities=scene.hsi.probabilities(model).compute(),
    )


def test_fitting_leaves_the_given_module_unchanged(fitted):
    assert all(map(torch.equal, fitted.initial_weights, fitted.module.parameters()))


def test_module_learns_from_the_spectra_and_any_lidar(fitted):
    assert fitted.model.summary()["lidar_layers"] == fitted.layer_count
    class_map = geohsi.most_likely(fitted.probabilities)
    assert geohsi.assess(class_map, fitted.labels).overall_accuracy > 0.9


def test_dense_inference_equals_window_inference(fitted):
    windows = fitted.model.features(fitted.scene).hsi.windows(3).isel(y=0)
    inputs = torch.cat([torch.tensor(array.values) for array in windows.values()], dim=1)
    with torch.no_grad():
        expected = fitted.model.module(inputs).softmax(1)
    np.testing.assert_allclose(fitted.probabilities[:, 0].T, expected, atol=1e-5)


def test_saved_model_loads_only_into_a_matching_module(fitted, tmp_path):
    path = tmp_path / "custom"
    fitted.model.save(path)
    with pytest.raises(geohsi.GeohsiError, match="network="):
        geohsi.load_model(path)
    with pytest.raises(geohsi.GeohsiError, match="custom cannot be read"):
        geohsi.load_model(path, network=nn.Linear(2, 2))
    loaded = geohsi.load_model(path, network=fitted.build_module())
    xr.testing.assert_equal(fitted.scene.hsi.probabilities(loaded), fitted.probabilities)


@pytest.mark.parametrize(("classifier", "window"), [(RandomForestClassifier(9), 3), (SVC(), None)])
def test_scikit_learn_classifier_is_cloned_and_fitted_reproducibly(classifier, window):
    scene, labels = make_striped_scene()
    models = [scene.hsi.fit(labels, network=classifier, window=window) for _ in range(2)]
    xr.testing.assert_equal(*(scene.hsi.probabilities(model) for model in models))
    assert geohsi.assess(scene.hsi.classify(models[0]), labels).overall_accuracy > 0.95
    assert not hasattr(classifier, "classes_")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": build_cnn(9)}, "window="),
        ({"network": build_cnn(9), "window": 4}, "odd"),
        ({"network": build_cnn(5), "window": 3}, "components="),
        ({"network": nn.Conv2d(25, 7, 3), "window": 3}, "7 values.*3 classes"),
        ({"network": SVC}, "instance"),
        ({"network": SVC(class_weight={0: 2})}, "class_weight names 0"),
        ({"network": KMeans(3)}, "not a classifier"),
    ],
)
def test_invalid_network_is_rejected(trained, options, message):
    scene, labels, _ = trained
    with pytest.raises(geohsi.GeohsiError, match=message):
        scene.hsi.fit(labels, **options)


class OptionalLidarModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectra = nn.Conv2d(8, 3, 3)
        self.lidar = nn.Conv2d(2, 3, 3)

    def forward(self, x, lidar=None):
        return (self.spectra(x) + (0 if lidar is None else self.lidar(lidar))).flatten(1)


class FlagArgumentModule(nn.Conv2d):
    def forward(self, x, features=False):
        return x if features else super().forward(x).flatten(1)


def test_lidar_is_never_dropped_silently(trained):
    scene, labels, _ = trained
    options = {"window": 3, "components": 8, "epochs": 1}
    with pytest.raises(geohsi.GeohsiError, match=r"\(N, 8, 3, 3\) and \(N, 1, 3, 3\)"):
        scene.hsi.fit(labels, network=OptionalLidarModule(), **options)
    with pytest.warns(geohsi.GeohsiWarning, match="LiDAR is left out"):
        scene.hsi.fit(labels, network=build_cnn(8), **options)
    model = scene.hsi.fit(labels, network=FlagArgumentModule(9, 3, 3), **options)
    assert model.summary()["lidar_layers"] == 1


def test_changing_a_method_of_the_module_changes_the_dask_token(trained, monkeypatch):
    class SignedModule(TwoInputModule):
        def get_sign(self):
            return 1

        def forward(self, spectra, lidar):
            return self.get_sign() * super().forward(spectra, lidar)

    scene, labels, _ = trained
    model = scene.hsi.fit(labels, network=SignedModule(), window=3, components=8, epochs=1)
    before = scene.hsi.probabilities(model)
    first = before.values
    monkeypatch.setattr(SignedModule, "get_sign", lambda _: -1)
    after = scene.hsi.probabilities(model)
    assert after.data.name != before.data.name
    np.testing.assert_array_equal(after.argmax("label"), first.argmin(axis=0))


def test_non_finite_loss_raises_an_error(trained):
    scene, labels, _ = trained
    module = build_cnn(25)
    nn.init.constant_(module[-1].weight, np.inf)
    with pytest.raises(geohsi.GeohsiError, match="not finite"):
        scene.hsi.fit(labels, network=module, window=3)


class SqueezingModule(nn.Conv2d):
    _logit_offset = 0

    def forward(self, windows):
        return super().forward(windows).squeeze() + torch.tensor([self._logit_offset, 0, 0])


def fit_pixelwise(network):
    scene, labels = make_striped_scene(
        shape=(3, 43), lidar=False
    )  # 129 labels: a last batch of one
    model = scene.hsi.fit(labels, network=network, window=1, epochs=15, learning_rate=0.02)
    return scene, labels, model


@pytest.mark.parametrize(
    "network", [nn.Sequential(nn.Flatten(), nn.Linear(24, 3)), SqueezingModule(24, 3, 1)]
)
def test_pixelwise_module_is_trainable(network):
    scene, labels, model = fit_pixelwise(network)
    assert geohsi.assess(scene.hsi.classify(model), labels).overall_accuracy > 0.9


def test_changing_an_attribute_of_the_module_affects_only_later_predictions():
    scene, _, model = fit_pixelwise(SqueezingModule(24, 3, 1))
    earlier = scene.hsi.classify(model)
    model.network._logit_offset = 100
    assert (scene.hsi.classify(model) == 10).all()
    assert not (earlier == 10).all()


@pytest.mark.parametrize("key", [40, "road"])
def test_class_weights_are_keyed_by_code_or_name(key):
    scene, labels = make_striped_scene(shape=(7, 15))
    model = scene.hsi.fit(labels, network=SVC(C=1e-4, class_weight={key: 50}))
    assert (scene.hsi.classify(model) == 40).all()
    model = scene.hsi.fit(labels, network=SVC(C=1e-4), class_weight={key: 50})
    assert (scene.hsi.classify(model) == 40).all()
