import re
from pathlib import Path

import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pytest
import shapely
import xarray as xr
from scipy.optimize import nnls

import geohsi
from geohsi import GeohsiError, GeohsiWarning
from geohsi.models.scenes.pooling import restrict_bands
from geohsi.spectral.endmembers import resample_library
from geohsi.spectral.nnls import NnlsSolver
from geohsi.spectral.scene import SceneArrays
from tests.helpers import CRS, make_raster, write_tiff

WAVELENGTHS = np.arange(400.0, 1000, 20)
SHAPE = (70, 90)
CLASSES = ["water", "grass", "soil"]
PLOT = geopandas.GeoDataFrame(
    geometry=[shapely.box(500_000, 4_099_992, 500_006, 4_100_000)], crs=CRS
)


def make_library(values, labels=CLASSES, wavelengths=WAVELENGTHS):
    coords = {"label": ("spectrum", labels), "wavelength": ("band", wavelengths)}
    return xr.DataArray(values, coords, ("spectrum", "band"))


def make_scene(values, wavelengths=WAVELENGTHS, **coords):
    return make_raster(values.astype("f4"), wavelength=("band", wavelengths), **coords)


def compute_spectra(wavelengths, centres=(450, 850, 650)):
    return 0.05 + 0.4 * np.exp(-(((wavelengths - np.array(centres)[:, None]) / 120) ** 2))


LIBRARY = make_library(compute_spectra(WAVELENGTHS))
FRACTIONS = np.random.default_rng(0).dirichlet([0.4] * 3, SHAPE).transpose(2, 0, 1)
SHADE = np.random.default_rng(1).uniform(0.3, 1.2, SHAPE)
VALUES = np.einsum("cb,cyx->byx", LIBRARY, FRACTIONS) * SHADE
NOISY_VALUES = VALUES + np.random.default_rng(2).normal(0, 0.01, VALUES.shape)


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch, request):
    if "data" not in request.fixturenames:
        monkeypatch.setattr("geohsi.spectral.mixture_regression._STEP_COUNT", 100)
        monkeypatch.setattr("geohsi.spectral.mixture_regression._MIXTURE_COUNT", 4000)
    yield
    plt.close("all")


@pytest.mark.parametrize("unknown_count", [1, 3, 12, 15])
def test_solver_equals_scipy(unknown_count):
    rng = np.random.default_rng(0)
    matrix = np.linalg.qr(rng.normal(size=(30, unknown_count)).cumsum(axis=0) + 9).R
    targets = matrix @ rng.normal(0.5, 1, (unknown_count, 300))
    expected = np.array([nnls(matrix, target)[0] for target in targets.T]).T
    np.testing.assert_allclose(NnlsSolver.from_matrix(matrix).solve(targets), expected, atol=1e-7)


def test_fractions_of_shaded_mixtures_are_exact():
    result = make_scene(VALUES).hsi.unmix_spectra(LIBRARY)
    assert result.fraction.chunks
    assert result.fraction.dims == ("label", "y", "x")
    assert result.label.to_numpy().tolist() == CLASSES
    np.testing.assert_allclose(result.fraction, FRACTIONS, atol=1e-5)
    assert result.rmse.max() < 1e-6


def test_rmse_is_the_residual_of_least_squares():
    result = make_scene(NOISY_VALUES).hsi.unmix_spectra(LIBRARY)
    norms = [nnls(LIBRARY.to_numpy().T, pixel)[1] for pixel in NOISY_VALUES[:, 0].T]
    np.testing.assert_allclose(result.rmse[0], np.divide(norms, np.sqrt(len(VALUES))), rtol=1e-4)


def test_duplicate_spectra_of_a_class_change_nothing():
    result = make_scene(VALUES[:, :3]).hsi.unmix_spectra(LIBRARY[[0, 1, 2, 1]])
    np.testing.assert_allclose(result.fraction, FRACTIONS[:, :3], atol=1e-5)


