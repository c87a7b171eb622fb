"""Scenes and their LiDAR, from rasters and xarray objects."""

import numpy as np
import pytest
import rasterio
import rioxarray
import scipy.io
import xarray as xr
from affine import Affine
from rasterio.warp import calculate_default_transform, transform

import geohsi
from geohsi.core.provenance import Provenance
from geohsi.grid import Grid
from tests.helpers import (
    CRS,
    TRANSFORM,
    forbid_compute,
    make_pixels,
    make_raster,
    write_mat73,
    write_tiff,
)

VALUES = make_pixels()
MATLAB_CUBE = VALUES.transpose(1, 2, 0)


def test_geotiff_opens_lazily_with_its_tags(tmp_path):
    def add_tags(file):
        file.scales, file.offsets = [0.5] * 5, [10] * 5
        for band in file.indexes:
            file.update_tags(band, Wavelength=0.4 + band / 10, bbl=float(band != 2))

    values = VALUES.copy()
    values[1, 2, 3] = -1
    path = write_tiff(tmp_path / "a.tif", values, nodata=-1, edit=add_tags)
    with forbid_compute():
        scene = geohsi.open_scene(path, lidar=write_tiff(tmp_path / "b.tif", VALUES[0]), chunks=5)
    assert scene.spectra.dtype == scene.lidar.dtype == np.float32
    assert scene.spectra.chunks[0] == (5,)
    np.testing.assert_array_equal(scene.spectra, np.where(values < 0, np.nan, values * 0.5 + 10))
    np.testing.assert_array_equal(
        scene.spectra[::2, 7:1:-2, 3::4], scene.spectra.values[::2, 7:1:-2, 3::4]
    )
    np.testing.assert_allclose(scene.wavelength, [500, 600, 700, 800, 900])
    assert list(scene.good_band) == [True, False, True, True, True]
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)


@pytest.mark.parametrize(
    ("dtype", "stored", "declared"),
    [
        ("f4", -9999, None),
        ("f4", np.nan, np.nan),
        ("f4", -3.4028235e38, -3.4e38),
        ("f4", -0.1, -0.1),
        ("f8", -1.7e308, None),
        ("u4", 2**32 - 1, 2**32 - 1),
    ],
)
def test_nodata_is_found_in_the_files_own_type(dtype, stored, declared, tmp_path):
    values = VALUES.astype(dtype)
    values[0, 0, :2] = stored, 2**32 - 2
    scene = geohsi.open_scene(write_tiff(tmp_path / "a.tif", values, nodata=declared))
    assert np.argwhere(scene.spectra.isnull().values).tolist() == [[0, 0, 0]]


def test_an_internal_mask_is_nodata(tmp_path):
    valid = VALUES[0] > 1000
    scene = geohsi.open_scene(
        write_tiff(tmp_path / "a.tif", VALUES, edit=lambda f: f.write_mask(valid))
    )
    np.testing.assert_array_equal(scene.spectra.notnull().all("band"), valid)


def test_matlab_versions_give_equal_cubes(tmp_path):
    scipy.io.savemat(
        tmp_path / "5.mat", {"site": {"cube": MATLAB_CUBE, "dsm": VALUES[0]}, "nm": [1, 2]}
    )
    write_mat73(tmp_path / "7.MAT", site__cube=MATLAB_CUBE, site__dsm=VALUES[0])
    for name in ("5.mat", "7.MAT"):
        scene = geohsi.open_scene(tmp_path / name, lidar=tmp_path / name, chunks=(5, 4))
        np.testing.assert_array_equal(scene.spectra, VALUES)
        np.testing.assert_array_equal(scene.lidar, VALUES[:1])
        assert Grid.from_xarray(scene) == Grid((12, 17))


def test_several_matlab_arrays_are_listed(tmp_path):
    path = write_mat73(tmp_path / "a.mat", a=MATLAB_CUBE, s__b=MATLAB_CUBE[..., :2])
    with pytest.raises(geohsi.GeohsiError, match=r"a \(12 x 17 x 5\), s.b \(12 x 17 x 2\)"):
        geohsi.open_scene(path)
    np.testing.assert_array_equal(geohsi.open_scene(path, variable="s.b").spectra, VALUES[:2])


def test_xarray_dimensions_may_have_other_names_and_order():
    coords = {
        "lat": 40 + np.arange(12) / 100,
        "lon": np.arange(17) / 100,
        "wl": np.arange(1, 6) / 2,
    }
    array = xr.DataArray(VALUES.T, coords, ("lon", "lat", "wl")).rio.write_crs(4326)
    scene = geohsi.open_scene(array.to_dataset(name="radiance"))
    np.testing.assert_array_equal(scene.spectra, VALUES)
    assert list(scene.wavelength) == [500, 1000, 1500, 2000, 2500]
    assert scene.rio.crs == "EPSG:4326"
    assert scene.rio.transform().almost_equals(Affine(0.01, 0, -0.005, 0, 0.01, 39.995))


def test_a_crop_of_rioxarrays_rotated_raster_keeps_its_origin(tmp_path):
    rotated = TRANSFORM @ Affine.rotation(20)
    crop = rioxarray.open_rasterio(write_tiff(tmp_path / "a.tif", VALUES, rotated))[:, 2:, 3:]
    assert Grid.from_xarray(geohsi.open_scene(crop)).transform.almost_equals(
        rotated @ Affine.translation(3, 2)
    )


