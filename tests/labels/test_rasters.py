"""Opening labels from rasters and from ENVI ROI text."""

import numpy as np
import pytest
import scipy.io
from affine import Affine

import geohsi
from tests.helpers import TRANSFORM, make_pixels, make_raster, write_tiff
from tests.labels.helpers import SCENE, SHAPE

CODES = np.random.default_rng(0).choice([0, 10, 40, 300], SHAPE)

FILE_HEADER = "; ENVI Output of ROIs (4.8)\n; Number of ROIs: 2\n; File Dimension: 17 x 12\n;\n"
WATER_HEADER = "; ROI name: Water\n; ROI rgb value: {0, 0, 255}\n; ROI npts: 2\n"
GRASS_HEADER = "; ROI name: Dry grass\n; ROI rgb value: {0, 205, 0}\n; ROI npts: 1\n"
COLUMNS = ";   ID   X   Y   Lat   Lon\n"
POINTS = "  1  17   1  29.7  -95.3\n  2   2  12  29.7  -95.3\n", "  1   5   3  29.7  -95.3\n"
ROI = FILE_HEADER + WATER_HEADER + COLUMNS + POINTS[0] + "\n" + GRASS_HEADER + COLUMNS + POINTS[1]


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_codes_are_kept_and_zero_and_nodata_are_unlabelled(dtype, tmp_path):
    stored = CODES.astype(dtype)
    stored[0] = 255
    labels = geohsi.open_labels(write_tiff(tmp_path / "a.tif", stored, nodata=255), like=SCENE)
    np.testing.assert_array_equal(labels, np.where(stored == 255, 0, stored))
    assert (labels.dtype, labels.rio.nodata, labels.class_codes) == (np.uint16, 0, [10, 40, 300])
    assert labels.rio.crs == SCENE.rio.crs


def test_zero_as_a_class_survives_writing(tmp_path):
    labels = geohsi.open_labels(make_raster(CODES), like=SCENE, classes={0: "bare", 10: "wet"})
    np.testing.assert_array_equal(labels, np.where(CODES <= 10, CODES, 255))
    for write, name in ((geohsi.write_geotiff, "a.tif"), (geohsi.write_zarr, "a.zarr")):
        write(labels, tmp_path / name)
        assert geohsi.open_labels(tmp_path / name, like=SCENE).identical(labels)


def test_a_coarser_raster_is_upsampled(tmp_path):
    coarse = write_tiff(tmp_path / "a.tif", CODES.astype("i2"), TRANSFORM @ Affine.scale(2))
    expected = CODES.repeat(2, 0).repeat(2, 1)[:12, :17]
    np.testing.assert_array_equal(geohsi.open_labels(coarse, like=SCENE), expected)


def test_the_only_2d_array_of_a_matlab_file_is_read(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"gt": CODES, "cube": make_pixels().T})
    np.testing.assert_array_equal(geohsi.open_labels(tmp_path / "a.mat", like=SCENE), CODES)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (CODES + 0.25, "continuous"),
        (CODES - 1, r"unlabelled=\[0, -1\]"),
        (CODES * 0, "labels no pixel"),
        (make_pixels(), "5 bands"),
    ],
)
def test_a_raster_without_class_codes_is_refused(values, message, tmp_path):
    with pytest.raises(geohsi.GeohsiError, match=f"a.tif .*{message}"):
        geohsi.open_labels(write_tiff(tmp_path / "a.tif", values), like=SCENE)


@pytest.mark.parametrize(
    "text",
    [
        ROI,
        FILE_HEADER + WATER_HEADER + ";\n" + GRASS_HEADER + COLUMNS + "\n".join(POINTS),
        "\ufeffTraining areas\n" + ROI.replace("\n", "\r\n\r\n").replace("  ", "\t"),
        ROI.replace("ROI n", "roi N").replace(COLUMNS, ""),
        WATER_HEADER
        + GRASS_HEADER
        + "; File X, File Y, Map X, Map Y\n17, 1, 3.5, 4.5\n2, 12, 3.5, 4.5\n5, 3, 0, 0",
    ],
    ids=["blocks", "headers first", "windows", "case", "envi 5"],
)
def test_every_roi_layout_gives_the_same_labels(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    labels = geohsi.open_labels(tmp_path / "a.txt", like=SCENE)
    expected = np.zeros(SHAPE)
    expected[0, 16], expected[11, 1], expected[2, 4] = 1, 1, 2
    np.testing.assert_array_equal(labels, expected)
    assert labels.class_names == ["Water", "Dry grass"]
    assert labels.class_colors == ["#0000ff", "#00cd00"]


def test_the_classes_argument_selects_and_numbers_regions(tmp_path):
    (tmp_path / "a.txt").write_text(ROI)
    labels = geohsi.open_labels(tmp_path / "a.txt", like=SCENE, classes=["dry_grass"])
    assert (labels[2, 4], labels.sum(), labels.class_colors) == (1, 1, ["#00cd00"])
    with pytest.raises(geohsi.GeohsiError, match="no class Road. It has: Water, Dry grass"):
        geohsi.open_labels(tmp_path / "a.txt", like=SCENE, classes=["Road"])


def test_a_pixel_in_two_regions_is_unlabelled(tmp_path):
    (tmp_path / "a.txt").write_text(ROI.replace("5   3", "2  12"))
    with pytest.warns(geohsi.GeohsiWarning, match="1 pixels lie in two classes"):
        assert geohsi.open_labels(tmp_path / "a.txt", like=SCENE)[11, 1] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("17 x 12", "12 x 17", "12 pixels wide and 17 high"),
        ("5   3", "0   3", "X=0, Y=3 of 'Dry grass' lies outside"),
        ("npts: 2", "npts: 3", "'Water' has 2 points"),
        ("npts: 2", "npts: 1", "'Water' has 2 points"),
        ("5   3", "five   3", "Line 16"),
        ("0, 205, 0", "0, 305, 0", "three numbers from 0 to 255"),
        (ROI, "a,b,class\n1,2,3", "No line of .* names two columns"),
    ],
    ids=range(7),
)
def test_invalid_roi_text_raises_an_error_that_names_the_cause(old, new, message, tmp_path):
    (tmp_path / "a.txt").write_text(ROI.replace(old, new))
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.open_labels(tmp_path / "a.txt", like=SCENE)
