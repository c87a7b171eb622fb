"""EnMAP, EMIT and PRISMA products, in their distributors' layouts."""

import pickle
import shutil
import tarfile

import h5netcdf
import h5py
import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.crs import CRS

import geohsi
from geohsi import GeohsiError, GeohsiWarning
from geohsi.core.fingerprint import is_reproducible
from geohsi.io.files import File
from tests.helpers import forbid_compute, make_pixels, write_tiff

UTM = Affine(30, 0, 600_000, 0, -30, 5_300_010)
DEGREES = Affine(0.0005, 0, -116, 0, -0.0005, 33)
ENMAP = "ENMAP01-____{}-DT0000001234_20230601T102020Z_00{}_V010402_20230603T201930Z"
ENMAP_NM = [420.0, 985.0, 905.0, 1350.0, 2400.0]
EMIT = "EMIT_L2A_{}_20230601T102020_2315207_00{}.nc"
EMIT_NM = [400.0, 800.0, 1400.0, 1600.0, 2200.0]
PRISMA = "PRS_L2D_STD_20230601102020_20230601102024_000{}.he5"
PRISMA_NM = [410.0, 700.0, 940.0, 970.0, 1600.0, 2400.0]


def write_enmap(directory, tile=0, ending=".TIF", level="L2A", background=-32768):
    stem = directory / ENMAP.format(level, tile)
    transform = UTM @ Affine.translation(17 * tile, 0)
    stored = make_pixels(seed=tile)
    stored[:, 0, :3], stored[:, 11, 16], stored[3] = background, -32768, background
    gain, offset = np.arange(1, 6) * 1e-4, np.arange(5) * 0.01
    expected = stored * gain[:, None, None] + offset[:, None, None]
    expected[np.isin(stored, (background, -32768))] = np.nan
    layers = {"CLOUD": 1, "CLOUDSHADOW": 1, "CIRRUS": 2, "SNOW": 1}
    for row, (layer, code) in enumerate(layers.items(), 2):
        flags = np.zeros((12, 17), "uint8")
        flags[row, 4:9] = code
        name = f"{stem.name}-QL_QUALITY_{layer}{ending if 'COG' in ending else '.TIF'}"
        write_tiff(directory / name, flags, transform, "EPSG:32632")
    expected[:, 2:5, 4:9] = np.nan

    formats = {".JP2": {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}}
    formats |= {
        f".{interleave}": {"driver": "ENVI", "interleave": interleave}
        for interleave in ("BSQ", "BIL", "BIP")
    }
    profile = formats.get(ending, {"driver": "GTiff"}) | {
        "crs": "EPSG:32632",
        "transform": transform,
    }
    image = f"{stem}-SPECTRAL_IMAGE{ending}"
    with rasterio.open(image, "w", width=17, height=12, count=5, dtype="int16", **profile) as file:
        file.write(stored)
    for header in directory.glob("*.hdr"):
        header.rename(header.with_suffix(".HDR"))
    bands = "".join(
        f"<bandID><wavelengthCenterOfBand>{nm}</wavelengthCenterOfBand>"
        f"<GainOfBand>{a}</GainOfBand><OffsetOfBand>{b}</OffsetOfBand></bandID>"
        for nm, a, b in zip(ENMAP_NM, gain, offset, strict=True)
    )
    statistics = "".join(
        f"<bandID><stdDeviation>{s}</stdDeviation></bandID>" for s in (1, 1, 1, 0, 1)
    )
    (directory / f"{stem.name}-METADATA.XML").write_text(
        f"<level_X><base><level>{level}</level></base><specific><backgroundValue>{background}"
        f"</backgroundValue><bandCharacterisation>{bands}</bandCharacterisation></specific>"
        f"<product><bandStatistics>{statistics}</bandStatistics></product></level_X>"
    )
    return expected


