import numpy as np
import pytest
import spyndex
import xarray as xr

import geohsi
from geohsi import GeohsiError
from tests.helpers import forbid_compute, make_raster, make_seasonal_cube, make_striped_scene


def make_table(**bands):
    values = np.array(list(bands.values()), "f4").reshape(1, 1, -1)
    coords = {"time": np.array(["2023-06-01"], "M8[ns]"), "band": list(bands)}
    return xr.DataArray(values, coords, ("sample", "time", "band"))


def make_scene(wavelengths, **coords):
    """Return a scene whose reflectance is its wavelength divided by 10,000."""
    spectra = np.tile(np.array(wavelengths, "f4")[:, None, None] / 1e4, (1, 3, 5))
    return geohsi.open_scene(make_raster(spectra, wavelength=("band", wavelengths), **coords))


def test_index_of_a_cube_is_lazy_and_keeps_the_grid():
    cube = make_seasonal_cube().chunk(x=5)
    with forbid_compute():
        evi2 = cube.sits.compute_index("evi2")
    nir, red = cube.sel(band="nir", drop=True), cube.sel(band="red", drop=True)
    xr.testing.assert_allclose(evi2, 2.5 * (nir - red) / (nir + 2.4 * red + 1))
    assert (evi2.name, evi2.dtype, evi2.rio.crs) == ("EVI2", np.float32, cube.rio.crs)


def test_list_of_indices_lies_along_the_band_dimension():
    cube = make_seasonal_cube(n_dates=3)
    indices = cube.sits.compute_index(["NDVI", "NDWI"])
    assert indices.dims == cube.dims
    np.testing.assert_array_equal(indices.sel(band="NDWI"), cube.sits.compute_index("NDWI"))


@pytest.mark.parametrize(
    "bands",
    [
        {"NIR": 0.5, "Red": 0.1},
        {"red": 0.1, "nir08": 0.5},
        {"B11": 0.2, "B4": 0.1, "B8A": 0.5},
        {"B04": 0.1, "B08": 0.5},
        {"B04": 0.1, "B08": 0.5, "B8A": 0.9},
        {"nbart_red": 0.1, "nbart_nir": 0.5},
        {"EVI": 0.3, "ndvi": 2 / 3},
    ],
)
def test_bands_are_found_by_any_usual_name(bands):
    assert make_table(**bands).sits.compute_index("NDVI").values == pytest.approx(2 / 3)


def test_band_numbers_of_an_unknown_sensor_need_a_mapping():
    table = make_table(B3=0.1, B4=0.5, B5=0.2)
    with pytest.raises(GeohsiError, match=r"nir \(760 to 900 nm\) and red .* B3, B4, B5"):
        table.sits.compute_index("NDVI")
    ndvi = table.sits.compute_index("NDVI", bands={"red": "B3", "nir": "B4"})
    assert ndvi.values == pytest.approx(2 / 3)


def test_scene_uses_the_nearest_good_band():
    wavelengths = [560.0, 650.0, 665.0, 830.0, 850.0]
    scene = make_scene(wavelengths, good_band=("band", [True, True, True, False, True]))
    ndvi = scene.hsi.compute_index("NDVI")
    assert ndvi.dims == ("y", "x")
    np.testing.assert_allclose(ndvi, (850 - 665) / (850 + 665), rtol=1e-5)


def test_missing_wavelength_is_named():
    with pytest.raises(GeohsiError, match=r"NBR needs swir22 \(2080 to 2350 nm\)"):
        make_scene([665.0, 830.0, 1000.0]).hsi.compute_index("NBR")


def test_formulas_equal_those_of_the_catalogue():
    names = [band.common_name for band in spyndex.bands.values()]
    values = np.random.default_rng(0).uniform(0.05, 0.5, len(names)).astype("f4")
    table = make_table(**dict(zip(names, values, strict=True)))
    constants = {name: 0.5 + rank / 50 for rank, name in enumerate(spyndex.constants)}
    parameters = dict(zip(spyndex.bands, values, strict=True)) | constants
    for name, entry in list(spyndex.indices.items())[::7]:
        if set(entry.bands) <= set(parameters):
            actual = table.sits.compute_index(name, constants=constants).values
            with np.errstate(invalid="ignore"):
                expected = spyndex.computeIndex(name, dict(parameters))
            np.testing.assert_allclose(actual, expected, rtol=1e-4, err_msg=name)


def test_constants_have_their_published_values():
    table = make_table(red=0.1, nir=0.5)
    assert table.sits.compute_index("SAVI").values == pytest.approx(1.5 * 0.4 / 1.1)
    assert table.sits.compute_index("kNDVI").values == pytest.approx(np.tanh(4 / 9))


def test_division_by_zero_gives_nan():
    assert np.isnan(make_table(red=0, nir=0.5).sits.compute_index("SR").values).all()


def test_digital_numbers_are_refused_unless_the_index_is_a_ratio():
    table = make_table(red=1000, nir=5000).astype("u2")
    assert table.sits.compute_index("NDWI", bands={"green": "red"}).values == pytest.approx(-2 / 3)
    with pytest.raises(GeohsiError, match="EVI2 needs reflectance from 0 to 1"):
        table.sits.compute_index("EVI2").compute()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("NDVII", {}, "Try .*NDVI"),
        ([], {}, "name must be"),
        ("NIRvP", {}, "needs a number for PAR"),
        ("SAVI", {"constants": {"l": 1}}, r"among those of SAVI \(L\)"),
        ("NDVI", {"bands": {"nir": "B9"}}, "among red, nir, not 'B9'"),
    ],
)
def test_invalid_argument_is_named(name, options, message):
    with pytest.raises(GeohsiError, match=message):
        make_table(red=0.1, nir=0.5).sits.compute_index(name, **options)


def test_bands_takes_catalogue_symbols_and_refuses_other_keys():
    scene, _ = make_striped_scene()
    by_symbol, by_name = (scene.hsi.compute_index("NDVI", bands={key: 16}) for key in ("N", "nir"))
    np.testing.assert_array_equal(by_symbol, by_name)
    with pytest.raises(geohsi.GeohsiError, match="nri"):
        scene.hsi.compute_index("NDVI", bands={"nri": 16})
