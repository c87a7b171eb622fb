from functools import partial
from xml.etree import ElementTree

import dask
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from affine import Affine

import geohsi
from geohsi.grid import Grid
from geohsi.grid.tiling import map_tiles
from tests.helpers import (
    CRS,
    TRANSFORM,
    make_pixels,
    make_raster,
    make_seasonal_cube,
    make_striped_scene,
    write_tiff,
)

WRITERS = [(geohsi.write_geotiff, "out.tif"), (geohsi.write_zarr, "out.zarr")]


def test_a_class_map_is_a_cog_with_its_legend(tmp_path):
    codes = make_raster(np.random.default_rng(0).choice([0, 10, 200], (530, 700)))
    names = {10: "Forêt <dense> & co", 200: "=1+1"}
    cover = geohsi.open_labels(codes, like=codes, classes=names)
    geohsi.write_geotiff(cover.chunk(y=100, x=333), tmp_path / "cover.tif")
    with rasterio.open(tmp_path / "cover.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.crs, file.transform, file.nodata) == (CRS, TRANSFORM, 0)
        assert bytes(file.colormap(1)[200][:3]).hex() == cover.class_colors[1][1:]
        assert file.overviews(1) == [2, 4]
    for level in (0, 1):
        with rasterio.open(tmp_path / "cover.tif", overview_level=level) as overview:
            assert set(np.unique(overview.read())) <= {0, 10, 200}
    categories = list(ElementTree.parse(tmp_path / "cover.tif.aux.xml").iter("Category"))
    assert [categories[code].text for code in names] == list(names.values())
    assert geohsi.open_labels(tmp_path / "cover.tif", like=codes).identical(cover)


def test_overwriting_drops_the_old_class_names(tmp_path):
    _, labels = make_striped_scene()
    geohsi.write_geotiff(labels, tmp_path / "a.tif")
    geohsi.write_geotiff(
        make_raster(make_pixels((4, 5, 6), "u1")), tmp_path / "a.tif", overwrite=True
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]
    with rasterio.open(tmp_path / "a.tif") as file:
        assert {interpretation.name for interpretation in file.colorinterp} <= {"gray", "undefined"}


def test_array_derived_from_a_map_keeps_its_values(trained, tmp_path):
    scene, labels, model = trained
    probabilities = scene.hsi.probabilities(model).compute()
    for array in (probabilities, probabilities.max("label"), labels == 40):
        geohsi.write_geotiff(array, tmp_path / "a.tif", overwrite=True)
        np.testing.assert_array_equal(
            geohsi.open_scene(tmp_path / "a.tif").spectra.squeeze(), array
        )
    geohsi.write_zarr(probabilities, tmp_path / "a.zarr")
    stored = xr.open_zarr(tmp_path / "a.zarr", consolidated=False).probabilities
    assert geohsi.most_likely(stored).attrs == labels.attrs | {"window": 11}


@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize(
    "transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30), TRANSFORM @ Affine.scale(1, -1), None]
)
@pytest.mark.parametrize("crop", [(slice(None),) * 2, (slice(2, 3), slice(3, 15, 2))])
def test_write_then_read_is_the_identity(write, name, transform, crop, tmp_path):
    source = write_tiff(tmp_path / "in.tif", make_pixels(), transform, transform and CRS)
    scene = geohsi.open_scene(source).assign_coords(wavelength=("band", np.arange(401.0, 406)))
    spectra = scene.spectra.where(scene.spectra > 99)[:, *crop]
    write(spectra.transpose("x", "band", "y"), tmp_path / name)
    reopened = geohsi.open_scene(tmp_path / name)
    np.testing.assert_array_equal(reopened.spectra, spectra)
    np.testing.assert_array_equal(reopened.wavelength, scene.wavelength)
    if transform is None:
        assert Grid.from_xarray(reopened) == Grid(spectra.shape[1:])
    else:
        first_centre = transform @ ((crop[1].start or 0) + 0.5, (crop[0].start or 0) + 0.5)
        np.testing.assert_allclose(reopened.rio.transform() @ (0.5, 0.5), first_centre, rtol=1e-12)
        assert reopened.rio.crs == CRS


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_packed_integers_are_written_as_physical_values(write, name, tmp_path):
    stored = make_raster(make_pixels()).assign_attrs(
        _FillValue=make_pixels()[0, 0, 0], scale_factor=1e-4
    )
    write(stored, tmp_path / name)
    expected = stored.where(stored != stored[0, 0, 0].item()) / 10_000
    np.testing.assert_allclose(geohsi.open_scene(tmp_path / name).spectra, expected, rtol=1e-6)
    np.testing.assert_allclose(stored.hsi.pca(2), expected.drop_attrs().hsi.pca(2), atol=1e-4)


def test_a_store_replaces_its_own_source_and_ignores_inherited_encoding(tmp_path):
    scene, _ = make_striped_scene()
    scene.spectra.encoding = {"dtype": "int16", "chunks": (1, 2, 2)}
    geohsi.write_zarr(scene, tmp_path / "a.zarr")
    geohsi.write_zarr(
        geohsi.open_scene(tmp_path / "a.zarr") * 2, tmp_path / "a.zarr", overwrite=True
    )
    xr.testing.assert_equal(geohsi.open_scene(tmp_path / "a.zarr"), scene * 2)
    assert xr.open_zarr(tmp_path / "a.zarr", consolidated=False).spectra.rio.crs == CRS
    assert scene.spectra.attrs == {}


def test_long_series_is_stored_by_128_dates_and_read_by_tile(tmp_path):
    cube = make_seasonal_cube(n_dates=300, shape=(40, 70), step=2).chunk(time=1, x=50)
    geohsi.write_zarr(cube, tmp_path / "a.zarr")
    assert zarr.open_array(tmp_path / "a.zarr/reflectance").chunks == (100, 4, 32, 32)
    assert geohsi.open_series(tmp_path / "a.zarr").data.chunksize == (300, 4, 32, 32)
    xr.testing.assert_equal(geohsi.open_series(tmp_path / "a.zarr"), cube)


def test_a_cube_becomes_a_file_for_each_date_in_one_pass(tmp_path):
    cube, calls = make_seasonal_cube(n_dates=5), []
    lazy = cube.chunk(x=7)
    lazy.data = lazy.data.map_blocks(lambda b: calls.append(b.size) or b, meta=lazy.data._meta)
    geohsi.write_geotiff(lazy, tmp_path / "cube")
    assert sum(calls) == cube.size
    xr.testing.assert_equal(geohsi.open_series(tmp_path / "cube"), cube)


def test_a_dataset_becomes_a_file_for_each_variable(tmp_path):
    scene, _ = make_striped_scene()
    for _ in range(2):
        geohsi.write_geotiff(scene, tmp_path / "scene", overwrite=True)
    reopened = geohsi.open_scene(tmp_path / "scene/spectra.tif", lidar=tmp_path / "scene/lidar.tif")
    xr.testing.assert_allclose(reopened, scene)


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_unrelated_files_are_never_replaced(write, name, tmp_path):
    scene, labels = make_striped_scene()
    write(labels, tmp_path / name)
    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        write(labels, tmp_path / name)
    user_file = write_tiff(tmp_path / "originals" / "spectra.tif", make_pixels())
    with pytest.raises(geohsi.GeohsiError, match="will not replace"):
        write(scene, user_file.parent, overwrite=True)
    assert user_file.exists()
    with pytest.raises(geohsi.GeohsiError, match="will not replace"):
        write(scene, tmp_path, overwrite=True)  # it holds the map written above


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_a_failure_keeps_the_old_output(write, name, tmp_path):
    def raise_error(block):
        raise RuntimeError("simulated failure")

    scene, labels = make_striped_scene()
    write(labels, tmp_path / name)
    before, failing = set(tmp_path.iterdir()), labels.chunk()
    failing.data = failing.data.map_blocks(raise_error, meta=failing.data._meta)
    with pytest.raises(RuntimeError, match="simulated failure"):
        write(failing, tmp_path / name, overwrite=True)
    assert set(tmp_path.iterdir()) == before
    assert geohsi.open_labels(tmp_path / name, like=scene).equals(labels)


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_output_without_data_raises_a_warning(write, name, tmp_path):
    labels = make_striped_scene()[1]
    for empty in (labels.copy(data=0 * labels.values), make_seasonal_cube(3, cloud=1).chunk(x=5)):
        with pytest.warns(geohsi.GeohsiWarning, match="holds no data"):
            write(empty, tmp_path / str(empty.ndim) / name)
    write(labels == 7, tmp_path / name)  # zeros are data


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_writing_uses_the_configured_scheduler(write, name, tmp_path):
    calls = []

    def scheduler(graph, keys, **options):
        calls.append(len(keys))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=scheduler):
        write(make_raster(make_pixels()).chunk(), tmp_path / name)
    assert calls == [1]


