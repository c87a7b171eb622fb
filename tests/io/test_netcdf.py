"""NetCDF files, and the xarray objects that other readers return."""

import pickle

import h5py
import numpy as np
import pyproj
import pytest
import rioxarray
import xarray as xr
from affine import Affine

import geohsi
from geohsi.grid import Grid
from tests.helpers import CRS, TRANSFORM, forbid_compute, write_tiff
from tests.io.files import VALUES

WAVELENGTHS = [400.0, 500, 600, 700, 800]
Y, X = 4_099_999.0 - 2 * np.arange(12), 500_001.0 + 2 * np.arange(17)
CUBE = np.moveaxis(VALUES, 0, 2).astype("f4")


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_packed_values_are_decoded_and_placed_by_their_grid_mapping(engine, tmp_path):
    mapping = {k: v for k, v in pyproj.CRS(CRS).to_cf().items() if k != "crs_wkt"}
    stored = VALUES.copy()
    stored[1, 2, 3] = -1
    attrs = {"grid_mapping": "utm", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -1}
    variables = {
        "rfl": (("time", "e", "n", "wavelength"), stored.T[None], attrs),
        "dsm": (("n", "e"), VALUES[0], {"grid_mapping": "utm"}),
        "n_edges": (("n", "side"), np.add.outer(Y, [1, -1])),
        "utm": ((), 0, mapping),
    }
    coords = {"n": ("n", Y, {"axis": "Y", "bounds": "n_edges"}), "e": ("e", X, {"axis": "X"})}
    path = tmp_path / "a.nc"
    xr.Dataset(variables, coords | {"wavelength": np.divide(WAVELENGTHS, 1000)}).to_netcdf(
        path, engine=engine
    )
    with forbid_compute():
        scene = geohsi.open_scene(path, lidar=path, chunks=(5, 7))
    expected = np.where(stored < 0, np.nan, stored * 0.5 + 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(scene)).spectra, expected)
    np.testing.assert_array_equal(scene.lidar, VALUES[:1])
    np.testing.assert_allclose(scene.wavelength, WAVELENGTHS)
    assert (scene.rio.crs.to_epsg(), scene.rio.transform()) == (32615, TRANSFORM)


def test_latitude_and_longitude_imply_wgs84(tmp_path):
    coords = {
        "band": ("band", WAVELENGTHS, {"units": "nm"}),
        "lat": np.arange(12),
        "lon": np.arange(17),
    }
    xr.Dataset({"a": (list(coords), VALUES)}, coords).to_netcdf(tmp_path / "a.nc")
    scene = geohsi.open_scene(tmp_path / "a.nc")
    assert (scene.rio.crs, scene.rio.transform()) == ("EPSG:4326", Affine(1, 0, -0.5, 0, 1, -0.5))
    assert list(scene.wavelength) == WAVELENGTHS


def test_a_swath_takes_wavelengths_from_its_group_and_gets_no_transform(tmp_path):
    dims, path = ("downtrack", "crosstrack", "bands"), tmp_path / "emit.nc"
    georeferencing = {"geotransform": TRANSFORM.to_gdal(), "spatial_ref": pyproj.CRS(4326).to_wkt()}
    bands = {"wavelengths": ("bands", WAVELENGTHS), "good_wavelengths": ("bands", [1, 1, 0, 1, 1])}
    groups = {
        "/": xr.Dataset({"reflectance": (dims, CUBE)}, attrs=georeferencing),
        "sensor_band_parameters": xr.Dataset(bands),
        "location": xr.Dataset(dict.fromkeys(("lat", "lon", "elev"), (dims[:2], CUBE[..., 1]))),
    }
    xr.DataTree.from_dict(groups).to_netcdf(path)
    scene = geohsi.open_scene(path, lidar=path, lidar_variable="location/elev")
    np.testing.assert_array_equal(scene.spectra, VALUES)
    np.testing.assert_array_equal(scene.lidar, VALUES[1:2])
    assert (list(scene.wavelength), list(scene.good_band)) == (WAVELENGTHS, [1, 1, 0, 1, 1])
    assert Grid.from_xarray(scene) == Grid((12, 17))
    with pytest.raises(
        geohsi.GeohsiError, match="emit.nc holds: .*location/lat .* lidar_variable="
    ):
        geohsi.open_scene(path, lidar=path)