@pytest.mark.parametrize("orientation", [Affine.scale(1, -1), Affine.rotation(20)])
def test_south_up_and_rotated_grids_are_kept(orientation, tmp_path):
    path = write_tiff(tmp_path / "a.tif", VALUES, TRANSFORM @ orientation)
    flipped = TRANSFORM @ orientation @ Affine.translation(1e-9, 12) @ Affine.scale(1, -1)
    scene = geohsi.open_scene(path, lidar=write_tiff(tmp_path / "b.tif", VALUES[0, ::-1], flipped))
    np.testing.assert_array_equal(scene.spectra, VALUES)
    np.testing.assert_allclose(scene.lidar, VALUES[:1], rtol=1e-5)
    assert Grid.from_xarray(scene).transform.almost_equals(TRANSFORM @ orientation)


def test_lidar_of_another_extent_is_shifted(tmp_path):
    shifted = TRANSFORM @ Affine.translation(3 + 1e-9, -2)
    lidar = write_tiff(tmp_path / "dsm.tif", VALUES[0], shifted)
    scene = geohsi.open_scene(write_tiff(tmp_path / "a.tif", VALUES), lidar=lidar)
    np.testing.assert_array_equal(scene.lidar[0, :-2, 3:], VALUES[0, 2:, :-3])
    assert scene.lidar.notnull().sum() == 10 * 14


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326"])
def test_lidar_of_another_resolution_or_crs_is_warped(crs, tmp_path):
    bounds = (499_980, 4_099_950, 500_060, 4_100_020)
    fine, width, height = calculate_default_transform(CRS, crs, 80, 70, *bounds)
    xs, ys = fine @ np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
    eastings = np.reshape(transform(crs, CRS, xs.ravel(), ys.ravel())[0], xs.shape) - 500_000
    lidar = write_tiff(tmp_path / "dsm.tif", eastings, fine, crs)
    with forbid_compute():
        scene = geohsi.open_scene(write_tiff(tmp_path / "a.tif", VALUES), lidar=lidar)
    assert abs(scene.lidar - (scene.x - 500_000)).max(skipna=False) < 0.2


def test_warped_lidar_does_not_depend_on_chunks():
    scene = make_raster(make_pixels((1, 270, 300)))
    lidar = make_raster(make_pixels((2, 90, 100), "f4"), TRANSFORM @ Affine.scale(2.56))
    unchunked = geohsi.open_scene(scene, lidar=lidar.chunk()).lidar.values
    with forbid_compute():
        chunked = geohsi.open_scene(scene, lidar=lidar.chunk(y=33, x=10), chunks=100).lidar
    np.testing.assert_array_equal(chunked, unchunked)
    inside = scene[0, 2:225, 2:254]
    np.testing.assert_allclose(
        unchunked[:, 2:225, 2:254], lidar.interp(y=inside.y, x=inside.x), 1e-4
    )
    assert np.isnan(unchunked[:, :, 257:]).all()


def test_lidar_that_cannot_be_aligned_is_refused(tmp_path):
    scene = write_tiff(tmp_path / "a.tif", VALUES)
    far = write_tiff(tmp_path / "dsm.tif", VALUES[0], Affine.translation(412_034, 0) @ TRANSFORM)
    with pytest.raises(geohsi.GeohsiError, match="dsm.tif does not overlap .* 412.0 km east"):
        geohsi.open_scene(scene, lidar=far)
    with pytest.raises(geohsi.GeohsiError, match="17 x 12 pixels .* swapped"):
        geohsi.open_scene(scene, lidar=write_mat73(tmp_path / "dsm.mat", dsm=VALUES[0].T))


@pytest.mark.parametrize("name", ["a.tif", "a.mat", "a.img", "a.hdr", "a.zarr"])
@pytest.mark.parametrize("content", [None, b"", b"not a raster" * 30])
def test_missing_and_unreadable_files_are_named(name, content, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(geohsi.GeohsiError, match=name):
        geohsi.open_scene(tmp_path / name)


def test_a_truncated_tiff_is_named_and_nothing_is_written(tmp_path):
    path = write_tiff(tmp_path / "a.tif", make_pixels((3, 200, 300)))
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(geohsi.GeohsiError, match="a.tif cannot be read"):
        geohsi.write_zarr(geohsi.open_scene(path), tmp_path / "a.zarr")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["ang20160910t185702_2rdn_img", "prm20231110t071521_rdn_two_px"])
def test_real_envi_files_equal_gdals_reading(data, name):
    scene = geohsi.open_scene(data / "formats" / name)
    with rasterio.open(data / "formats" / name) as file:
        np.testing.assert_array_equal(scene.spectra, file.read(masked=True).filled(np.nan))
        assert scene.rio.crs == file.crs
    assert 350 < scene.wavelength[0] < 380


def test_a_scene_records_the_names_of_its_files(tmp_path):
    spectra = write_tiff(tmp_path / "casi.tif", make_pixels())
    scene = geohsi.open_scene(spectra, lidar=write_tiff(tmp_path / "dsm.tif", make_pixels()[0]))
    assert Provenance.from_sources(scene).inputs == ("casi.tif", "dsm.tif")
    assert Provenance.from_sources(geohsi.open_scene(tmp_path / "c*.tif")).inputs == ("casi.tif",)


def test_scale_and_offset_override_the_files_own(tmp_path):
    path = write_tiff(tmp_path / "a.tif", VALUES)
    scene = geohsi.open_scene(path, scale=0.5, offset=-1)
    np.testing.assert_array_equal(scene.spectra, VALUES / 2 - 1)
    with pytest.raises(geohsi.GeohsiError, match="cloud cannot be applied"):
        geohsi.open_scene(path, cloud="SCL", clear=4)
