import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import geohsi
from tests.helpers import make_raster, make_seasonal_cube

SHAPE = (24, 50)
IS_BRIGHT, IS_TALL = np.random.default_rng(0).random((2, *SHAPE)) < 0.5


def split_rows(labels):
    is_north = labels.y > labels.y.mean()
    return labels.where(is_north), labels.where(~is_north)


@pytest.fixture(scope="module")
def scene():
    """Noise, except that brightness shows at 700 and 750 nm, and height in the second layer."""
    rng = np.random.default_rng(1)
    spectra, heights = rng.normal(10, 0.1, (12, *SHAPE)), rng.normal(0, 0.1, (2, *SHAPE))
    spectra[6:8] += IS_BRIGHT
    heights[1] += 5 * IS_TALL
    wavelength = ("band", np.arange(400, 1000, 50))
    return geohsi.open_scene(
        make_raster(spectra, wavelength=wavelength), lidar=make_raster(heights)
    )


@pytest.fixture(scope="module")
def classified(scene):
    train, test = split_rows(make_raster(1 + IS_BRIGHT + 2 * IS_TALL))
    return scene.hsi.fit(train, network=LogisticRegression()), train, test


def test_only_informative_bands_and_layers_are_important(scene, classified):
    model, _, test = classified
    table = geohsi.compute_band_importance(model, scene, test, group_count=6)
    expected = table.index.isin(["700 to 750 nm", "LiDAR layer 2"]) * 0.5
    np.testing.assert_allclose(table.importance, expected, atol=0.06)
    assert (abs(table.importance - expected) <= 2 * table.margin).all()
    assert table.attrs == {"metric": "overall accuracy", "baseline": pytest.approx(1, abs=0.01)}

    ax = geohsi.plot_band_importance(table)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], 100 * table.importance)
    assert [text.get_text() for text in ax.get_yticklabels()] == list(table.index)
    plt.close(ax.figure)


def test_a_band_that_another_duplicates_is_not_important(scene):
    train, test = split_rows(make_raster(IS_BRIGHT * 1.0).assign_attrs(quantity="cover"))
    spectra = scene.spectra[5:9].drop_vars("wavelength")
    model = spectra.hsi.fit(train, network=LinearRegression())
    table = geohsi.compute_band_importance(model, spectra, test)
    assert list(table.index) == ["band 6", "band 7", "band 8", "band 9"]
    # Without one of two copies only its noise reduction is lost. Its mean would cost about 0.2.
    np.testing.assert_allclose(table.importance, [0, 0.025, 0.025, 0], atol=0.012)


def test_the_informative_band_and_period_of_a_series_are_found():
    cube = make_seasonal_cube(shape=SHAPE, cloud=0.1)
    cube = 0.2 + 0 * cube + np.random.default_rng(2).normal(0, 0.01, cube.shape)
    is_signal = (cube.band == "red") & cube.time.dt.month.isin([8])
    cube = cube + 0.1 * is_signal * make_raster(IS_BRIGHT)
    train, test = split_rows(make_raster(1 + IS_BRIGHT))
    model = cube.sits.fit(train, network=LogisticRegression())
    table = geohsi.compute_band_importance(model, cube, test, group_count=4)
    band, period = table[table.importance > 0.1].itertuples()
    assert band.Index == "red"
    assert period.start.month < 8 < period.end.month


def test_training_labels_give_a_warning_and_values_an_error(scene, classified):
    model, train, test = classified
    with pytest.warns(geohsi.GeohsiWarning, match="trained on most of these labels"):
        geohsi.compute_band_importance(model, scene, train, group_count=3)
    with pytest.raises(geohsi.GeohsiError, match="labels are values of cover"):
        geohsi.compute_band_importance(model, scene, test.assign_attrs(quantity="cover"))
