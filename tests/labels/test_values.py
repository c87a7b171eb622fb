"""Opening continuous values from rasters and features."""

import numpy as np
import pytest
from affine import Affine
from shapely import Point

import geohsi
from geohsi import open_values
from geohsi.core.values import get_quantity
from tests.helpers import TRANSFORM, make_pixels, make_raster, make_striped_scene, write_tiff
from tests.labels.helpers import SCENE, SHAPE, make_features, write_csv

HEIGHTS = np.arange(12 * 17, dtype="f4").reshape(SHAPE) / 4
CLEAN = (
    "x,y,plot,height\n500033.5,4099999.5,a,1.125\n500033,4099999,b,2.375\n500003.25,4099977,c,0\n"
    "500009,4099990,d,\n500011,4099990,e,NA\n500013,4099990,f,-9999\n"
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def open_csv(directory, text, **options):
    return open_values(write_csv(directory, text), like=SCENE, column="Height", **options)


def make_points(values, **columns):
    """Return one point in each of the first pixels of the top row."""
    points = [Point(column + 0.5, 0.5) for column in range(len(values))]
    return make_features(points, value=values, **columns)


def test_zero_is_a_value_and_nodata_is_not(tmp_path):
    values = open_values(write_tiff(tmp_path / "chm.tif", HEIGHTS, nodata=1), like=SCENE)
    np.testing.assert_array_equal(values, np.where(HEIGHTS == 1, np.nan, HEIGHTS))
    assert (values.dtype, get_quantity(values)) == (np.float32, "chm")
    reopened = open_values(values.assign_attrs(quantity="Height (m)"), like=SCENE)
    assert get_quantity(reopened) == "Height (m)"


def test_finer_tiles_are_averaged_without_their_unknown_values(tmp_path):
    fine = np.random.default_rng(0).integers(0, 100, (24, 34)).astype("u1")
    fine[::2, ::2] = 254
    transform = TRANSFORM @ Affine.scale(0.5)
    write_tiff(tmp_path / "a.tif", fine[:, :15], transform)
    write_tiff(tmp_path / "b.tif", fine[:, 15:], transform @ Affine.translation(15, 0))
    values = open_values(tmp_path / "*.tif", like=SCENE, unlabelled=254)
    expected = np.nanmean(np.where(fine == 254, np.nan, fine).reshape(12, 2, 17, 2), axis=(1, 3))
    np.testing.assert_allclose(values, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [CLEAN, EUROPEAN, EUROPEAN.replace(";", "\t"), "Survey\n\n" + CLEAN.replace(",0", ",.0")],
)
def test_points_in_a_pixel_are_averaged(text, tmp_path):
    values = open_csv(tmp_path, text)
    expected = np.full(SHAPE, np.nan)
    expected[0, 16], expected[11, 1] = 1.75, 0
    np.testing.assert_array_equal(values, expected)
    assert (get_quantity(values), values.features_without_value) == ("height", 3)


def test_numbers_stored_as_text_are_parsed():
    values = open_values(make_points(["0,5", " ", None, "12"], plot=list("abcd")), like=SCENE)
    np.testing.assert_array_equal(values[0, :4], [0.5, np.nan, np.nan, 12])


def test_an_ambiguous_separator_needs_the_decimal_argument(tmp_path):
    text = "x;y;height\n500033;4099999;1,234\n500003;4099977;2"
    with pytest.raises(geohsi.GeohsiError, match="Line 2 .* '1,234' .* decimal="):
        open_csv(tmp_path, text)
    assert open_csv(tmp_path, text, decimal=",")[0, 16] == np.float32(1.234)


def test_text_among_the_numbers_of_a_csv_is_refused(tmp_path):
    with pytest.raises(geohsi.GeohsiError, match="Line 3 .* '<2' in the column 'height' is not a"):
        open_csv(tmp_path, CLEAN.replace("2.375", "<2"))


@pytest.mark.parametrize("sentinel", [-99, -999, -999.9, -99999, -32768])
def test_a_negative_sentinel_is_unknown(sentinel):
    points = make_points([-3, 250, sentinel])
    with pytest.warns(geohsi.GeohsiWarning, match=f"{sentinel} is read as unknown"):
        np.testing.assert_array_equal(open_values(points, like=SCENE)[0, :3], [-3, 250, np.nan])
    assert open_values(points, like=SCENE, unlabelled=[])[0, 2] == np.float32(sentinel)


def test_a_sentinel_in_a_finer_raster_is_not_averaged(tmp_path):
    fine = HEIGHTS.repeat(2, axis=0).repeat(2, axis=1)
    fine[::2, ::2] = -999.9
    path = write_tiff(tmp_path / "a.tif", fine, TRANSFORM @ Affine.scale(0.5))
    with pytest.warns(geohsi.GeohsiWarning, match="a.tif: -999.9 is read as unknown"):
        np.testing.assert_allclose(open_values(path, like=SCENE), HEIGHTS, rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "sentinel"),
    [
        (make_points([1, 2, 9999]), 9999),
        (make_raster(np.where(HEIGHTS == 0.5, 255, HEIGHTS).astype("u1")), 255),
    ],
)
def test_a_positive_sentinel_needs_the_unlabelled_argument(source, sentinel):
    with pytest.raises(geohsi.GeohsiError, match=rf"unlabelled={sentinel};.* unlabelled=\[\]"):
        open_values(source, like=SCENE)
    assert np.isnan(open_values(source, like=SCENE, unlabelled=sentinel)[0, 2])
    assert open_values(source, like=SCENE, unlabelled=[])[0, 2] == sentinel


