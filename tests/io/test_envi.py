import gzip
import zipfile

import numpy as np
import pytest

import geohsi
from geohsi.io.files import File
from geohsi.io.formats.detection import read_raster
from tests.helpers import CRS, TRANSFORM, make_pixels, write_tiff

VALUES = make_pixels()
HEADER = "ENVI\nsamples = 17\nlines = 12\nbands = 5\ndata type = 2\n"
MAP_INFO = "map info = {UTM, 1, 1, 500000, 4100000, 2, 2, 15, North, WGS-84}\n"


def write_envi_pair(directory, header, content=None, data="a.img", name="a.hdr", encoding="utf-8"):
    (directory / data).write_bytes(VALUES.tobytes() if content is None else content)
    (directory / name).write_bytes(header.encode(encoding))
    return directory / name


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("interleave", "axes"), [("bsq", (0, 1, 2)), ("BIL", (1, 0, 2)), ("bip", (1, 2, 0))]
)
def test_every_interleave_and_byte_order_gives_the_same_cube(
    interleave, axes, byte_order, tmp_path
):
    header = (
        f"{HEADER}interleave = {interleave}\n"
        f"byte order = {int(byte_order == '>')}\nheader offset = 3"
    )
    path = write_envi_pair(
        tmp_path, header, b"abc" + VALUES.transpose(axes).astype(f"{byte_order}i2").tobytes()
    )
    np.testing.assert_array_equal(geohsi.open_scene(path, chunks=(5, 7)).spectra, VALUES)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("a", "a.hdr"),
        ("a.dat", "a.hdr"),
        ("a.raw", "a.hdr"),
        ("a.img", "a.img.hdr"),
        ("A.IMG", "A.HDR"),
    ],
)
def test_scene_opens_by_header_or_data_file(data, name, tmp_path):
    write_envi_pair(tmp_path, HEADER, data=data, name=name)
    for source_name in (data, name):
        np.testing.assert_array_equal(geohsi.open_scene(tmp_path / source_name).spectra, VALUES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_header_with_comments_long_lines_and_odd_spacing_is_parsed(encoding, tmp_path):
    header = (
        "ENVI\n; bands = 9\ndescription = {\n lines = 3, " + "x" * 11_000 + "}\nsensor type =\n"
        "Samples   = 17\n\nLINES=12\n  Bands = 5\nData  Type = 2\n"
        "wavelength units = µm\nwavelength =\n{0.4, 0.5,\n ; remark\n 0.6, 0.7, 0.8,}\n"
        "bbl = {1.0, 0.0, 1, 1, 1}\nreflectance scale factor = 1000\n"
        f"data gain values = {{1, 1, 2, 2, 2}}\ndata ignore value = {VALUES[0, 0, 0]}\n{MAP_INFO}"
    )
    scene = geohsi.open_scene(
        write_envi_pair(tmp_path, header.replace("\n", "\r\n"), encoding=encoding)
    )
    expected = np.where(VALUES[0, 0, 0] == VALUES, np.nan, (VALUES.T * [1, 1, 2, 2, 2]).T / 1000)
    np.testing.assert_allclose(scene.spectra, expected, rtol=1e-6)
    np.testing.assert_allclose(scene.wavelength, [400, 500, 600, 700, 800])
    assert list(scene.good_band) == [True, False, True, True, True]
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)


def test_tiff_takes_missing_metadata_from_its_header(tmp_path):
    write_tiff(tmp_path / "a.tif", VALUES, None, None, compress="lzw")
    names = (
        "band names = {" + ", ".join(f"Band {i} ({i}00.5 Nanometers)" for i in range(4, 9)) + "}"
    )
    (tmp_path / "a.hdr").write_text(f"{HEADER}file type = TIFF\n{MAP_INFO}{names}")
    for source_name in ("a.tif", "a.hdr"):
        scene = geohsi.open_scene(tmp_path / source_name)
        np.testing.assert_array_equal(scene.spectra, VALUES)
        assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)
        assert scene.wavelength[0] == 400.5


