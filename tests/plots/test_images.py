import numpy as np
import pytest
import rioxarray
from affine import Affine
from matplotlib.colors import to_rgba
from matplotlib.dates import date2num

import geohsi
from tests.helpers import TRANSFORM, make_raster, make_seasonal_cube, make_striped_scene


def get_rendered_color(ax, x, y):
    """Return the rendered RGBA colour at a point in data coordinates."""
    ax.figure.canvas.draw()
    column, row = ax.transData.transform((x, y)).astype(int)
    return np.asarray(ax.figure.canvas.buffer_rgba())[-row, column] / 255


def make_diagonal_scene(wavelength, **coords):
    """Return a scene in which band i is bright only in column i."""
    values = np.eye(len(wavelength), dtype="f4")[:, None].repeat(3, axis=1)
    return geohsi.open_scene(make_raster(values, wavelength=("band", wavelength), **coords))


def get_drawn_bands(ax):
    return ax.images[0].get_array()[0, :, :3].argmax(axis=0).tolist()


@pytest.mark.parametrize(
    ("colors", "bands"), [("true", [3, 1, 0]), ("false", [4, 3, 1]), ((1600, 450, 860), [5, 0, 4])]
)
def test_a_scene_is_drawn_from_the_nearest_good_bands(colors, bands):
    good_band = ("band", [True, True, False, True, True, True])
    scene = make_diagonal_scene([460, 555, 650, 670, 840, 1610], good_band=good_band)
    assert get_drawn_bands(geohsi.plot_scene(scene, colors)) == bands


def test_bands_without_wavelengths_are_selected_by_number_or_name():
    scene = make_diagonal_scene([460, 555, 650, 840]).drop_vars("wavelength")
    assert get_drawn_bands(geohsi.plot_scene(scene, (4, 1, 2))) == [3, 0, 1]
    named = scene.spectra.assign_coords(band=["nir", "blue", "green", "red"])
    assert get_drawn_bands(geohsi.plot_scene(named.transpose("x", "band", "y"))) == [3, 2, 1]
    with pytest.raises(geohsi.GeohsiError, match="no wavelengths.*colors="):
        geohsi.plot_scene(scene)


def test_a_sensors_band_names_give_a_composite():
    scene = make_diagonal_scene([460, 555, 650, 840]).drop_vars("wavelength")
    named = scene.spectra.assign_coords(band=["B11", "B3", "B4", "B8A"])
    assert get_drawn_bands(geohsi.plot_scene(named, "false")) == [3, 2, 1]


def test_components_are_drawn_in_order_or_by_number():
    spectra = make_diagonal_scene([460, 555, 650, 840]).spectra.drop_vars(["wavelength", "band"])
    components = spectra.rename(band="component").assign_coords(component=range(4))
    assert get_drawn_bands(geohsi.plot_scene(components)) == [0, 1, 2]
    assert get_drawn_bands(geohsi.plot_scene(components, (3, 1, 0))) == [3, 1, 0]
    assert geohsi.plot_scene(make_striped_scene()[0].hsi.pca(2)).images[0].get_array().shape[2] == 4
    with pytest.raises(geohsi.GeohsiError, match="three of the components 0, 1, 2, 3"):
        geohsi.plot_scene(components, "false")


@pytest.mark.parametrize("open_file", [None, str, geohsi.open_scene, rioxarray.open_rasterio])
def test_dates_are_drawn_on_a_scale_of_dates(open_file, tmp_path):
    days = np.datetime64("2023-05-01") + np.array([[0, 10, 20], [30, 30, "NaT"]], "m8[D]")
    dates = make_raster(days.astype("M8[ns]"))
    if open_file is not None:
        geohsi.write_geotiff(dates, tmp_path / "dates.tif")
        dates = open_file(tmp_path / "dates.tif")
    ax = geohsi.plot_map(dates)
    ax.figure.draw_without_rendering()
    (image,) = ax.images
    np.testing.assert_array_equal(image.get_array().filled(np.nan), date2num(days))
    assert "2023-05-15" in [text.get_text() for text in image.colorbar.ax.get_yticklabels()]


def test_a_single_date_no_date_and_durations_are_drawn():
    dates = make_raster(np.full((2, 3), "2023-05-01", "M8[ns]"))
    assert np.ptp(geohsi.plot_map(dates).images[0].get_clim()) == 4
    assert geohsi.plot_map(dates.where(False)).images[0].get_array().mask.all()
    durations = dates - np.datetime64("2023-04-21")
    assert (geohsi.plot_map(durations).images[0].get_array() == 10).all()


def test_unavailable_composites_are_refused():
    with pytest.raises(geohsi.GeohsiError, match="no good band near 650 nm"):
        geohsi.plot_scene(make_diagonal_scene([1000, 1500, 2000]))
    with pytest.raises(geohsi.GeohsiError, match="three wavelengths"):
        geohsi.plot_scene(make_diagonal_scene([460, 555, 650]), (650, 555))
    with pytest.raises(geohsi.GeohsiError, match="one date of a cube"):
        geohsi.plot_scene(make_seasonal_cube())


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
def test_nodata_is_transparent_and_a_constant_scene_is_drawn(value):
    day = make_seasonal_cube()[0] * value * 0
    image = geohsi.plot_scene(day).images[0].get_array()
    assert np.isfinite(image).all()
    np.testing.assert_array_equal(image[..., 3], day.notnull().all("band"))


