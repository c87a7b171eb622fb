"""Fitting classifiers and regressors on time series."""

import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import geohsi
from geohsi.models.series.time_steps import TimeSteps
from tests.helpers import forbid_compute, make_raster, make_seasonal_cube

CODES = np.broadcast_to(np.where(np.arange(14) < 7, 10, 40), (9, 14))
SAMPLE_CLASS_NAMES = np.where(CODES == 10, "early", "late").ravel().tolist()


class TemporalCNN(nn.Sequential):
    def __init__(self, output_count=2):
        super().__init__(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(output_count))


class DayOfYearModule(nn.Linear):
    def forward(self, series, day):
        annual_cycle = (day[..., None] / 58).sin()
        logits = super().forward((series * annual_cycle).mean(dim=1))
        return logits, "auxiliary output"


@pytest.fixture(scope="module")
def crops():
    cube = make_seasonal_cube()
    return cube, geohsi.open_labels(
        make_raster(CODES), like=cube, classes={10: "early", 40: "late"}
    )


@pytest.fixture(scope="module")
def mixture():
    """A linear mixture of two seasonal profiles, and the fraction of the second."""
    fraction = np.random.default_rng(1).random((9, 14)).astype("f4")
    cube = make_seasonal_cube(cloud=0)
    early, late = (cube[..., half].mean(("y", "x")) for half in (slice(7), slice(7, None)))
    mixed = (
        early
        + (late - early) * make_raster(fraction)
        + 0.1 * (make_seasonal_cube() - early).isel(x=0)
    )
    mixed = make_raster(mixed.transpose(*cube.dims).values, time=cube.time, band=cube.band)
    return mixed, geohsi.open_values(make_raster(fraction), like=mixed, quantity="fraction")


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ("discriminant", {"class_weight": "balanced"}),
        ("svm", {}),
        (LogisticRegression(), {}),
        (TemporalCNN(), {"epochs": 8}),
        (DayOfYearModule(4, 2), {"epochs": 8, "learning_rate": 0.2}),
    ],
)
def test_each_network_type_classifies_identically_after_saving_or_cropping(
    crops, network, options, tmp_path
):
    cube, labels = crops
    train, test = geohsi.split_labels(labels, train=0.5, method="random")
    model = cube.sits.fit(train, network=network, **options)
    with forbid_compute():
        probabilities = cube.sits.probabilities(model, check=False)
    assert geohsi.assess(geohsi.most_likely(probabilities), test).overall_accuracy == 1
    assert model.provenance.split
    model.save(tmp_path / "model")
    module = network if isinstance(network, nn.Module) else None
    loaded = geohsi.load_model(tmp_path / "model", network=module)
    assert cube.sits.probabilities(loaded).identical(probabilities)
    crop = cube[..., 2:5, 3:9].chunk(time=7, x=2).sits.probabilities(model)
    np.testing.assert_allclose(crop, probabilities[:, 2:5, 3:9], atol=1e-4)
    with pytest.raises(geohsi.GeohsiError, match="holds no SITS-BERT"):
        cube.sits.embed(model)


def test_probabilities_equal_the_output_of_a_softmax_module_on_the_features(crops):
    cube, labels = crops
    model = cube.sits.fit(labels, network=nn.Sequential(TemporalCNN(), nn.Softmax(1)), epochs=1)
    features = model.features(cube).isel(y=0).transpose("x", "band", "time")
    np.testing.assert_array_equal(features.time, cube.time)
    expected = model.network(torch.tensor(features.values)).detach().T
    np.testing.assert_allclose(cube.sits.probabilities(model)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "options"), [("auto", {"epochs": 2}), ("bert", {"epochs": 12}), (Ridge(), {})]
)
def test_saved_regressor_predicts_held_out_values(mixture, network, options, tmp_path):
    cube, values = mixture
    train, test = geohsi.split_labels(values, train=0.6, method="random")
    cube.sits.fit(train, network=network, **options).save(tmp_path / "model")
    model = geohsi.load_model(tmp_path / "model")
    actual = cube.sits.predict(model)
    assert (actual.dims, actual.dtype, actual.quantity) == (("y", "x"), np.float32, "fraction")
    assert actual.rio.transform() == cube.rio.transform()
    assert geohsi.assess(actual, test).r2 > 0.8
    with pytest.raises(geohsi.GeohsiError, match="values of fraction, not classes. Use predict"):
        cube.sits.classify(model)


def test_regression_cross_validation_includes_a_pls_baseline(mixture):
    result = geohsi.cross_validate(*mixture, network="discriminant", folds=2, block=4)
    assert max(result.network.rmse, result.baseline.rmse) < 0.1
    assert "partial least squares" in str(result)


