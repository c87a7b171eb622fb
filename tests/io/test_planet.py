"""PlanetScope deliveries."""

import shutil

import numpy as np
import pytest
import xarray as xr
from affine import Affine
from rasterio.warp import reproject, transform

import geohsi
from tests.helpers import BANDS, CRS, TRANSFORM, forbid_compute, make_pixels, write_tiff

SHAPE = (12, 17)
IMAGE = make_pixels((4, *SHAPE), "u2")
MAY_6, LATER, MAY_8 = "20230506_144131_41_241b", "20230506_150000_0f4e", "20230508_153426_92_2426"


def write_planet_scene(
    directory, scene_id, image=IMAGE, clear=True, *, product="_SR", grid=(TRANSFORM, CRS), udm2=None
):
    if clear is not None:
        udm2 = np.zeros((8, *image.shape[1:]), "u1") if udm2 is None else udm2
        udm2[0] = clear
        write_tiff(directory / f"{scene_id}_3B_udm2_clip.tif", udm2, *grid)
    return write_tiff(directory / f"{scene_id}_3B_AnalyticMS{product}_clip.tif", image, *grid)


def write_metadata(directory, scene_id, coefficient):
    bands = "".join(
        f"<ps:bandSpecificMetadata><ps:bandNumber>{n}</ps:bandNumber><ps:reflectanceCoefficient>"
        f"{n * coefficient}</ps:reflectanceCoefficient></ps:bandSpecificMetadata>"
        for n in range(1, 5)
    )
    path = directory / f"{scene_id}_3B_AnalyticMS_metadata_clip.xml"
    path.write_text(f'<ps:EarthObservation xmlns:ps="urn:ps">{bands}</ps:EarthObservation>')


def test_a_days_earliest_clear_pixel_wins(tmp_path):
    first = IMAGE.copy()
    first[2, 0, 0], first[0, 5, 5] = 0, 12_000
    write_planet_scene(tmp_path / "b" / "deep", MAY_6, first, clear=np.arange(17) < 9)
    write_planet_scene(tmp_path / "a", LATER, IMAGE + 1)
    write_planet_scene(tmp_path / "a", MAY_8, clear=False)
    write_metadata(tmp_path / "a", LATER, 2e-5)  # never applied to surface reflectance
    with forbid_compute():
        cube = geohsi.open_series(tmp_path)
    expected = np.where((np.arange(17) < 9) & first.all(axis=0), first, IMAGE + 1) / 10_000
    np.testing.assert_allclose(cube[0], expected, rtol=1e-6)
    assert cube[1].isnull().all()
    assert (cube.dims, cube.dtype, list(cube.band)) == (("time", "band", "y", "x"), "f4", BANDS)
    assert list(cube.time.dt.strftime("%F")) == ["2023-05-06", "2023-05-08"]
    assert (cube.rio.crs, cube.rio.transform()) == (CRS, TRANSFORM)


def test_a_zip_a_glob_and_a_list_equal_the_directory(tmp_path):
    images = [
        write_planet_scene(tmp_path / "order [1]", scene_id, clear=IMAGE[0] > 999)
        for scene_id in (MAY_6, MAY_8)
    ]
    (tmp_path / "order [1]" / f"._{images[0].name}").write_text("a resource fork")
    archive = shutil.make_archive(tmp_path / "order", "zip", tmp_path, "order [1]")
    expected = geohsi.open_series(tmp_path / "order [1]")
    for source in (archive, f"{tmp_path}/**/*_SR*.tif", images):
        xr.testing.assert_identical(geohsi.open_series(source), expected)


def test_eight_bands_are_matched_by_name(tmp_path):
    eight = make_pixels((8, *SHAPE), "u2")
    write_planet_scene(tmp_path, MAY_6, eight, product="_SR_8b_harmonized")
    assert geohsi.open_series(tmp_path).band[6] == "red_edge"
    write_planet_scene(tmp_path, MAY_8)
    expected = np.stack([eight[[1, 3, 5, 7]], IMAGE]) / 10_000
    np.testing.assert_allclose(geohsi.open_series(tmp_path), expected, rtol=1e-6)
    np.testing.assert_allclose(
        geohsi.open_series(tmp_path, bands=["NIR"]), expected[:, 3:], rtol=1e-6
    )


def test_radiance_becomes_reflectance_and_never_mixes(tmp_path):
    write_planet_scene(tmp_path, MAY_6, product="")
    with pytest.raises(geohsi.GeohsiError, match=f"{MAY_6}.* metadata XML"):
        geohsi.open_series(tmp_path)
    write_metadata(tmp_path, MAY_6, 2e-5)
    expected = (IMAGE.T * np.arange(1, 5) * 2e-5).T
    np.testing.assert_allclose(geohsi.open_series(tmp_path)[0], expected, rtol=1e-6)
    write_planet_scene(tmp_path, MAY_8)
    with pytest.raises(geohsi.GeohsiError, match=f"radiance .*{MAY_6}.* reflectance .*{MAY_8}"):
        geohsi.open_series(tmp_path)