@pytest.mark.parametrize("name", ["cover.gpkg", "cover.NC", "cover.png", "cover.csv"])
def test_a_suffix_of_another_format_is_refused(trained, name, tmp_path):
    _, labels, model = trained
    report = geohsi.assess(labels, labels)
    writers = [partial(write, labels) for write, _ in WRITERS]
    for write in (*writers, model.save, partial(geohsi.write_report, report)):
        with pytest.raises(geohsi.GeohsiError, match="under the suffix"):
            write(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_overwrite_removes_every_stale_sidecar(tmp_path):
    path = write_tiff(tmp_path / "a.tif", make_pixels())
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        file.write_mask(make_pixels()[0] > 2000)
    (tmp_path / "a.hdr").write_text("ENVI\nfile type = TIFF\nreflectance scale factor = 100")
    for name in ("a.tif.OVR", "a.tif.msk.ovr", "a.tif.vat.dbf", "a.tfw", "a.wld"):
        (tmp_path / name).write_text("2\n0\n0\n-2\n10\n20\n")
    geohsi.write_geotiff(make_raster(make_pixels(), None, None), path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


def test_overwrite_keeps_sidecars_of_other_files(tmp_path):
    names = {"a.img", "a.hdr", "a.png", "a.wld", "a.png.aux.xml", "a.2.tif.msk"}
    for name in names:
        (tmp_path / name).write_text("ENVI\nfile type = ENVI Standard")
    for _ in range(2):
        geohsi.write_geotiff(make_raster(make_pixels()), tmp_path / "a.tif", overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == names | {"a.tif"}


def test_failed_replacement_keeps_sidecars(tmp_path, monkeypatch):
    def refuse_replacement(*arguments, **options):
        raise PermissionError("The file is open in another program")

    path = write_tiff(tmp_path / "a.tif", make_pixels())
    (tmp_path / "a.tif.msk").write_text("mask")
    monkeypatch.setattr("geohsi.core.atomic._replace_target", refuse_replacement)
    with pytest.raises(geohsi.GeohsiError, match="another program"):
        geohsi.write_geotiff(make_raster(make_pixels()), path, overwrite=True)
    assert (tmp_path / "a.tif.msk").read_text() == "mask"


@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize("dtype", ["f2", ">f4", ">i2", "i1", "i8", "u8", "longdouble"])
def test_every_real_dtype_is_written(write, name, dtype, tmp_path):
    values = (make_pixels() % 100).astype(dtype)
    write(make_raster(values), tmp_path / name)
    np.testing.assert_array_equal(geohsi.open_scene(tmp_path / name).spectra, values)


def make_dates(unit="ns"):
    """Return a raster of times from 1942 on, with NaT in its first row."""
    seconds = (make_pixels()[0].astype("i8") * 600_001 - 9999 * 86_400).astype("datetime64[s]")
    seconds[0] = np.datetime64("NaT", "s")
    return make_raster(seconds.astype(f"datetime64[{unit}]")).rename("date")


@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_are_read_back_as_dates(write, name, unit, tmp_path):
    dates = make_dates(unit)
    write(dates.chunk(x=5), tmp_path / name)
    reopened = geohsi.open_scene(tmp_path / name, variable="date" if "zarr" in name else None)
    assert reopened.spectra.dtype == "datetime64[ns]"
    np.testing.assert_array_equal(reopened.spectra[0], dates)


def test_tiles_of_dates_are_mosaicked_and_resampled_as_dates(tmp_path):
    dates = make_dates()
    geohsi.write_geotiff(dates[:, :9], tmp_path / "a.tif")
    geohsi.write_geotiff(dates[:, 9:], tmp_path / "b.tif")
    finer = make_raster(np.zeros((24, 34)), TRANSFORM @ Affine.scale(0.5))
    reopened = geohsi.open_scene(tmp_path / "*.tif", like=finer).spectra[0]
    np.testing.assert_array_equal(reopened, dates.values.repeat(2, 0).repeat(2, 1))


def test_xarray_reads_dates_and_durations_from_a_store(tmp_path):
    dates = make_dates()
    dataset = xr.Dataset({"start": dates, "length": dates - np.datetime64("2000-01-01")})
    geohsi.write_zarr(dataset.chunk(x=5), tmp_path / "a.zarr")
    stored = xr.open_zarr(tmp_path / "a.zarr", consolidated=False, decode_coords="all")
    xr.testing.assert_equal(stored, dataset)


def test_geotiff_holds_durations_in_days(tmp_path):
    geohsi.write_geotiff(make_raster((make_pixels()).astype("timedelta64[h]")), tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.units[0] == "days"
        np.testing.assert_array_equal(file.read(), make_pixels() / 24)


@pytest.mark.parametrize("write", [geohsi.write_geotiff, geohsi.write_zarr])
def test_variables_that_share_tasks_compute_them_once(write, tmp_path):
    calls = []

    def record_call(tile):
        calls.append(tile.shape)
        return tile

    values = make_raster(make_pixels((3, 12, 17), "f4")).chunk(x=9)
    layers = map_tiles(record_call, values.data, tiles=values.chunks[1:], leading=(3,))
    dataset = values.copy(data=layers).assign_coords(band=["a", "b", "c"]).to_dataset("band")
    write(dataset, tmp_path / "result")
    assert sorted(calls) == [(3, 12, 8), (3, 12, 9)]
