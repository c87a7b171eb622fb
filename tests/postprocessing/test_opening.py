"""Every function that takes a map agrees on its classes and its missing pixels."""

import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pytest
import rioxarray
import shapely
import xarray as xr
from affine import Affine

import geohsi
from geohsi import GeohsiError
from geohsi.core.legend import Legend
from geohsi.postprocessing.classes import wrap_probabilities
from tests.helpers import CRS, TRANSFORM, make_raster, write_tiff

# Class 0 on the left, class 1 on the right, and one isolated pixel of each in the other.
BINARY = np.repeat([[0] * 6 + [1] * 4], 5, axis=0).astype("u1")
SPECKLED = BINARY.copy()
SPECKLED[2, [2, 8]] = 1, 0
GAP = np.zeros(BINARY.shape, bool)
GAP[1, 4] = True
EXTENT = geopandas.GeoSeries([shapely.box(*TRANSFORM @ (0, 5), *TRANSFORM @ (10, 0))], crs=CRS)


def make_cover(codes, names):
    return geohsi.with_legend(make_raster(codes), names)


def assert_classes(source, expected, tmp_path):
    """Check each function on a form of SPECKLED, which is `expected` with NaN where missing."""
    is_valid = ~np.isnan(expected)
    codes, counts = np.unique(expected[is_valid].astype(int), return_counts=True)
    table = geohsi.zonal_stats(source, EXTENT, holds="classes")
    areas = table[[f"area_ha_{code}" for code in codes]].iloc[0]
    assert list(areas * 1e4 / 4) == pytest.approx(list(counts))
    assert table.pixels.item() == is_valid.sum()

    sieved = geohsi.sieve(source, 2)
    np.testing.assert_array_equal(sieved != sieved.rio.nodata, is_valid)
    np.testing.assert_array_equal(sieved.values[is_valid], codes[BINARY][is_valid])

    geohsi.write_vector(source, tmp_path / "polygons.gpkg")
    polygons = geopandas.read_file(tmp_path / "polygons.gpkg")
    assert list(polygons.area.groupby(polygons.class_code).sum() / 4) == list(counts)

    ax = geohsi.plot_map(source)
    np.testing.assert_array_equal(ax.images[0].get_array()[..., 3], is_valid)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(map(str, codes))
    plt.close(ax.figure)


@pytest.mark.parametrize(("dtype", "code"), [("u1", 1), ("u1", 255), ("i2", 7), ("f4", 1)])
def test_zero_is_a_class_in_a_file_without_nodata(dtype, code, tmp_path):
    path = write_tiff(tmp_path / "map.tif", (SPECKLED * code).astype(dtype))
    assert_classes(path, SPECKLED * float(code), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("i2", -9999), ("i1", -128), ("i4", -1), ("u1", 255), ("f4", -3.4e38), ("f4", np.nan)],
)
@pytest.mark.parametrize("open_file", [str, rioxarray.open_rasterio])
def test_declared_nodata_of_any_sign_stays_missing(dtype, nodata, open_file, tmp_path):
    codes = np.where(GAP, nodata, SPECKLED.astype(float)).astype(dtype)
    path = write_tiff(tmp_path / "map.tif", codes, nodata=nodata)
    assert_classes(open_file(path), np.where(GAP, np.nan, SPECKLED), tmp_path)


def test_a_mask_band_marks_missing_pixels(tmp_path):
    path = write_tiff(tmp_path / "map.tif", SPECKLED * 255, edit=lambda file: file.write_mask(~GAP))
    assert_classes(path, np.where(GAP, np.nan, SPECKLED * 255), tmp_path)


def test_gaps_between_tiles_are_missing(tmp_path):
    west = write_tiff(tmp_path / "west.tif", SPECKLED[:, :4])
    east = write_tiff(tmp_path / "east.tif", SPECKLED[:, 5:], TRANSFORM @ Affine.translation(5, 0))
    assert_classes([west, east], np.where(np.arange(10) == 4, np.nan, SPECKLED), tmp_path)


MASKS = {
    "boolean": lambda cover: cover == 2,
    "integer": lambda cover: (cover == 2).astype("u1"),
    "lazy float": lambda cover: (cover.chunk(3) == 2) * 1.0,
    "shifted": lambda cover: cover - 1,
    "plain array": lambda cover: make_raster(cover.values - 1),
}


@pytest.mark.parametrize("make_mask", MASKS.values(), ids=MASKS)
def test_zero_is_a_class_in_a_mask_of_a_map(make_mask, tmp_path):
    mask = make_mask(make_cover(SPECKLED + 1, {1: "soil", 2: "water"}))
    assert_classes(mask, SPECKLED * 1.0, tmp_path)
    assert geohsi.zonal_stats(mask, EXTENT, holds="values")["mean"].item() == pytest.approx(0.4)
    report = geohsi.assess(mask, make_cover(BINARY, {0: "other", 1: "water"}), areas=True)
    assert report.counts.to_numpy().tolist() == [[29, 1], [1, 19]]
    assert report.overall_accuracy == pytest.approx(48 / 50)