def test_a_variable_in_a_group_takes_its_grid_from_the_root(tmp_path):
    root = xr.Dataset({"utm": ((), 0, pyproj.CRS(CRS).to_cf())}, {"northing": Y, "easting": X})
    cube = ("wavelength", "northing", "easting"), VALUES, {"grid_mapping": "utm"}
    root.to_netcdf(tmp_path / "a.nc")
    xr.Dataset({"rfl": cube}, {"wavelength": WAVELENGTHS}).to_netcdf(
        tmp_path / "a.nc", "a", group="rfl"
    )
    scene = geohsi.open_scene(tmp_path / "a.nc")
    np.testing.assert_array_equal(scene.spectra, VALUES)
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)


@pytest.mark.filterwarnings("ignore:.* differ across bands")
@pytest.mark.parametrize("options", [{}, {"masked": True, "chunks": {}}, {"mask_and_scale": True}])
def test_rioxarrays_raster_equals_the_file(options, tmp_path):
    def add_tags(file):
        file.scales, file.offsets = [1, 2, 3, 4, 5], [0, 0, 0, 0, 7]
        file.descriptions = [f"{nm} nm" for nm in WAVELENGTHS]

    path = write_tiff(tmp_path / "a.tif", VALUES, nodata=VALUES[0, 0, 0], edit=add_tags)
    with rioxarray.open_rasterio(path, **options) as array:
        xr.testing.assert_identical(geohsi.open_scene(array), geohsi.open_scene(path))


def test_a_crs_in_the_attrs_of_a_dataset_is_used():
    coords = {"y": Y, "x": X, "wavelength": WAVELENGTHS}
    scene = geohsi.open_scene(xr.Dataset({"r": (list(coords), CUBE)}, coords, {"crs": CRS}))
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)


def test_two_dimensional_latitudes_are_a_swath():
    dims = ("latitude", "longitude", "wavelength")
    coords = dict.fromkeys(dims[:2], (dims[:2], CUBE[..., 0])) | {"wavelength": WAVELENGTHS}
    scene = geohsi.open_scene(xr.Dataset({"Rrs": (dims, CUBE)}, coords, {"crs": "EPSG:4326"}))
    np.testing.assert_array_equal(scene.spectra, VALUES)
    assert Grid.from_xarray(scene) == Grid((12, 17))


def write_netcdf(path, stored, attrs, coords=None, engine="h5netcdf", **others):
    variables = {"r": (("band", "y", "x"), stored, attrs)} | others
    xr.Dataset(variables, coords or {"y": Y, "x": X}).to_netcdf(path, engine=engine)
    return path


def open_in_every_way(path):
    """Yield the scene from the file, and from each way in which xarray can open it."""
    yield geohsi.open_scene(path, chunks=(5, 7))
    for options in ({}, {"mask_and_scale": False}, {"chunks": {}}):
        with xr.open_dataset(path, **options) as dataset:
            yield geohsi.open_scene(dataset)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize(
    ("attrs", "invalid"),
    [
        ({"valid_range": np.array([3, 900], "i2")}, [2, 901, -32767]),
        ({"valid_range": np.array([3, 900], "i2"), "scale_factor": np.float32(1e-4)}, [2, 901]),
        ({"valid_min": np.int16(3), "scale_factor": -0.1, "add_offset": 7.0}, [2, -32767]),
        ({"valid_max": np.int16(900), "_FillValue": np.int16(2)}, [2, 901]),
        ({"valid_range": np.array([0.03, 9.0]), "scale_factor": 0.01}, [2, 901]),
        ({"valid_range": np.array([3.0, 900.0]), "scale_factor": 1e-4}, [2, 901]),
        ({}, [-32767]),
        ({"scale_factor": 0.5}, [-32767]),
    ],
)
def test_invalid_and_unwritten_values_are_nodata(attrs, invalid, engine, tmp_path):
    stored = np.resize(np.array([2, 3, 50, 900, 901, 60, -32767], "i2"), VALUES.shape)
    invalid = invalid if "_FillValue" in attrs else [*invalid, -32767]
    expected = stored * np.float64(attrs.get("scale_factor", 1)) + attrs.get("add_offset", 0)
    expected[np.isin(stored, invalid)] = np.nan
    for scene in open_in_every_way(write_netcdf(tmp_path / "a.nc", stored, attrs, engine=engine)):
        np.testing.assert_allclose(scene.spectra, expected, rtol=1e-5)


