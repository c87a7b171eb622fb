import numpy as np
import pytest

import geohsi
from tests.helpers import make_seasonal_cube

PATCH = np.s_[..., 3:14, 4:12]
FOREST = np.array([0.02, 0.045, 0.03, 0.35], "f4")[:, None, None]
SOIL = np.array([0.09, 0.13, 0.19, 0.26], "f4")[:, None, None]


@pytest.fixture
def cube():
    return make_seasonal_cube(shape=(70, 21), cloud=0)


def compute_ndvi(cube):
    red, nir = cube.sel(band="red", drop=True), cube.sel(band="nir", drop=True)
    return ((nir - red) / (nir + red)).expand_dims(band=["ndvi"], axis=1)


def make_cloud(shape, seed=0):
    return np.random.default_rng(seed).uniform(0.45, 0.7, shape[-2:])


def test_clouds_and_shadows_are_marked_and_nothing_else(cube):
    expected = np.zeros(cube[:, 0].shape, bool)
    for date in (8, 20, 21):
        cube[date][PATCH] = make_cloud(cube[PATCH].shape, date)
    cube[30][PATCH] *= 0.4
    cube[0][PATCH] = 1.2
    cube[9, :, 5, 5] = np.nan
    for date in (0, 8, 20, 21, 30):
        expected[date][PATCH] = True
    mask = cube.sits.screen()
    assert (mask.dims, mask.dtype, mask.rio.crs) == (cube[:, 0].dims, bool, cube.rio.crs)
    np.testing.assert_array_equal(mask, expected)
    filled = cube.sits.reconstruct(mask=mask, method="linear")
    assert filled.max() < 0.4
    assert not cube.sits.screen(mask=mask).any()


@pytest.mark.parametrize("index", [False, True])
def test_a_harvest_and_a_flood_are_not_marked(cube, index):
    cube[25:, :, :20] = np.array([0.3, 0.35, 0.4, 0.42])[:, None, None]
    cube[12:15, :, 30:50] = np.array([0.1, 0.1, 0.08, 0.02])[:, None, None]
    cube[-1, :, 55:] = np.array([0.3, 0.35, 0.4, 0.42])[:, None, None]
    assert not (compute_ndvi(cube) if index else cube).sits.screen().any()


def test_an_index_that_clouds_lower_is_screened(cube):
    index = 0.7 + compute_ndvi(cube) / 10
    index[20:22][PATCH] = 0.3
    np.testing.assert_array_equal(index.sits.screen(), index[:, 0] < 0.4)


def test_a_bright_pattern_that_recurs_is_snow_and_is_not_marked(cube):
    snowy, cloudy = cube.copy(), cube.copy()
    for date in (5, 8):
        snowy[date] += make_cloud(cube.shape) / 6
        cloudy[date] += make_cloud(cube.shape, date) / 6
    assert not snowy.sits.screen().any()
    assert cloudy.sits.screen()[[5, 8]].all()


def test_chunks_and_the_order_of_dates_and_dimensions_change_nothing(cube):
    rng = np.random.default_rng(0)
    cube = (cube + (rng.random(cube[:, :1].shape) ** 8 / 1.5).astype("f4")).where(cube > 0.1)
    mask = cube.sits.screen().compute()
    assert 0 < mask.mean() < cube.sits.screen(sensitivity=2).mean()
    assert not mask.where(cube.isnull().any("band"), False).any()
    order = rng.permutation(len(cube))
    other = cube[order].transpose("x", "band", "time", "y").chunk(time=7, y=9, x=4).sits.screen()
    assert other.dims == ("x", "time", "y")
    assert other.transpose(*mask.dims).equals(mask[order])
    with pytest.raises(geohsi.GeohsiError, match="sensitivity must be a number above 0"):
        cube.sits.screen(sensitivity=0)


def test_a_table_is_screened(cube):
    table = cube[..., 0].rename(y="sample").transpose("sample", ...).drop_vars(["sample", "x"])
    table[4, 17] = 0.6
    mask = table.sits.screen()
    assert mask.dims == ("sample", "time")
    assert np.argwhere(mask.values).tolist() == [[4, 17]]


def make_forest(shape=(20, 30), illumination_noise=0.15):
    """Textured forest whose dates differ in illumination, which raises the fitted threshold."""
    rng = np.random.default_rng(0)
    template = make_seasonal_cube(30, shape, cloud=0)
    texture = rng.uniform(0.7, 1.3, shape)
    illumination = 1 + illumination_noise * np.resize([1, 0, -1, 0.5, -0.5], (30, 1, 1, 1))
    noise = rng.normal(0, 0.001, template.shape)
    return template.copy(data=(FOREST * texture * illumination + noise).astype("f4"))


def add_cloud(image, opacity):
    return (1 - opacity) * image + opacity * 0.6


@pytest.mark.parametrize("dates", [[0], [-1], [0, 1], [-2, -1]])
@pytest.mark.parametrize("opacity", [0.2, 1])
def test_cloud_is_detected_at_either_end_of_the_series(dates, opacity):
    cube = make_forest()
    cube[dates] = add_cloud(cube[dates], opacity)
    mask = cube.sits.screen().values
    assert mask[dates].mean() > 0.95
    assert not np.delete(mask, dates, axis=0).any()


def test_cloud_is_detected_on_a_pixels_own_last_clear_date():
    cube = make_forest()
    cube[21:, :, :10] = np.nan
    cube[20, :, :10] = add_cloud(cube[20, :, :10], 0.2)
    assert cube.sits.screen()[20, :10].all()


@pytest.mark.parametrize("dates", [np.s_[:1], np.s_[-1:], np.s_[-2:], np.s_[15:], np.s_[10:13]])
def test_bare_soil_at_an_end_or_on_three_dates_is_not_cloud(dates):
    cube = make_forest()
    cube[dates] = SOIL
    assert not cube.sits.screen().any()


def test_a_shadow_on_the_second_date_does_not_make_the_first_a_cloud():
    cube = make_forest()
    cube[1] *= 0.2
    assert not cube.sits.screen()[0].any()


def test_wide_haze_is_detected_at_a_lower_threshold_than_a_small_cloud():
    cube = make_forest((20, 200))
    cube[11, :, :, :50] = add_cloud(cube[11, :, :, :50], 0.07)
    cube[21, :, :, :8] = add_cloud(cube[21, :, :, :8], 0.07)
    mask = cube.sits.screen().values
    assert mask[11, :, :50].mean() > 0.95
    assert mask[21, :, :8].mean() < 0.5
    assert not mask[11, :, 50:].any()


def test_the_hazy_date_in_romania_is_detected(data):
    bands = ["B3", "B4", "B8A", "B11"]
    cube = geohsi.open_series(data / "sentinel2-romania/cube.nc", scale=1e-4).sel(band=bands)
    fractions = cube.sits.screen().mean(["y", "x"]).compute()
    assert fractions.sel(time="2020-09-03") > 0.95
    assert fractions.sel(time=["2020-08-29", "2020-09-13"]).max() < 0.01
