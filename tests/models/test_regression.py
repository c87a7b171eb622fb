"""Fitting and predicting continuous values on a scene."""

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Ridge
from sklearn.svm import SVC
from torch import nn

import geohsi
from geohsi.metrics.baselines import compute_pls_path
from geohsi.models.targets import Quantity
from tests.helpers import make_raster


@pytest.fixture(scope="module")
def canopy():
    """A mixture of two spectra, whose fraction gives a height; the west half is labelled."""
    rng = np.random.default_rng(0)
    fraction = gaussian_filter(rng.normal(size=(30, 44)), 2)
    fraction = (fraction - fraction.min()) / np.ptp(fraction)
    bare, green = rng.uniform(1000, 3000, (2, 12, 1, 1))
    spectra = bare + fraction * (green - bare) + rng.normal(0, 20, (12, *fraction.shape))
    scene = geohsi.open_scene(make_raster(spectra.astype("f4")))
    heights = geohsi.open_values(make_raster(500 + 30 * fraction), like=scene, quantity="height")
    return scene, heights, heights.where(heights.x < heights.x[22])


def test_prediction_interval_covers_about_90_percent_of_held_out_values(canopy):
    scene, heights, _ = canopy
    is_labelled = np.random.default_rng(0).random(heights.shape) < 0.3
    result = scene.hsi.predict(scene.hsi.fit(heights.where(is_labelled)), interval=True).compute()
    is_inside = (result.lower <= heights) & (heights <= result.upper)
    assert 0.8 < is_inside.values[~is_labelled].mean() < 0.98


def build_module():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1))


OPTIONS = {
    "auto": {},
    "listnet": {"network": "listnet", "epochs": 2},
    "forest": {"network": "forest"},
    "svm": {"network": "svm"},
    "ridge": {"network": Ridge()},
    "module": {
        "network": build_module(),
        "window": 3,
        "components": 4,
        "epochs": 5,
        "learning_rate": 0.02,
    },
}


@pytest.fixture(scope="module", params=OPTIONS)
def fitted(request, canopy):
    """The name of a regressor, its model, and its lazy prediction."""
    scene, _, west_heights = canopy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("geohsi.models.estimators.FOREST_TREE_COUNT", 10)
        model = scene.hsi.fit(west_heights, **OPTIONS[request.param])
    return request.param, model, scene.hsi.predict(model)


def test_prediction_is_a_lazy_georeferenced_float32_raster(canopy, fitted):
    scene, _, _ = canopy
    _, _, predicted = fitted
    assert (predicted.dtype, predicted.dims) == ("float32", ("y", "x"))
    assert predicted.rio.crs == scene.rio.crs
    assert predicted.chunks


def test_held_out_values_are_predicted_in_the_unit_of_the_targets(canopy, fitted):
    _, heights, west_heights = canopy
    name, _, predicted = fitted
    min_r2 = 0.98 if name == "auto" else 0.6
    assert geohsi.assess(predicted, heights.where(west_heights.isnull())).r2 > min_r2


def test_saved_regressor_keeps_its_metadata_and_predictions(canopy, fitted, tmp_path):
    scene, _, _ = canopy
    name, model, expected = fitted
    model.save(tmp_path / "model")
    module = build_module() if name == "module" else None
    loaded = geohsi.load_model(tmp_path / "model", network=module)
    assert (loaded.quantity, loaded.legend, loaded.held_out) == ("height", None, model.held_out)
    assert "height" in str(loaded)
    xr.testing.assert_allclose(scene.chunk(y=7, x=9).hsi.predict(loaded), expected, rtol=1e-6)


def test_predictions_scale_with_the_unit_of_the_targets(canopy):
    scene, _, west_heights = canopy
    metres, millimetres = (
        scene.hsi.predict(scene.hsi.fit(values, network="discriminant"))
        for values in (west_heights - 400, (west_heights - 400) * 1000)
    )
    np.testing.assert_allclose(millimetres / 1000, metres, atol=0.01)


@pytest.mark.parametrize(
    ("values", "bounds"),
    [([0, 1], (0, 1)), ([2, 90], (0, 100)), ([-4, 4], (-6, 6)), ([400, 440], (390, 450))],
)
def test_prediction_bounds_are_inferred_from_the_targets(values, bounds):
    quantity = Quantity.from_values("", np.array(values))
    assert (quantity.low, quantity.high) == bounds


def test_mixing_classification_and_regression_is_rejected(canopy, trained):
    scene, _, west_heights = canopy
    other_scene, labels, classifier = trained
    model = scene.hsi.fit(west_heights, network=Ridge())
    for call, message in (
        (lambda: scene.hsi.classify(model), "values of height, not classes. Use predict"),
        (lambda: other_scene.hsi.predict(classifier), "3 classes, not values. Use classify"),
        (lambda: scene.hsi.fit(west_heights * 0 + 7), "all are 7"),
        (lambda: scene.hsi.fit(west_heights, class_weight="balanced"), "no classes"),
        (lambda: scene.hsi.fit(west_heights, network=SVC()), "SVC .* values"),
        (lambda: other_scene.hsi.fit(labels, network=Ridge()), "Ridge is not a classifier"),
        (lambda: geohsi.fit([(scene, west_heights), (other_scene, labels)]), "others with values"),
    ):
        with pytest.raises(geohsi.GeohsiError, match=message):
            call()


def test_cross_validation_includes_a_pls_baseline(canopy):
    scene, heights, _ = canopy
    result = geohsi.cross_validate(scene, heights, folds=3, buffer=1, network=Ridge())
    assert min(result.network.r2, result.baseline.r2) > 0.95
    assert "partial least squares" in str(result)
    assert list(result.folds) == ["train", "test", "network", "pls"]
    assert result.to_dict()["pls"] == result.baseline.to_dict()


def test_pls_path_matches_scikit_learn_for_each_component_count():
    rng = np.random.default_rng(0)
    train_features = rng.normal(5, 2, (50, 9))
    test_features = rng.normal(5, 2, (7, 9))
    values = rng.random(50)
    for component_count in (1, 4, 9):
        expected = PLSRegression(component_count).fit(train_features, values).predict(test_features)
        np.testing.assert_allclose(
            compute_pls_path(train_features, values, test_features)[:, component_count - 1],
            expected,
        )