def test_pixel_with_too_few_dates_is_excluded_from_fitting_and_prediction(crops):
    cube, labels = crops
    cube = cube.copy()
    cube[:, :, 0, 0] = cube[:, :, 0, 0].where(cube.time.dt.month.isin([5, 6]))
    cube[:, :, 0, 1] = np.nan
    with pytest.warns(geohsi.GeohsiWarning, match="1 of 126 labels are left out"):
        model = cube.sits.fit(labels, network="discriminant")
    assert "1 of 126" in model.provenance.warnings[0]
    actual = cube.sits.classify(model)
    assert (actual[0, :3].values.tolist(), int((actual == 0).sum())) == ([0, 0, 10], 2)
    with pytest.raises(geohsi.GeohsiError, match="too few dates"):
        cube.sel(time=["2023-02-15", "2023-06-15", "2023-10-15"], method="nearest").sits.classify(
            model
        )


def test_label_subsampling_keeps_rare_classes_and_the_original_counts(crops, monkeypatch):
    cube, labels = crops
    monkeypatch.setattr("geohsi.models.series.data._MAX_LABEL_COUNT", 20)
    labels = make_raster(np.where((CODES == 10) | (np.arange(9)[:, None] == 0), CODES, 0))
    model = cube.sits.fit(labels, network="discriminant")
    assert np.bincount(model.training_set.labels.class_indexes).tolist() == [13, 7]
    assert model.label_counts == {10: 63, 40: 7}
    assert len(cube.sits.fit(labels, network=TemporalCNN(), epochs=1, batch_size=2).history) == 10


@pytest.mark.parametrize(
    ("training_days", "input_days", "expected"),
    [
        ([10, 200, 400, 600], [10, 200, 400, 600], [10, 200, 400, 600]),  # years are not merged
        ([10, 200, 400, 600], [375, 565, 765, 965], [375, 565, 765, 965]),  # and keep their order
        ([10, 200, 400, 600], [0, 360], [10, 200, 35, 235]),  # one year is used for both
        ([10, 200], [0, 720], [(10 + 375) / 2, (200 + 565) / 2]),  # two are averaged
        ([250, 400], [730, 1090], [980, 765]),  # a season over New Year
    ],
)
def test_time_steps_are_matched_to_the_days_of_other_years(training_days, input_days, expected):
    steps = TimeSteps.fit(np.ones((len(training_days), 1, 1), "f4"), np.array(training_days))
    np.testing.assert_allclose(
        steps.build_resampler(np.array(input_days)).weights @ input_days, expected, atol=1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "listnet"}, "network must be one of 'auto', 'discriminant', 'bert'"),
        ({"network": 3}, "torch.nn.Module or a scikit-learn estimator"),
        ({"network": TemporalCNN(3)}, r"On NCT, \(N, 4, 40\), it gives 3 values, but there are 2"),
        ({"network": TemporalCNN(), "layout": "NTC"}, r"On NTC, \(N, 40, 4\), it fails"),
        ({"components": 3}, "only to scenes"),
        ({"network": "discriminant", "batch_size": 4}, "batch_size= does not apply"),
        ({"network": Ridge()}, "not a classifier"),
        ({"layout": "NCT"}, "only to a custom"),
    ],
)
def test_invalid_option_is_rejected(crops, options, message):
    cube, labels = crops
    with pytest.raises(geohsi.GeohsiError, match=message):
        cube.sits.fit(labels, **options)


def test_predict_rejects_a_classifier(crops):
    cube, labels = crops
    with pytest.raises(geohsi.GeohsiError, match="2 classes, not values. Use classify"):
        cube.sits.predict(cube.sits.fit(labels, network="svm"))


def test_constant_values_are_rejected(crops):
    cube, labels = crops
    with pytest.raises(geohsi.GeohsiError, match="needs varying values"):
        cube.sits.fit(xr.ones_like(labels, "f4").drop_attrs().assign_attrs(quantity="height"))


def test_class_names_are_not_recorded_as_input_files():
    table = make_seasonal_cube().stack(sample=("y", "x"), create_index=False)
    assert not table.sits.fit(SAMPLE_CLASS_NAMES, network="discriminant").provenance.inputs


def test_infinite_values_are_treated_as_missing():
    table = make_seasonal_cube().stack(sample=("y", "x"), create_index=False)
    table[3, 1, 5] = np.inf
    model = table.sits.fit(SAMPLE_CLASS_NAMES, network="discriminant")
    assert geohsi.assess(table.sits.classify(model), SAMPLE_CLASS_NAMES).overall_accuracy == 1