@pytest.mark.parametrize("open_file", [rioxarray.open_rasterio, lambda path: geohsi.sieve(path, 1)])
@pytest.mark.parametrize("nodata", [0, -9999])
def test_a_mask_does_not_inherit_the_nodata_of_a_file(open_file, nodata, tmp_path):
    cover = open_file(write_tiff(tmp_path / "map.tif", (SPECKLED + 1).astype("i2"), nodata=nodata))
    assert_classes((cover == 2).astype("u1"), SPECKLED * 1.0, tmp_path)


@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_a_masked_map_keeps_its_nodata(fill_value, tmp_path):
    cover = make_cover(np.where(GAP, 0, SPECKLED + 1), {1: "soil", 2: "water"}).chunk(3)
    masked = cover.where(cover.y < cover.y[0], fill_value)
    is_missing = GAP | (np.arange(5) == 0)[:, None]
    assert_classes(masked, np.where(is_missing, np.nan, SPECKLED + 1), tmp_path)


def test_an_ambiguous_zero_is_refused():
    cover = make_cover(np.array([[1, 2, 3]]), {1: "soil", 2: "water", 3: "roof"})
    with pytest.raises(GeohsiError, match="nodata or a class.*with_legend"):
        geohsi.sieve(cover - 1, 2)


def test_an_undeclared_negative_nodata_is_refused():
    with pytest.raises(GeohsiError, match="holds -1, .* declare it as the nodata"):
        geohsi.zonal_stats(make_raster(BINARY.astype("i1") - 1), EXTENT)


def test_assess_counts_an_undeclared_zero_as_an_error():
    report = geohsi.assess(make_raster(BINARY), make_raster(np.ones_like(BINARY)))
    assert (report.overall_accuracy, report.unmapped) == (0.4, 0)


def test_the_sieve_keeps_the_dtype_of_a_file_without_nodata(tmp_path):
    sieved = geohsi.sieve(write_tiff(tmp_path / "map.tif", SPECKLED), 2)
    assert (sieved.dtype, sieved.rio.nodata) == (np.uint8, None)


def test_with_legend_applies_the_declared_nodata():
    cover = make_raster(np.array([[0, 1, -9999]], "i2")).rio.write_nodata(-9999)
    assert geohsi.with_legend(cover, {0: "soil", 1: "water"}).values.tolist() == [[0, 1, 255]]


SHARED_NAMES = {1: "Paved", 2: "paved", 3: "tree"}


def test_codes_with_one_name_are_one_class_of_a_map():
    cover = make_cover(np.repeat([[1] * 3 + [2] * 3 + [3] * 4], 5, axis=0), SHARED_NAMES)
    table = geohsi.zonal_stats(cover, EXTENT)
    assert (table.class_name.item(), table.class_share.item()) == ("Paved", pytest.approx(0.6))
    assert list(table.filter(like="area_ha_")) == ["area_ha_Paved", "area_ha_tree"]
    ax = geohsi.plot_map(cover)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["Paved", "tree"]
    plt.close(ax.figure)


def test_codes_with_one_name_add_up_their_probabilities():
    values = np.broadcast_to(np.float32([0.25, 0.35, 0.4])[:, None, None], (3, 5, 10))
    legend = Legend.from_codes(SHARED_NAMES, SHARED_NAMES)
    probabilities = wrap_probabilities(values, legend, make_raster(BINARY), 1)
    assert (geohsi.most_likely(probabilities) == 2).all()
    np.testing.assert_allclose(geohsi.uncertainty(probabilities, "margin"), 0.8, rtol=1e-6)
    row = geohsi.zonal_stats(probabilities, EXTENT).iloc[0]
    assert (row.class_name, row.probability) == ("Paved", pytest.approx(0.6))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_valid_range_applies_only_to_the_stored_values(dtype, tmp_path):
    stored = make_raster(np.where(GAP, 99, 3).astype(dtype)).assign_attrs(valid_range=[0, 10])
    stored.to_dataset(name="red").to_netcdf(tmp_path / "red.nc", engine="h5netcdf")
    red = xr.load_dataset(tmp_path / "red.nc", decode_coords="all").red
    assert geohsi.zonal_stats(red, EXTENT, holds="values")["max"].item() == 3
    difference = xr.Dataset({"difference": red.clip(max=3) - 5})
    assert geohsi.zonal_stats(difference, EXTENT, holds="values")["mean"].item() == -2
    assert (geohsi.open_scene(difference.expand_dims(band=2)).spectra == -2).all()


def test_an_inherited_scale_factor_is_refused():
    packed = make_raster(BINARY + 1).assign_attrs(scale_factor=1e-4)
    assert geohsi.zonal_stats(packed, EXTENT)["max"].item() == pytest.approx(2e-4)
    with pytest.raises(GeohsiError, match="inherited their scale_factor"):
        geohsi.zonal_stats(packed / packed, EXTENT)