@pytest.mark.parametrize(
    ("header", "content", "message"),
    [
        (HEADER, VALUES.tobytes()[:-40], "calls for 2,040 bytes, and it has 2,000"),
        (HEADER, VALUES.astype("f4").tobytes(), "too long"),
        (HEADER.replace("lines", "rows"), None, "lacks lines"),
        (HEADER + "wavelength = {1, 2}", None, "5 bands, but lists 2 wavelength"),
        (HEADER + "bbl = {yes}", None, "'bbl' in .*a.hdr"),
        (HEADER.replace("type = 2", "type = 6"), None, "data type 6"),
        (HEADER + "file compression = 2", None, "file compression 2"),
        (HEADER + "file compression = 1", None, "a.img cannot be read: Not a gzip"),
        (HEADER + "file compression = 1", gzip.compress(VALUES.tobytes())[:-40], "a.img cannot"),
        (HEADER + "major frame offsets = {8}", None, "two numbers of bytes"),
        (HEADER + "minor frame offsets = {2, 0}", None, "calls for 2,160 bytes"),
    ],
    ids=range(11),
)
def test_invalid_header_or_size_raises_a_specific_error(header, content, message, tmp_path):
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.open_scene(write_envi_pair(tmp_path, header, content))


@pytest.mark.parametrize("container", ["plain", "gzip", "zip"])
@pytest.mark.parametrize(
    ("interleave", "axes"), [("bsq", (0, 1, 2)), ("bil", (1, 0, 2)), ("bip", (1, 2, 0))]
)
def test_frame_offsets_are_skipped_in_any_container(interleave, axes, container, tmp_path):
    content = b"head" + b"".join(
        b"major" + b"".join(b"<" + run.tobytes() + b">>" for run in frame) + b"end"
        for frame in VALUES.transpose(axes).astype(">i2")
    )
    header = (
        f"{HEADER}interleave = {interleave}\nbyte order = 1\nheader offset = 4\n"
        "major frame offsets = {5, 3}\nminor frame offsets = {1, 2}\n"
        f"file compression = {int(container == 'gzip')}"
    )
    file = File(
        write_envi_pair(
            tmp_path, header, gzip.compress(content) if container == "gzip" else content
        )
    )
    if container == "zip":
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("in/a.hdr", header)
            archive.writestr("in/a.img", content)
        file = File(tmp_path / "a.zip", "in/a.hdr")
    raster = read_raster((file, "a"), None, (3,))
    np.testing.assert_array_equal(raster.to_dask((5, 7)), VALUES)
    for key in np.s_[[4, 1], 3:9, 2:5], np.s_[::2, 9:1:-3, 1::4], np.s_[:, :0, :]:
        np.testing.assert_array_equal(raster.pixels[key], VALUES[key])


def test_reflectance_gains_replace_those_for_radiance(tmp_path):
    header = (
        f"{HEADER}data gain values = {{9, 9, 9, 9, 9}}\ndata offset values = {{9, 9, 9, 9, 9}}\n"
        "data reflectance gain values = {1, 2, 3, 4, 5}\n"
        "data reflectance offset values = {0, 0, 0, 0, -1}"
    )
    expected = (VALUES.T * np.arange(1, 6) - [0, 0, 0, 0, 1]).T
    np.testing.assert_array_equal(
        geohsi.open_scene(write_envi_pair(tmp_path, header)).spectra, expected
    )


@pytest.mark.parametrize(
    ("units", "value", "expected"),
    [
        ("Angstroms", 6000, 600),
        ("Nanometers", 90, 90),
        ("Micrometers", 160, 160_000),
        ("microns", 0.5, 500),
        ("Millimeters", 0.0005, 500),
        ("Centimeters", 0.001, 10_000),
        ("Meters", 5e-7, 500),
        ("Wavenumber", 1000, 10_000),
        ("GHz", 299_792.458, 1000),
        ("Unknown", 0.5, 500),
    ],
)
def test_declared_wavelength_units_override_the_magnitude(units, value, expected, tmp_path):
    header = f"{HEADER}wavelength units = {units}\nwavelength = {{{f'{value},' * 5}}}"
    np.testing.assert_allclose(
        geohsi.open_scene(write_envi_pair(tmp_path, header)).wavelength, expected
    )
