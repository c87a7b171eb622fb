"""Damaged files, implausible headers, and unusual paths and shapes."""

import random
import warnings
import zipfile

import h5py
import numpy as np
import pytest
import rasterio

import geohsi
from tests.helpers import make_pixels, make_raster, write_tiff
from tests.io.files import VALUES, WRITERS, write_envi

SCENE = make_raster(VALUES)
XML_BOMB = (
    '<!DOCTYPE a [<!ENTITY e0 "0123456789">'
    + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    + "]><PAMDataset>&e10;</PAMDataset>"
)


def read_stored_values(path, **options):
    spectra = geohsi.open_scene(path, **options).spectra.values
    return spectra * (10_000 if path.suffix == ".h5" else 1)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.95])
def test_truncated_file_is_named_in_the_error(name, fraction, tmp_path):
    contents = WRITERS[name](path := tmp_path / name, VALUES).read_bytes()
    path.write_bytes(contents[: int(fraction * len(contents))])
    with pytest.raises(geohsi.GeohsiError, match=name):
        read_stored_values(path)


@pytest.mark.parametrize("name", ["tiles.tif", "v5.mat", "neon.h5"])
def test_damaged_compressed_file_is_named_in_the_error(name, tmp_path):
    contents = WRITERS[name](path := tmp_path / name, make_pixels((5, 100, 150))).read_bytes()
    path.write_bytes(contents[:50_000] + b"\xff" * 5000 + contents[55_000:])
    with pytest.raises(geohsi.GeohsiError, match=name):
        read_stored_values(path)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 17), (12, 1)])