def test_method_with_the_lower_held_out_error_is_used():
    rng = np.random.default_rng(0)
    features = 0.03 * np.cos(WAVELENGTHS / np.array([[15], [21], [33]]))
    backgrounds = compute_spectra(WAVELENGTHS, rng.uniform(400, 1000, 45)) + 0.2
    library = make_library(backgrounds + np.tile(features, (15, 1)), CLASSES * 15)
    background = compute_spectra(WAVELENGTHS, [700])[0] + 0.2
    values = np.einsum("cb,cyx->byx", features + background, FRACTIONS) * SHADE
    result = make_scene(values).hsi.unmix_spectra(library).compute()
    errors = {name: result.attrs[f"held_out_rmse_{name}"] for name in ("nnls", "regression")}
    assert result.attrs["method"] == min(errors, key=errors.get)
    assert np.sqrt(np.square(result.fraction - FRACTIONS).mean()) < 0.2


def test_regression_gives_fractions_that_shade_does_not_change():
    scene = make_scene(np.concatenate([VALUES, VALUES / SHADE], axis=2))
    fractions = scene.hsi.unmix_spectra(LIBRARY, method="regression").fraction.to_numpy()
    shaded, unshaded = np.split(fractions, 2, axis=2)
    np.testing.assert_allclose(shaded, unshaded, atol=1e-4)
    np.testing.assert_allclose(fractions.sum(axis=0), 1, atol=1e-6)
    assert fractions.min() >= 0
    assert np.sqrt(np.square(shaded - FRACTIONS).mean()) < 0.05


@pytest.mark.parametrize(
    ("name", "options"),
    [("match_spectra", {}), ("unmix_spectra", {}), ("unmix_spectra", {"method": "regression"})],
)
def test_results_do_not_depend_on_chunks(name, options):
    scene = make_scene(NOISY_VALUES)
    scene[3, 60:] = np.nan
    whole, tiled = (
        getattr(scene.chunk(y=size, x=size).hsi, name)(LIBRARY, **options) for size in (-1, 65)
    )
    assert len(tiled.chunks["x"]) == 2
    xr.testing.assert_allclose(tiled, whole, atol=1e-5)


def test_match_has_the_smallest_angle_and_a_limit():
    directions = LIBRARY.to_numpy() / np.linalg.norm(LIBRARY, axis=1, keepdims=True)
    cosines = np.einsum("cb,byx->cyx", directions, VALUES) / np.linalg.norm(VALUES, axis=0)
    angles = np.arccos(cosines.clip(max=1))
    result = make_scene(VALUES).hsi.match_spectra(LIBRARY, max_angle=0.2)
    np.testing.assert_allclose(result.angle, angles.min(axis=0), atol=2e-5)
    assert result.label.attrs["class_names"] == ["grass", "soil", "water"]
    expected = np.array([3, 1, 2])[angles.argmin(axis=0)] * (angles.min(axis=0) <= 0.2)
    np.testing.assert_array_equal(result.label, expected)


def test_numbered_classes_keep_their_codes():
    result = make_scene(VALUES).hsi.match_spectra(make_library(LIBRARY.data, [300, 0, 20]))
    assert np.unique(result.label).tolist() == [0, 20, 300]


def test_library_is_convolved_with_the_bands_widths():
    fine, sigma = np.arange(380.0, 1020), 4
    line = np.exp(-0.5 * ((fine - 700) / sigma) ** 2)
    library = make_library(line[None, ::-1], ["line"], fine[::-1])
    for fwhm, coords in [(20, {}), (8, {"fwhm": ("band", np.full(len(WAVELENGTHS), 8))})]:
        actual = resample_library(library, make_scene(VALUES, **coords), len(WAVELENGTHS))[0]
        total = np.hypot(sigma, fwhm / 2.3548)
        expected = sigma / total * np.exp(-0.5 * ((WAVELENGTHS - 700) / total) ** 2)
        np.testing.assert_allclose(actual, expected, atol=0.005)


