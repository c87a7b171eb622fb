import json

import numpy as np
import pytest
import xarray as xr
from sklearn import metrics

import geohsi
from geohsi.core.values import build_value_array
from tests.helpers import make_raster, make_striped_scene

RNG = np.random.default_rng(0)
OBSERVED = RNG.integers(0, 30, (21, 30)).astype("f4")
PREDICTED = (OBSERVED + RNG.normal(1, 2, OBSERVED.shape)).astype("f4")


def make_values(array):
    return geohsi.open_values(
        make_raster(array), like=make_raster(array), quantity="height", check=False
    )


def test_metrics_equal_those_of_scikit_learn_for_any_form_of_map():
    observed_values, predicted_values = OBSERVED.copy(), PREDICTED.copy()
    observed_values[:2], predicted_values[2:4] = np.nan, np.nan
    predicted, observed, halves = (
        make_values(predicted_values),
        make_values(observed_values),
        (slice(9), slice(9, None)),
    )
    pair = OBSERVED[4:].ravel(), PREDICTED[4:].ravel()
    expected = {
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "bias": pair[1].mean() - pair[0].mean(),
        "r2": metrics.r2_score(*pair),
        "pixels": 17 * 30,
        "unmapped": 60,
    }
    for map, labels in [
        (predicted, observed),
        (predicted.chunk(7), observed),
        (make_raster(np.nan_to_num(predicted_values, nan=-1)).rio.write_nodata(-1), observed),
        ([predicted[half] for half in halves], [observed] * 2),
    ]:
        actual = json.loads(geohsi.assess(map, labels).to_json())
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_observed_values_of_a_table_may_be_plain_numbers():
    predicted = build_value_array(np.float32([0, 1.5, 3]), ["sample"], {}, "height")
    for observed in ([0, 1, 2], xr.DataArray([0, 1, 2.0], dims="sample")):
        assert geohsi.assess(predicted, observed).bias == 0.5


def test_decimals_follow_the_unit_and_r2_may_be_undefined():
    small = geohsi.assess(make_values(OBSERVED * 1e-5 + 2e-5), make_values(OBSERVED * 1e-5))
    assert small.format_headline()["RMSE"] == "0.0000200"
    constant = geohsi.assess(make_values(PREDICTED), make_values(OBSERVED * 0))
    assert (constant.to_dict()["r2"], constant.format_headline()["R²"]) == (None, "-")


def test_the_scatter_plot_has_observed_along_x():
    ax = geohsi.plot_scatter(geohsi.assess(make_values(PREDICTED), make_values(OBSERVED)))
    np.testing.assert_array_equal(
        ax.collections[0].get_offsets().T, [OBSERVED.ravel(), PREDICTED.ravel()]
    )
    assert ax.get_xlim() == ax.get_ylim()


def test_comparing_classes_with_values_is_refused():
    classes = make_striped_scene()[1]
    with pytest.raises(geohsi.GeohsiError, match="holds classes, but the labels are values"):
        geohsi.assess(classes, make_values(OBSERVED))
    with pytest.raises(geohsi.GeohsiError, match="holds values of height"):
        geohsi.assess(make_values(PREDICTED), classes)
    with pytest.raises(geohsi.GeohsiError, match="areas applies only to classes"):
        geohsi.assess(make_values(PREDICTED), make_values(OBSERVED), areas=True)