def test_a_composite_needs_metadata_that_names_its_product(tmp_path):
    write_tiff(tmp_path / "a/2023-07-05_strip_662_composite.tif", IMAGE)
    write_tiff(tmp_path / "a/2023-07-05_strip_662_composite_udm2.tif", np.ones((8, *SHAPE), "u1"))
    with pytest.raises(geohsi.GeohsiError, match="scale=0.0001"):
        geohsi.open_series(tmp_path)
    (tmp_path / "a").rename(tmp_path / "farm_psscene_analytic_sr_udm2")
    np.testing.assert_allclose(geohsi.open_series(tmp_path)[0], IMAGE / 10_000, rtol=1e-6)


def test_footprints_join_and_a_selection_reads_only_its_files(tmp_path):
    write_planet_scene(tmp_path, MAY_6)
    east = write_planet_scene(tmp_path, LATER, grid=(TRANSFORM @ Affine.translation(20, -3), CRS))
    other_day = write_planet_scene(tmp_path, MAY_8)
    cube = geohsi.open_series(tmp_path, chunks=10)
    assert cube.shape == (2, 4, 15, 37)
    np.testing.assert_allclose(cube[0, :, :12, 20:], IMAGE / 10_000, rtol=1e-6)
    east.unlink()
    other_day.unlink()
    np.testing.assert_allclose(cube[0, :, 3:, :17], IMAGE / 10_000, rtol=1e-6)


@pytest.mark.parametrize("chunks", [None, 5])
def test_another_zone_is_warped_to_the_commonest(chunks, tmp_path):
    zone_18 = Affine(3, 0, 732_045, 0, -3, 4_714_095), "EPSG:32618"
    (x,), (y,) = transform(zone_18[1], "EPSG:32619", *np.c_[zone_18[0] @ (8.5, 6)].T)
    zone_19 = Affine(3, 0, x - 25.5, 0, -3, y + 18), "EPSG:32619"
    for scene_id, grid in ((MAY_6, zone_19), (MAY_8, zone_18), ("20230509_150000_0f4e", zone_18)):
        write_planet_scene(tmp_path, scene_id, grid=grid)
    cube = geohsi.open_series(tmp_path, chunks=chunks)
    assert (cube.rio.transform(), cube.rio.crs, cube.shape[2:]) == (*zone_18, SHAPE)
    expected, _ = reproject(
        IMAGE,
        np.zeros_like(IMAGE),
        src_transform=zone_19[0],
        src_crs=zone_19[1],
        dst_transform=zone_18[0],
        dst_crs=zone_18[1],
    )
    np.testing.assert_allclose(cube[0].fillna(0), expected / 10_000, rtol=1e-6)
    assert geohsi.open_series(tmp_path, like=cube[..., 2:5, 3:]).equals(cube[..., 2:5, 3:])


@pytest.mark.parametrize("chunks", [None, 4])
def test_min_confidence_and_buffer_mask_more_pixels(chunks, tmp_path):
    udm2, clear = np.full((8, *SHAPE), 90, "u1"), np.ones(SHAPE, bool)
    udm2[6, 0, 0], udm2[7, :, 16] = 40, 1
    clear[4, 8] = clear[:, 16] = False  # a cloud, and a column that was never imaged
    write_planet_scene(tmp_path, MAY_6, clear=clear, udm2=udm2)
    cube = geohsi.open_series(tmp_path, min_confidence=50, buffer=2, chunks=chunks)
    clear[0, 0] = clear[2:7, 6:11] = False
    np.testing.assert_array_equal(cube[0, 0].notnull(), clear)


def test_a_scene_without_a_mask_is_reported(tmp_path):
    write_planet_scene(tmp_path, MAY_6, clear=None)
    with pytest.warns(geohsi.GeohsiWarning, match=f"1 of 1 scenes have no UDM2.*{MAY_6}"):
        assert geohsi.open_series(tmp_path).notnull().all()


def test_errors_name_the_faulty_file(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(geohsi.GeohsiError, match=f"{tmp_path} holds no imagery"):
        geohsi.open_series(tmp_path)
    with pytest.raises(geohsi.GeohsiError, match="nowhere does not exist"):
        geohsi.open_series(tmp_path / "nowhere")
    image = write_planet_scene(tmp_path, MAY_6, udm2=np.zeros((8, 5, 5), "u1"))
    with pytest.raises(geohsi.GeohsiError, match="udm2_clip.tif .* does not fit its image"):
        geohsi.open_series(tmp_path).compute()
    write_planet_scene(tmp_path, MAY_6)
    for length in (900, 20):
        image.write_bytes(image.read_bytes()[:length])
        with pytest.raises(geohsi.GeohsiError, match=f"{image.name} cannot be read"):
            geohsi.open_series(tmp_path).compute()


def test_two_distant_sites_are_refused(tmp_path):
    write_planet_scene(tmp_path, MAY_6)
    write_planet_scene(tmp_path, MAY_8, grid=(TRANSFORM @ Affine.translation(60_000, 0), CRS))
    with pytest.raises(geohsi.GeohsiError, match="limit is 50,000"):
        geohsi.open_series(tmp_path)


def test_the_real_delivery_has_its_known_shape_and_clear_fraction(data):
    cube = geohsi.open_series(data / "planet-harv")
    assert cube.shape == (358, 4, 116, 106)
    assert float(cube.notnull().mean()) == pytest.approx(0.54, abs=0.005)