def test_bands_that_either_side_lacks_are_left_out():
    fine = np.r_[420:686:2.0, 756:1000:2.0]
    library = make_library(compute_spectra(fine), wavelengths=fine / 1000)
    library.loc[{"band": fine == 500}] = np.nan
    values = VALUES.copy()
    values[[0, 5, 15, 16, 17, 20]] = NOISY_VALUES[0] * 9  # outside the library, or marked bad
    values[21], values[22] = np.nan, -0.01
    scene = make_scene(values, good_band=("band", np.arange(len(values)) != 20))
    result = scene.hsi.unmix_spectra(library)
    assert result.attrs["band_count"] == len(values) - 8
    np.testing.assert_allclose(result.fraction, FRACTIONS, atol=0.01)


def test_spectrum_that_lacks_many_bands_is_named():
    library = LIBRARY.assign_coords(spectrum=["a", "b", "c"]).copy()
    library[1, 20:] = np.nan
    with pytest.warns(GeohsiWarning, match=r"Only 20 of .* 30 bands .*: b\."):
        make_scene(VALUES).hsi.match_spectra(library)


def test_missing_values_are_imputed_and_empty_pixels_are_nodata():
    scene = make_scene(VALUES)
    scene[:, 0, 0], scene[:, 0, 1], scene[4:9, 0, 2], scene[7, 0, 3] = np.nan, 0, np.nan, np.inf
    fractions = scene.hsi.unmix_spectra(LIBRARY).fraction.to_numpy()
    assert np.isnan(fractions[:, 0, :2]).all()
    np.testing.assert_allclose(fractions[:, 0, 2:], FRACTIONS[:, 0, 2:], atol=1e-3)
    assert (scene.hsi.match_spectra(LIBRARY).label[0, :4] == 0).to_numpy().tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["match_spectra", "unmix_spectra"])
@pytest.mark.parametrize("factor", [1e-4, 100, 10_000])
def test_library_on_another_scale_is_refused(name, factor):
    function = getattr(make_scene(VALUES).hsi, name)
    with pytest.raises(GeohsiError, match=f"scale={1 / factor} to open_library"):
        function(LIBRARY * factor)
    assert function(LIBRARY * factor, check=False).sizes["x"] == SHAPE[1]


@pytest.mark.parametrize("centre", [np.nan, 0.02])
def test_scene_with_an_empty_or_dark_centre_is_accepted(monkeypatch, centre):
    monkeypatch.setattr("geohsi.spectral.endmembers._CENTRE_SIDE", 20)
    scene = make_scene(VALUES)
    scene[:, 20:50, 30:60] *= centre
    fractions = scene.hsi.unmix_spectra(LIBRARY).fraction
    np.testing.assert_allclose(fractions[:, :20], FRACTIONS[:, :20], atol=1e-5)


@pytest.mark.parametrize(
    ("library", "options", "message"),
    [
        (LIBRARY.assign_coords(wavelength=LIBRARY.wavelength + 1000), {}, "share 0 usable bands"),
        (LIBRARY.drop_vars("wavelength")[:, :9], {}, "9 bands and the scene has 30"),
        (LIBRARY * np.array([[1], [0], [1]]), {}, "grass is 0"),
        (LIBRARY.data, {}, "got ndarray"),
        (LIBRARY, {"method": "mesma"}, "'auto', 'nnls', 'regression'"),
    ],
)
def test_unusable_arguments_are_refused(library, options, message):
    with pytest.raises(GeohsiError, match=message):
        make_scene(VALUES).hsi.unmix_spectra(library, **options)


def test_fractions_keep_their_names_in_a_geotiff(tmp_path):
    result = make_scene(VALUES).hsi.unmix_spectra(LIBRARY)
    geohsi.write_geotiff(result, tmp_path / "result")
    table = geohsi.zonal_stats(tmp_path / "result/fraction.tif", PLOT)
    means = [table[f"mean_{name}"].item() for name in CLASSES]
    np.testing.assert_allclose(means, FRACTIONS[:, :4, :3].mean(axis=(1, 2)), atol=1e-5)
    *panels, _ = geohsi.plot_fractions(tmp_path / "result").axes
    assert [ax.get_title() for ax in panels] == CLASSES