def test_single_row_or_column_is_read_with_infinity_as_nodata(name, shape, tmp_path):
    values = make_pixels((5, *shape), "f4")
    values[:2, 0, 0] = np.inf, -np.inf
    actual = read_stored_values(WRITERS[name](tmp_path / name, values))
    np.testing.assert_allclose(actual, np.where(np.isinf(values), np.nan, values), rtol=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_read_only_directory_with_special_characters_is_read_and_unchanged(name, tmp_path):
    (directory := tmp_path / "高光谱 data [2024]").mkdir()
    path = WRITERS[name](directory / f"影像 [1] {name}", VALUES)
    directory.chmod(0o555)
    before = {file: file.stat().st_mtime_ns for file in (directory, *directory.iterdir())}
    for source in (path, directory / f"*{path.suffix}"):
        np.testing.assert_allclose(read_stored_values(source), VALUES, rtol=1e-6)
    assert {file: file.stat().st_mtime_ns for file in (directory, *directory.iterdir())} == before
    directory.chmod(0o755)


@pytest.mark.parametrize(
    ("band_count", "declared", "nodata", "missing_count"),
    [(10, None, None, 10), (9, None, None, 0), (10, -1, None, 0), (10, None, np.nan, 0)],
)
def test_zero_in_all_of_ten_bands_is_nodata_unless_declared_otherwise(
    band_count, declared, nodata, missing_count, tmp_path
):
    values = make_pixels((band_count, 12, 17))
    values[:, 0, 0] = values[1:, 0, 1] = 0
    actual = read_stored_values(
        write_tiff(tmp_path / "a.tif", values, nodata=declared), nodata=nodata
    )
    assert np.isnan(actual).sum() == np.isnan(actual[:, 0, 0]).sum() == missing_count


@pytest.mark.parametrize("lines", ["1e12", "0", "-12", "nan", "2.5", "{"])
@pytest.mark.usefixtures("resource_limits")
def test_envi_header_with_invalid_line_count_is_refused(lines, tmp_path):
    header = write_envi(tmp_path / "a.img", VALUES).with_suffix(".hdr")
    header.write_text(header.read_text() + f"lines = {lines}")
    with pytest.raises(geohsi.GeohsiError, match="a.hdr"):
        geohsi.open_scene(header)


@pytest.mark.parametrize("name", ["a.mat", "a.nc", "a.vrt"])
@pytest.mark.usefixtures("resource_limits")
def test_implausible_shape_is_refused(name, tmp_path):
    if name == "a.vrt":
        size = 'rasterXSize="2000000000" rasterYSize="2000000000"'
        (tmp_path / name).write_text(f"<VRTDataset {size}><VRTRasterBand/></VRTDataset>")
    else:
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("cube", (200, 10**6, 10**6), "f4", chunks=(1, 9, 9))
    with pytest.raises(geohsi.GeohsiError, match=f"{name} claims"):
        geohsi.open_scene(tmp_path / name)


@pytest.mark.usefixtures("resource_limits")
def test_xml_entity_expansion_is_refused(tmp_path):
    (tmp_path / "a.tif.aux.xml").write_text(XML_BOMB)
    write_tiff(tmp_path / "b.tif", VALUES).rename(tmp_path / "a.tif")
    with pytest.raises(geohsi.GeohsiError, match="a.tif.aux.xml cannot be read"):
        geohsi.open_scene(tmp_path / "a.tif")


def write_delivery_zip(directory, member, contents=b""):
    """Write a zip of one radiance scene and the file `member`."""
    image = write_tiff(directory / "20230506_150000_0f4e_3B_AnalyticMS.tif", VALUES[:4])
    with zipfile.ZipFile(
        directory / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        archive.write(image, image.name)
        archive.writestr(member, contents)
    return directory / "a.zip"


@pytest.mark.parametrize(
    ("member", "size", "message"),
    [
        ("../b.tif", 0, "outside"),
        ("/b.tif", 0, "outside"),
        ("20230506_150000_0f4e_3B_AnalyticMS_metadata.xml", 2**25 + 1, "too large for metadata"),
    ],
)
@pytest.mark.usefixtures("resource_limits")
def test_zip_with_path_traversal_or_oversized_metadata_is_refused(member, size, message, tmp_path):
    with pytest.raises(geohsi.GeohsiError, match=f"a.zip.*{message}"):
        geohsi.open_series(write_delivery_zip(tmp_path, member, b" " * size))


@pytest.mark.usefixtures("resource_limits")
def test_oversized_or_truncated_zip_is_refused(tmp_path):
    with zipfile.ZipFile(path := write_delivery_zip(tmp_path, "b.tif"), "a") as archive:
        archive.writestr("c.tif", b"")
        archive.getinfo("c.tif").file_size = 2**50
    with pytest.raises(geohsi.GeohsiError, match="a.zip claims"):
        geohsi.open_series(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(geohsi.GeohsiError, match="a.zip cannot be read"):
        geohsi.open_series(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.hdr", "samples=17\nlines=12\nbands=5\ndata type=2\nbbl={1,1,0,1,1}\nbyte order=0"),
        ("a.txt", "; ROI name: a\n; ROI rgb value: {0, 0, 9}\n; ROI npts: 2\n1 17 1\n2 2 12"),
        ("a.csv", "x,y,class\n500033.5,4099999.5,a\n500003.25,4099977,7"),
    ],
    ids=["envi", "roi", "csv"],
)
def test_corrupted_text_file_is_read_or_named_in_the_error(name, text, tmp_path):
    write_envi(tmp_path / "a.img", VALUES)
    rng, refusal_count = random.Random(0), 0
    for _ in range(60):
        start = rng.randrange(len(text))
        inserted = rng.choice(["", "\n", ",", '"', "{", "=", "-", "nan", "9" * 30, "\0", "é"])
        corrupted = text[:start] + inserted + text[start + rng.randrange(4) :]
        (path := tmp_path / name).write_text(corrupted, encoding="utf-8")
        try:
            with warnings.catch_warnings(action="ignore", category=geohsi.GeohsiWarning):
                is_scene = name == "a.hdr"
                actual = (
                    read_stored_values(path) if is_scene else geohsi.open_labels(path, like=SCENE)
                )
            assert actual.shape[-2:] == (12, 17)
        except geohsi.GeohsiError as error:
            refusal_count += "a." in str(error)
    assert 0 < refusal_count < 60


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_tiff_with_unordered_strips_is_read_and_its_truncation_detected(interleave, tmp_path):
    path, values = tmp_path / "a.tif", make_pixels((3, 400, 300))
    with rasterio.open(
        path, "w", "GTiff", 300, 400, 3, dtype="int16", interleave=interleave
    ) as file:
        for top in (200, 0):
            file.write(values[:, top : top + 200], window=((top, top + 200), (0, 300)))
    np.testing.assert_array_equal(geohsi.open_scene(path).spectra, values)
    path.write_bytes(path.read_bytes()[:540_000])
    with pytest.raises(geohsi.GeohsiError, match="a.tif cannot be read"):
        geohsi.open_scene(path).compute()