def test_a_valid_range_is_applied_lazily():
    array = xr.DataArray(CUBE, dims=("y", "x", "band"), attrs={"valid_range": [0, 1000]}).chunk()
    array.encoding["dtype"] = CUBE.dtype  # as if read from a file
    with forbid_compute():
        scene = geohsi.open_scene(array)
    np.testing.assert_array_equal(scene.spectra, np.where(VALUES > 1000, np.nan, VALUES))


def test_a_range_of_packed_values_does_not_outlive_their_scale(tmp_path):
    attrs = {"valid_min": np.int16(50), "scale_factor": 1e-4}
    with xr.open_dataset(write_netcdf(tmp_path / "a.nc", VALUES + 50, attrs)) as dataset:
        doubled = (dataset.r * 2).assign_attrs(dataset.r.attrs)
    assert geohsi.open_scene(doubled).spectra.notnull().all()


CF_PARAMETERS = {k: v for k, v in pyproj.CRS(CRS).to_cf().items() if k != "crs_wkt"}


@pytest.mark.parametrize(
    ("attribute", "mapping", "unit"),
    [
        ("utm", CF_PARAMETERS, "m"),
        ("utm", CF_PARAMETERS, "km"),
        ("utm", {"epsg_code": "EPSG:32615"}, "m"),
        ("utm: x y", CF_PARAMETERS, "m"),
        ("wgs84: lat lon utm: x y", CF_PARAMETERS, "m"),
        ("utm: x y wgs84: lat lon", CF_PARAMETERS, "m"),
    ],
)
def test_every_form_of_grid_mapping_gives_the_same_grid(attribute, mapping, unit, tmp_path):
    size = 1000 if unit == "km" else 1
    coords = {dim: (dim, centres / size, {"units": unit}) for dim, centres in (("y", Y), ("x", X))}
    mappings = {"utm": ((), 0, mapping), "wgs84": ((), 0, pyproj.CRS(4326).to_cf())}
    path = write_netcdf(tmp_path / "a.nc", VALUES, {"grid_mapping": attribute}, coords, **mappings)
    for scene in open_in_every_way(path):
        assert scene.rio.crs.to_epsg() == 32615
        assert scene.rio.transform().almost_equals(TRANSFORM)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_wkt_with_a_degree_sign_is_read_in_any_encoding(encoding, tmp_path):
    path = write_netcdf(tmp_path / "a.nc", VALUES, {"grid_mapping": "crs"}, crs=((), 0))
    with h5py.File(path, "r+") as file:
        file["crs"].attrs["crs_wkt"] = np.bytes_(pyproj.CRS(32615).to_wkt().encode(encoding))
    assert [scene.rio.crs.to_epsg() for scene in open_in_every_way(path)] == [32615] * 4


@pytest.mark.parametrize("kind", ["unheard_of", "lambert_conformal_conic"])
def test_a_grid_mapping_that_gives_no_crs_is_refused(kind, tmp_path):
    crs = (), 0, {"grid_mapping_name": kind}
    with pytest.raises(geohsi.GeohsiError, match="grid mapping 'crs' of .*a.nc"):
        geohsi.open_scene(write_netcdf(tmp_path / "a.nc", VALUES, {"grid_mapping": "crs"}, crs=crs))


@pytest.mark.parametrize("name", ["band", "wavelength"])
@pytest.mark.parametrize(
    ("units", "values"),
    [("angstrom", np.multiply(WAVELENGTHS, 10)), ("cm-1", np.divide(1e7, WAVELENGTHS))],
)
def test_wavelengths_are_converted_to_nanometres(name, units, values, tmp_path):
    coords = {"y": Y, "x": X, name: ("band", values, {"units": units})}
    for scene in open_in_every_way(write_netcdf(tmp_path / "a.nc", VALUES, {}, coords)):
        np.testing.assert_allclose(scene.wavelength, WAVELENGTHS)