def test_zonal_stats_gives_the_mean_of_each_fraction():
    table = geohsi.zonal_stats(make_scene(VALUES).hsi.unmix_spectra(LIBRARY), PLOT)
    means = [table[f"mean_{name}"].item() for name in CLASSES]
    np.testing.assert_allclose(means, FRACTIONS[:, :4, :3].mean(axis=(1, 2)), atol=1e-5)


def test_plot_has_a_panel_for_each_requested_class():
    result = make_scene(VALUES).hsi.unmix_spectra(LIBRARY)
    *panels, _ = geohsi.plot_fractions(result, ["soil", "water"]).axes
    assert [ax.get_title() for ax in panels] == ["soil", "water"]
    assert panels[0].images[0].get_clim() == (0, 1)
    np.testing.assert_allclose(panels[0].images[0].get_array(), FRACTIONS[2], atol=1e-5)
    with pytest.raises(GeohsiError, match="some of water, grass, soil"):
        geohsi.plot_fractions(result, ["roof"])


def test_band_subset_admits_no_band_of_an_overlapping_detector():
    wavelengths = np.r_[400:800:20.0, 745:945:20.0]
    arrays = SceneArrays.from_xarray(make_scene(VALUES, wavelengths))
    good_band = restrict_bands({0: arrays}, wavelengths[:20])[0].good_band
    assert np.flatnonzero(good_band).tolist() == list(range(20))


def test_tutorial_runs(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs/materials.md"
    monkeypatch.chdir(tmp_path)
    values = NOISY_VALUES[:, :12, :17].astype("f4")
    geohsi.write_geotiff(make_scene(values), "enmap.tif")
    write_tiff(tmp_path / "drone.tif", values[5:25])
    np.savetxt("drone_wavelengths.txt", WAVELENGTHS[5:25])
    write_tiff(tmp_path / "labels.tif", FRACTIONS[:, :12, :17].argmax(axis=0).astype("u1") + 1)
    PLOT.to_file("districts.gpkg")
    (LIBRARY.data * 10_000).tofile("library.sli")
    Path("library.hdr").write_text(
        "ENVI\nsamples = 30\nlines = 3\nbands = 1\ndata type = 5\nspectra names = {a, b, c}\n"
        f"wavelength = {{{', '.join(map(str, WAVELENGTHS))}}}\n"
    )
    Path("library.csv").write_text("spectra names,level_1\na,water\nb,vegetation\nc,soil\n")
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        exec(compile(block, page, "exec"), variables)
    expected = FRACTIONS[1, :4, :3].mean()
    assert variables["table"]["mean_vegetation"].item() == pytest.approx(expected, abs=0.02)
    agreement = variables["classes"] == FRACTIONS[:, :12, :17].argmax(axis=0) + 1
    assert agreement.mean() > 0.8


def test_samson_has_its_published_abundances(data):
    published = np.load(data / "samson-abundances.npz")
    library = xr.DataArray(published["endmembers"], dims=("spectrum", "band"))
    scene = xr.DataArray(np.load(data / "samson.npz")["spectra"], dims=("band", "y", "x"))
    errors = scene.hsi.unmix_spectra(library).fraction - published["abundances"]
    assert np.sqrt(np.square(errors).mean()) < 0.003


def test_berlin_library_gives_potsdams_vegetation_fraction(data):
    scene = geohsi.open_scene(str(data / "enmap-potsdam/tiles/*.tif")).compute()
    library = geohsi.open_library(data / "formats/envi-library/library_berlin.sli", scale=1e-4)
    points = data / "enmap-potsdam/vegetation-fraction.gpkg"
    expected = geohsi.open_values(points, like=scene, column="vegetation_fraction")
    result = scene.hsi.unmix_spectra(library)
    assert result.attrs["method"] == "regression"
    assert np.sqrt(np.square(result.fraction.sel(label="vegetation") - expected).mean()) < 0.22
