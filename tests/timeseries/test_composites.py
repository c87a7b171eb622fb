import numpy as np
import pytest
import xarray as xr
from scipy.spatial.distance import cdist

import geohsi
from geohsi import GeohsiError
from tests.helpers import forbid_compute, make_seasonal_cube


@pytest.fixture(scope="module")
def cube():
    return make_seasonal_cube(n_dates=60, shape=(3, 5), step=3)


@pytest.mark.parametrize("period", ["MS", "16D", "QS-DEC", "W"])
def test_median_and_count_equal_those_of_xarray(cube, period):
    cube = cube.drop_isel(time=range(20, 35))  # leaves periods without a date
    result = cube.sits.compute_composite(period, count=True).drop_vars("period_midpoint").compute()
    xr.testing.assert_allclose(result.reflectance, cube.resample(time=period).median())
    counts = cube.isel(band=0, drop=True).resample(time=period).count().fillna(0)
    np.testing.assert_array_equal(result.clear_count, counts)


@pytest.mark.parametrize("date_count", [12, 60])
def test_medoid_has_the_least_summed_distance(cube, date_count):
    cube = cube[:date_count]
    medoids = cube.sits.compute_composite("YS", "medoid").values[0]
    for row, column in np.ndindex(3, 5):
        spectra = cube[:, :, row, column].dropna("time").values
        expected = spectra[cdist(spectra, spectra).sum(axis=1).argmin()]
        np.testing.assert_array_equal(medoids[:, row, column], expected)


@pytest.mark.parametrize("index", [None, "blue"])
def test_greenest_keeps_the_spectrum_with_the_highest_index(cube, index):
    dates = cube.sits.compute_index(index or "NDVI").compute().argmax("time")
    greenest = cube.sits.compute_composite("YS", "greenest", index=index)
    np.testing.assert_array_equal(greenest[0], cube.isel(time=dates).transpose("band", ...))


@pytest.mark.parametrize("method", ["median", "medoid", "greenest"])
def test_chunks_date_order_and_table_layout_change_nothing(cube, method):
    expected = cube.sits.compute_composite("2MS", method).values
    with forbid_compute():
        chunked = cube[::-1].chunk(time=25, x=3).sits.compute_composite("2MS", method)
    np.testing.assert_array_equal(chunked, expected)
    table = cube.isel(y=0, drop=True).rename(x="sample").transpose("sample", ...)
    np.testing.assert_array_equal(
        table.sits.compute_composite("2MS", method), expected[:, :, 0].transpose(2, 0, 1)
    )


def test_masked_dates_of_an_index_are_not_counted(cube):
    ndvi = cube.sits.compute_index("NDVI")
    result = ndvi.sits.compute_composite("QS", mask=cube.time.dt.month < 4, count=True).compute()
    assert result.NDVI.dims == ("time", "y", "x")
    assert result.NDVI[0].isnull().all()
    assert (result.clear_count > 0).all(("y", "x")).values.tolist() == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"period": "monthly"}, "period must be"),
        ({"period": "ms"}, "period must be"),
        ({"period": 16}, "period must be"),
        ({"period": "MS", "method": "mean"}, "method must be"),
        ({"period": "MS", "index": "EVI"}, "only to method='greenest'"),
    ],
)
def test_invalid_argument_is_named(cube, arguments, message):
    with pytest.raises(GeohsiError, match=message):
        cube.sits.compute_composite(**arguments)


def test_a_stored_composite_reopens_with_its_midpoints(tmp_path):
    composite = make_seasonal_cube().sits.compute_composite("MS", count=True)
    geohsi.write_zarr(composite, tmp_path / "monthly.zarr")
    reopened = geohsi.open_series(tmp_path / "monthly.zarr")
    np.testing.assert_array_equal(reopened, composite.reflectance)
    np.testing.assert_array_equal(reopened.period_midpoint, composite.period_midpoint)