@pytest.mark.parametrize("flip", [{}, {"y": slice(None, None, -1)}, {"x": slice(None, None, -1)}])
def test_maps_are_drawn_in_map_coordinates_with_north_up(flip):
    codes = make_raster(np.arange(1, 7).reshape(2, 3))
    labels = geohsi.open_labels(codes, like=codes)
    ax = geohsi.plot_map(labels.isel(flip))
    assert not ax.xaxis_inverted()
    assert not ax.yaxis_inverted()
    color = get_rendered_color(ax, *TRANSFORM @ (2.5, 0.5))
    np.testing.assert_allclose(color, to_rgba(labels.class_colors[2]), atol=0.01)


def test_a_rotated_grid_is_drawn_with_north_up():
    codes = make_raster(np.arange(1, 7).reshape(2, 3), rotated := TRANSFORM @ Affine.rotation(30))
    labels = geohsi.open_labels(codes, like=codes)
    color = get_rendered_color(geohsi.plot_map(labels), *rotated @ (2.5, 0.5))
    np.testing.assert_allclose(color, to_rgba(labels.class_colors[2]), atol=0.01)


@pytest.mark.parametrize(
    ("crs", "transform", "metres", "axis"),
    [
        ("EPSG:32615", TRANSFORM, 1, "Easting (m), WGS 84 / UTM zone 15N"),
        ("EPSG:2278", Affine(10, 0, 3.1e6, 0, -10, 13.8e6), 0.3048, "Easting (US ft)"),
        ("EPSG:3857", Affine(10, 0, 0, 0, -10, 8_399_738), 0.501, "Easting (m)"),
        ("EPSG:4326", Affine(1e-3, 0, 10, 0, -1e-3, 60), 55_800, "Longitude (°)"),
    ],
)
def test_the_scale_bar_has_its_ground_length(crs, transform, metres, axis):
    ax = geohsi.plot_map(make_raster(np.ones((20, 30), int), transform, crs))
    (bar,) = ax.artists
    number, unit = bar.txt_label.get_text().split()
    length = bar.size_bar.get_children()[0].get_width() * metres
    assert length == pytest.approx(float(number) * {"m": 1, "km": 1000}[unit], rel=0.005)
    assert ax.get_xlabel().startswith(axis)


def test_the_color_range_of_values_ignores_an_outlier():
    values = make_raster(np.linspace(0, 9, 600).reshape(20, 30))
    values[5, 5], values[0, 1] = 1e6, np.nan
    ax = geohsi.plot_map(values.assign_attrs(quantity="$h^$"), colors="magma")
    ax.figure.canvas.draw()
    (image,) = ax.images
    assert (image.colorbar.ax.get_ylabel(), image.cmap.name) == ("$h^$", "magma")
    assert image.get_clim() == pytest.approx((0, 9), abs=0.1)
    assert np.argwhere(image.get_array().mask).tolist() == [[0, 1]]


@pytest.mark.parametrize("shape", [(30, 20), (6, 100)])
def test_a_long_legend_lists_the_most_frequent_classes_as_plain_text_and_fits(shape):
    codes = make_raster(np.arange(1, 601).clip(max=300).reshape(shape))
    names = {code: f"$\\nonsense{code}$" for code in range(1, 301)}
    ax = geohsi.plot_map(geohsi.open_labels(codes, like=codes, classes=names))
    ax.figure.canvas.draw()
    legend = ax.get_legend()
    assert legend.get_title().get_text() == "The 40 most frequent of 300 classes"
    assert legend.get_texts()[-1].get_text() == names[300]
    assert all(ax.figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_a_large_raster_is_drawn_from_an_overview_over_its_whole_extent():
    uncertainty = make_raster(np.full((4, 6000), 0.25, "f4")).chunk(x=1000).rename("margin")
    image = geohsi.plot_uncertainty(uncertainty).images[0]
    assert image.get_array().shape == (2, 2000)
    assert image.get_extent()[:2] == [500_000, 512_000]
    assert image.get_clim() == (0, 1)
    assert image.colorbar.ax.get_xlabel() == "Uncertainty (margin)"


def test_plots_draw_on_the_given_axes():
    scene, labels = make_striped_scene()
    ax = geohsi.plot_scene(scene)
    assert geohsi.plot_map(labels.where(labels == 10), ax=ax, legend=False) is ax
    assert len(ax.images) == 2
    assert ax.get_legend() is None


CONTINUOUS_RASTERS = {
    "one band": lambda: make_striped_scene()[0].spectra.isel(band=0),
    "one layer": lambda: make_striped_scene()[0].lidar,
    "integer heights": lambda: make_raster(np.arange(600, dtype="i2").reshape(20, 30)),
    "negative integers": lambda: make_raster(np.array([[-2, 0, 3]])),
    "fraction of a map": lambda: (
        (make_striped_scene()[1] == 40).coarsen(x=4, boundary="trim").mean()
    ),
}


@pytest.mark.parametrize("make_test_raster", CONTINUOUS_RASTERS.values(), ids=CONTINUOUS_RASTERS)
def test_a_continuous_raster_is_drawn_with_a_color_bar(make_test_raster):
    raster = make_test_raster()
    (image,) = geohsi.plot_map(raster).images
    assert image.colorbar is not None
    np.testing.assert_array_equal(image.get_array().filled(np.nan).squeeze(), raster.squeeze())


def test_holds_draws_few_integers_as_values():
    assert geohsi.plot_map(make_raster(np.eye(2, 3, dtype=int)), holds="values").images[0].colorbar


def test_a_map_is_drawn_with_its_colors_and_names():
    labels = make_striped_scene()[1]
    labels[:3] = 0
    ax = geohsi.plot_map(labels)
    image = ax.images[0].get_array()
    np.testing.assert_allclose(image[labels == 40][0], to_rgba(labels.class_colors[1]))
    assert not image[:3].any()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels.class_names