@pytest.mark.parametrize(
    "values", [[-999, -700, -20], [999, 640, 20], [99, 1, 2], [255, 1, 2], [1e6, 1, 2]]
)
def test_a_plausible_value_is_not_a_sentinel(values):
    np.testing.assert_array_equal(open_values(make_points(values), like=SCENE)[0, :3], values)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_points(["1", "tall"]), "Row 2 .* 'tall' in the column 'value' is not a number"),
        (make_points([4.5, 4.5, np.nan]), "only the value 4.5; .* constant"),
        (make_points([np.nan, np.nan]), "no value"),
        (
            make_points([1, 2], plot=[1, 2]).rename(columns={"value": "n"}),
            "n, plot. .* values with column=",
        ),
        (make_raster(HEIGHTS * 0), "only the value 0; .* constant"),
        (make_raster(HEIGHTS * np.nan), "no value"),
        (make_raster(HEIGHTS, TRANSFORM @ Affine.translation(-99, -99)), "does not overlap"),
        (make_raster(make_pixels()), "5 bands"),
        (make_striped_scene()[1], "classes .water"),
    ],
    ids=range(9),
)
def test_an_invalid_source_raises_an_error_that_names_the_cause(source, message):
    with pytest.raises(geohsi.GeohsiError, match=message):
        open_values(source, like=SCENE)


def test_one_plot_among_many_may_be_constant():
    assert (open_values(make_raster(HEIGHTS * 0), like=SCENE, check=False) == 0).all()
    assert open_values(make_points([7]), like=SCENE).count() == 1


@pytest.mark.parametrize("source", [make_points([1, 2]), make_raster(HEIGHTS)])
def test_values_on_a_large_grid_are_lazy(source):
    large_scene = make_raster(np.broadcast_to(np.float32(0), (6000, 7000)))
    values = open_values(source, like=large_scene, check=False)
    assert values.chunks
    np.testing.assert_array_equal(values[:12, :17], open_values(source, like=SCENE))


@pytest.mark.parametrize("method", ["blocks", "random"])
def test_a_split_keeps_each_value_at_its_pixel(method):
    heights = np.random.default_rng(0).integers(0, 5, (60, 90)).astype("f4")
    heights[:5] = np.nan
    values = open_values(make_raster(heights), like=make_raster(heights), quantity="height")
    train, test = geohsi.split_labels(values, train=0.6, method=method, buffer=0)
    assert get_quantity(train) == get_quantity(test) == "height"
    assert train.count() + test.count() == values.count()
    assert train.count() / values.count() == pytest.approx(0.6, abs=0.1)
    np.testing.assert_array_equal(train.fillna(test), heights)