def write_emit(directory, tile=0, mask="MASK_001"):
    """The swath is 70 x 9, and lies obliquely on a map of 12 x 17."""
    swath = make_pixels((70, 9, 5), "f4", tile) / 1e4
    swath[..., 2], swath[6, 2] = -0.01, -9999
    flags = np.zeros((70, 9, 4), "f4")
    flags[11, :, 0], flags[:, 5, 1], flags[..., 2], flags[..., 3] = 1, 1, 1, 0.2
    rows, columns = np.mgrid[:12, :17]
    lines, samples = 4 * columns + rows, rows - columns // 3 + 1
    outside = (lines < 1) | (lines > 70) | (samples < 1) | (samples > 9)
    lines[outside] = samples[outside] = 0
    expected = np.full((5, 12, 17), np.nan)
    for y, x in np.argwhere(~outside):
        index = lines[y, x] - 1, samples[y, x] - 1
        if not flags[index][:2].any():
            expected[:, y, x] = np.where(swath[index] < 0, np.nan, swath[index])

    directory.mkdir(exist_ok=True)
    parts = {"RFL_001": "reflectance", "RFLUNCERT_001": "reflectance_uncertainty", mask: "mask"}
    for part, name in parts.items():
        values = flags if name == "mask" else swath
        with h5netcdf.File(directory / EMIT.format(part, tile), "w") as file:
            dims = ("downtrack", "crosstrack", "bands")
            file.dimensions = dict(zip(dims, values.shape, strict=True)) | {"y": 12, "x": 17}
            file.attrs["geotransform"] = (DEGREES @ Affine.translation(17 * tile, 0)).to_gdal()
            file.attrs["spatial_ref"] = np.bytes_(CRS.from_epsg(4326).wkt)
            file.create_variable(name, dims, data=values, fillvalue=-9999)
            file.create_variable("location/glt_y", ("y", "x"), data=lines.astype("i4"))
            file.create_variable("location/glt_x", ("y", "x"), data=samples.astype("i4"))
            bands = file.create_group("sensor_band_parameters")
            if name == "mask":
                names = np.array(["Cloud flag", "Cirrus Flag", "Water flag", "AOD550"], object)
                bands.create_variable("mask_bands", dims[2:], h5py.string_dtype(), names)
            else:
                bands.create_variable("wavelengths", dims[2:], data=np.float32(EMIT_NM))
                bands.create_variable("good_wavelengths", dims[2:], data=np.uint8([1, 1, 0, 1, 1]))
    return expected


def write_prisma(directory, tile=0):
    vnir, swir = (
        make_pixels((4, 12, 17), "u2", tile) * 13,
        make_pixels((5, 12, 17), "u2", tile + 9) * 13,
    )
    vnir[0] = swir[3:] = vnir[:, 0, :3] = swir[:, 0, :4] = vnir[2, 5, 5] = 0
    visible, infrared = 0.01 + vnir / 65535 * 0.79, 0.02 + swir / 65535 * 0.48
    visible[:, 0, :3] = infrared[:, 0, :4] = np.nan
    directory.mkdir(exist_ok=True)
    with h5py.File(directory / PRISMA.format(tile), "w") as file:
        fields = file.create_group("HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields")
        fields["VNIR_Cube"], fields["SWIR_Cube"] = vnir.swapaxes(0, 1), swir.swapaxes(0, 1)
        west = 600_015 + 510 * tile
        numbers = {
            "List_Cw_Vnir": [0, 970, 700, 410],
            "List_Cw_Swir": [2400, 1600, 940, 0, 0],
            "L2ScaleVnirMin": 0.01,
            "L2ScaleVnirMax": 0.8,
            "L2ScaleSwirMin": 0.02,
            "L2ScaleSwirMax": 0.5,
            "Product_ULcorner_easting": west,
            "Product_ULcorner_northing": 5_299_995,
            "Product_LRcorner_easting": west + 16 * 30 - 0.25,
            "Product_LRcorner_northing": 5_299_995 - 11 * 30,
        }
        file.attrs.update({name: np.float32(value) for name, value in numbers.items()})
        file.attrs.update(Epsg_Code=np.uint32(32632), List_Cw_Vnir_Flags=np.uint8([0, 1, 1, 1]))
    return np.array([visible[3], visible[2], infrared[2], visible[1], infrared[1], infrared[0]])


PRODUCTS = {
    "enmap": (write_enmap, "*SPECTRAL_IMAGE.TIF", ENMAP_NM, UTM, 32632),
    "emit": (write_emit, "*_RFL_*.nc", EMIT_NM, DEGREES, 4326),
    "prisma": (write_prisma, "*.he5", PRISMA_NM, UTM, 32632),
}
every_product = pytest.mark.parametrize("product", PRODUCTS)


