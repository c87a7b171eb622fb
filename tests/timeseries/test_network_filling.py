"""Gap filling with SITS-BERT."""

import numpy as np
import pytest
import xarray as xr
from torch import nn

import geohsi
from geohsi.models.series.pretraining import _train_with_early_stopping
from geohsi.models.series.tokens import _generate_windows
from tests.helpers import make_seasonal_cube


def test_the_linear_surrogate_approximates_the_networks_corrections(pretrained, monkeypatch):
    cube, model = pretrained
    options = {"mask": cube.time.dt.month.isin([7, 8, 9]), "same_day": False}
    baseline = cube.sits.reconstruct(method="whittaker", **options).compute()
    exact = cube.sits.reconstruct(model, method="bert", **options).compute()
    monkeypatch.setattr("geohsi.timeseries.network_filling._MAX_NETWORK_PIXEL_COUNT", 80)
    approximate = cube.sits.reconstruct(model, method="bert", **options)
    assert 0 < abs(approximate - exact).mean() < 0.7 * abs(baseline - exact).mean()


@pytest.mark.parametrize(
    ("errors", "round_count", "best_round"),
    [([9, 10], 1, 1), ([9, 8, 7, 7.5], 3, 2), (range(9, 0, -1), 5, 5)],
)
def test_pretraining_stops_early_and_keeps_the_best_round(errors, round_count, best_round):
    network = nn.BatchNorm1d(1)

    def train_round(_title):
        network.num_batches_tracked += 1
        return np.zeros(1)

    assert (
        len(_train_with_early_stopping(network, train_round, iter(errors).__next__)) == round_count
    )
    assert network.num_batches_tracked == best_round


@pytest.mark.parametrize(("date_count", "step"), [(6, 2), (6, 400), (2000, 1)])
@pytest.mark.parametrize("recipe", ["fast", "reference"])
def test_pretraining_accepts_short_sparse_and_long_series(date_count, step, recipe, tmp_path):
    cube = make_seasonal_cube(date_count, (1, 2), step, cloud=0.2)
    model = cube.sits.pretrain(recipe=recipe, epochs=2)
    model.save(tmp_path / "model")
    filled = cube.sits.reconstruct(model, method="bert").compute()
    assert filled.notnull().all()
    loaded = geohsi.load_model(tmp_path / "model")
    assert filled.equals(cube.sits.reconstruct(loaded, method="bert"))


def test_bert_and_auto_outperform_interpolation_on_a_masked_season():
    cube = make_seasonal_cube(n_dates=60, step=12, cloud=0.1)
    mask = (cube.time.dt.year == 2024) & cube.time.dt.month.isin([7, 8, 9, 10])
    methods = ["linear", "whittaker", "bert", "auto"]
    errors = cube.sits.validate(mask=mask, methods=methods, epochs=25).loc["mask", "mean"]
    assert errors[["bert", "auto"]].max() < 0.9 * errors[["linear", "whittaker"]].min()


@pytest.mark.parametrize("margin", [0, 60])
@pytest.mark.parametrize("length", [5, 364, 365, 366, 609, 729, 730, 2000])
def test_each_date_is_assigned_to_one_window_of_under_a_year(length, margin):
    days = np.arange(-240, length + 241)
    assignment_counts = np.zeros(len(days), int)
    for window, is_assigned in _generate_windows(days, (0, length), margin):
        assert np.ptp(days[window]) < 365
        assignment_counts[window] += is_assigned
    assert (assignment_counts == 1).all()


def test_an_accelerator_gives_the_same_result_as_the_cpu(accelerator):
    cube = make_seasonal_cube()
    model = cube.sits.pretrain(epochs=3, device=accelerator)
    for call in (cube.sits.reconstruct, cube.sits.embed):
        xr.testing.assert_allclose(
            call(model, device=accelerator), call(model, device="cpu"), atol=1e-4
        )