def find_only_file(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


def pack_archive(directory, kind):
    if kind == "zip":
        return shutil.make_archive(directory, kind, directory.parent, directory.name)
    with tarfile.open(directory.with_suffix(".tar"), "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(directory, directory.name)
    return archive.name


def assert_spectra_equal(scene, expected):
    np.testing.assert_allclose(scene.spectra, expected, atol=1e-6)


@every_product
@pytest.mark.parametrize("source_kind", ["directory", "zip", "tar", "image", "every file"])
def test_a_product_opens_however_it_is_named(product, source_kind, tmp_path):
    write, image, wavelength, transform, epsg = PRODUCTS[product]
    expected = write(directory := tmp_path / "order")
    sources = {
        "directory": directory,
        "image": find_only_file(directory, image),
        "every file": [*directory.iterdir()],
    }
    source = sources.get(source_kind) or pack_archive(directory, source_kind)
    with forbid_compute():
        scene = geohsi.open_scene(source)
    assert_spectra_equal(pickle.loads(pickle.dumps(scene)), expected)
    assert list(scene.wavelength) == wavelength
    assert scene.rio.crs.to_epsg() == epsg
    assert scene.rio.transform().almost_equals(transform, 1e-9)
    empty = np.isnan(expected).all(axis=(1, 2))
    assert np.all(scene.coords.get("good_band", True) == ~empty)


@every_product
@pytest.mark.parametrize("chunks", [-1, 3, (1, 17), (7, 2)])
def test_any_chunks_give_the_same_spectra(product, chunks, tmp_path):
    expected = PRODUCTS[product][0](tmp_path)
    scene = geohsi.open_scene(tmp_path, chunks=chunks)
    assert_spectra_equal(scene, expected)
    assert_spectra_equal(scene.isel(band=[4, 1], x=slice(3, 14, 2)), expected[[4, 1], :, 3:14:2])


@every_product
def test_several_products_are_a_mosaic(product, tmp_path):
    write, image, *_ = PRODUCTS[product]
    expected = np.concatenate([write(tmp_path, tile) for tile in (0, 1)], axis=2)
    for source in (tmp_path, tmp_path / image, sorted(tmp_path.glob(image))):
        assert_spectra_equal(geohsi.open_scene(source, chunks=7), expected)


@pytest.mark.parametrize(
    ("product", "part"),
    [("enmap", "*.XML"), ("enmap", "*CIRRUS.TIF"), ("emit", "*MASK*"), ("prisma", "*.he5")],
)
def test_the_dask_name_changes_with_every_file_that_is_read(product, part, tmp_path):
    PRODUCTS[product][0](tmp_path)
    before = geohsi.open_scene(tmp_path).spectra.data
    assert before.name == geohsi.open_scene(tmp_path).spectra.data.name
    assert is_reproducible(dict(before.dask))
    with find_only_file(tmp_path, part).open("ab") as file:
        file.write(b"\n")
    assert before.name != geohsi.open_scene(tmp_path).spectra.data.name
    assert not is_reproducible(dict(before.dask))


@pytest.mark.parametrize(
    ("product", "part"), [("enmap", "*.XML"), ("enmap", "*IMAGE.TIF"), ("emit", "*_RFL_*")]
)
def test_files_are_found_where_directories_cannot_be_listed(product, part, tmp_path, monkeypatch):
    expected = PRODUCTS[product][0](tmp_path)
    monkeypatch.setattr(File, "list_siblings", lambda file: [])
    assert_spectra_equal(geohsi.open_scene(find_only_file(tmp_path, part)), expected)


@every_product
def test_a_damaged_product_among_others_is_an_error(product, tmp_path):
    write, image, *_ = PRODUCTS[product]
    write(tmp_path)
    (damaged := find_only_file(tmp_path, image)).write_bytes(b"")
    write(tmp_path, 1)
    with pytest.raises(GeohsiError, match=damaged.name):
        geohsi.open_scene(tmp_path)


@pytest.mark.parametrize("ending", ["_COG.TIF", "_COG.tiff", ".JP2", ".BSQ", ".BIL", ".BIP"])
def test_enmap_opens_in_each_file_format(ending, tmp_path):
    expected = write_enmap(directory := tmp_path / "order", ending=ending)
    for source in (find_only_file(directory, "*METADATA.XML"), pack_archive(directory, "zip")):
        assert_spectra_equal(scene := geohsi.open_scene(source), expected)
        assert (scene.rio.crs.to_epsg(), scene.rio.transform()) == (32632, UTM)


def test_enmap_masks_the_background_value_of_its_metadata(tmp_path):
    expected = write_enmap(tmp_path, background=0)
    assert_spectra_equal(geohsi.open_scene(tmp_path), expected)


@pytest.mark.parametrize("level", ["L1B", "L1C"])
def test_enmap_radiance_is_refused(level, tmp_path):
    write_enmap(tmp_path, level=level)
    with pytest.raises(GeohsiError, match=f"{level} product, which is not reflectance"):
        geohsi.open_scene(find_only_file(tmp_path, "*IMAGE.TIF"))


def test_enmap_reports_missing_and_mismatched_files(tmp_path):
    write_enmap(tmp_path)
    image, xml = find_only_file(tmp_path, "*IMAGE.TIF"), find_only_file(tmp_path, "*.XML")
    find_only_file(tmp_path, "*CLOUD.TIF").unlink()
    find_only_file(tmp_path, "*CIRRUS.TIF").write_bytes(b"")
    with pytest.warns(GeohsiWarning, match="lacks QL_QUALITY_CLOUD, QL_QUALITY_CIRRUS"):
        spectra = geohsi.open_scene(tmp_path).spectra
    assert list(spectra[0, 2:5, 4].isnull()) == [False, True, False]

    write_tiff(image, stored := make_pixels((4, 12, 17)))
    with pytest.raises(GeohsiError, match="5 values of wavelengthCenterOfBand for 4 bands"):
        geohsi.open_scene(tmp_path)
    image_without_metadata = image.rename(tmp_path / image.name.replace("_000_", "_007_"))
    with pytest.raises(GeohsiError, match="has no SPECTRAL_IMAGE"):
        geohsi.open_scene(xml)
    assert_spectra_equal(geohsi.open_scene(image_without_metadata), stored)


@pytest.mark.parametrize("can_list", [True, False])
def test_emit_pairs_the_latest_mask_by_timestamp(can_list, tmp_path, monkeypatch):
    expected = write_emit(tmp_path)
    old_mask = find_only_file(tmp_path, "*MASK*")
    shutil.copy(old_mask, tmp_path / "EMIT_L2A_MASK_003_20230601T102020.nc")
    old_mask.write_bytes(b"")
    (tmp_path / "EMIT_L2A_MASK_004_20230601T102032.nc").write_bytes(b"")
    if not can_list:
        monkeypatch.setattr(File, "list_siblings", lambda file: [])
    assert_spectra_equal(geohsi.open_scene(find_only_file(tmp_path, "*_RFL_*")), expected)


@pytest.mark.parametrize("flag_name", ["SpecTf-Cloud Flag", "Spacecraft Flag"])
def test_emit_flags_are_found_by_name(flag_name, tmp_path):
    expected = write_emit(tmp_path)
    with h5py.File(find_only_file(tmp_path, "*MASK*"), "r+") as file:
        names = ["Cloud Flag", flag_name, "Water Flag", "SpecTf-Cloud Probability"]
        file["sensor_band_parameters/mask_bands"][:] = names
    assert_spectra_equal(geohsi.open_scene(tmp_path), expected)


def test_renamed_emit_is_orthorectified_but_not_masked(tmp_path):
    expected = write_emit(tmp_path)
    path = find_only_file(tmp_path, "*_RFL_*").rename(tmp_path / "desert.nc")
    with pytest.warns(GeohsiWarning, match="No EMIT_L2A_MASK .* desert.nc"):
        spectra = geohsi.open_scene(path).spectra.to_numpy()
    clear = np.isfinite(expected)
    np.testing.assert_array_equal(spectra[clear], expected[clear])
    assert np.isfinite(spectra).sum() > clear.sum()
    assert geohsi.open_scene(path, variable="reflectance").spectra.shape == (5, 70, 9)


def test_emit_with_an_inconsistent_lookup_table_or_mask_is_refused(tmp_path):
    write_emit(tmp_path)
    with h5py.File(find_only_file(tmp_path, "*_RFL_*"), "r+") as file:
        file["location/glt_x"][3, 3] = 10
    with pytest.raises(GeohsiError, match="points outside its swath"):
        geohsi.open_scene(tmp_path).compute()
    with h5py.File(find_only_file(tmp_path, "*MASK*"), "w") as file:
        file["mask"] = np.zeros((9, 70, 8))
    with pytest.raises(GeohsiError, match=r"\(9, 70\) pixels, and its swath \(70, 9\)"):
        geohsi.open_scene(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Product_LRcorner_easting", 700_000, "corners do not span 12 x 17"),
        ("List_Cw_Swir", [2400, 1600], "2 wavelengths for 5 Swir bands"),
        ("Epsg_Code", 1, "cannot be read"),
    ],
)
def test_prisma_with_inconsistent_attributes_is_refused(name, value, message, tmp_path):
    write_prisma(tmp_path)
    with h5py.File(find_only_file(tmp_path, "*.he5"), "r+") as file:
        file.attrs[name] = value
    with pytest.raises(GeohsiError, match=message):
        geohsi.open_scene(tmp_path)
