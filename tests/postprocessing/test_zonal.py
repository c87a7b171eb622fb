import geopandas
import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import geohsi
from geohsi import GeohsiError, GeohsiWarning, zonal_stats
from geohsi.core.legend import Legend
from geohsi.core.values import build_value_array
from geohsi.grid import Grid
from geohsi.postprocessing import zonal_statistics as zonal
from geohsi.postprocessing.classes import wrap_probabilities
from tests.helpers import CRS, TRANSFORM, make_raster, make_seasonal_cube, write_tiff

SHAPE = (30, 44)
NAMES = {10: "water", 40: "road", 300: "roof"}
AREA_COLUMNS = [f"area_ha_{name}" for name in NAMES.values()]
PIXEL_HECTARES = 4 / 1e4


def make_features(geometries, transform=TRANSFORM, **columns):
    """Return a GeoDataFrame of geometries that are given in pixel coordinates."""
    series = geopandas.GeoSeries(geometries).affine_transform(transform.to_shapely())
    return geopandas.GeoDataFrame(columns, geometry=series, crs=CRS)


def make_discs():
    """Return overlapping discs in pixel coordinates, some with holes and some partly outside."""
    rng = np.random.default_rng(1)
    centres = shapely.points(rng.uniform(0, SHAPE[::-1], (25, 2)))
    holes = shapely.buffer(centres, rng.normal(size=25))
    return shapely.buffer(centres, rng.uniform(3, 9, 25)) - holes


def compute_fractions(polygons, shape=SHAPE):
    """Return the area of each polygon's intersection with each pixel, as (polygon, y, x)."""
    rows, columns = np.indices(shape)
    pixels = shapely.box(columns, rows, columns + 1, rows + 1)
    return shapely.area(shapely.intersection(np.array(polygons)[:, None, None], pixels))


def make_rasters(transform=TRANSFORM):
    """Return a class map, its probabilities and a raster of values, all with the same gap."""
    values = np.random.default_rng(0).dirichlet([1, 1, 1], SHAPE).astype("f4").transpose(2, 0, 1)
    values[:, 5:9, 3:30] = np.nan
    like = make_raster(values[0], transform)
    probabilities = wrap_probabilities(values, Legend.from_codes(NAMES, NAMES), like, 1)
    heights = build_value_array(
        1000 + values[0], "yx", Grid.from_xarray(like).build_coords(), "height"
    )
    return geohsi.most_likely(probabilities), probabilities, heights


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(zonal, "TILE_SIZE", 16)
    monkeypatch.setattr("geohsi.postprocessing.coverage._MAX_BATCH_VALUES", 4000)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30), TRANSFORM @ Affine.scale(1, -1)]
)
def test_pixels_are_weighted_by_their_covered_fraction(transform):
    rasters = cover, probabilities, heights = make_rasters(transform)
    polygons = make_features(make_discs(), transform, parcel=range(25)).to_crs(4326)
    polygons = polygons.set_axis([7] * 25)
    of_cover, of_probabilities, of_heights = (zonal_stats(raster, polygons) for raster in rasters)

    is_valid = cover.data > 0
    weights = compute_fractions(make_discs())[:, is_valid]
    counts = weights @ np.equal.outer(cover.data[is_valid], list(NAMES))
    for table in (of_cover, of_probabilities):
        np.testing.assert_allclose(table[AREA_COLUMNS], counts * PIXEL_HECTARES, rtol=1e-5)
        np.testing.assert_allclose(table.area_ha, table.pixels * PIXEL_HECTARES)
        np.testing.assert_allclose(table.coverage, table.pixels / shapely.area(make_discs()), 1e-5)
        pd.testing.assert_frame_equal(table[polygons.columns], polygons)
    np.testing.assert_allclose(of_cover.class_share, counts.max(axis=1) / counts.sum(axis=1), 1e-5)
    assert list(of_cover.class_name) == list(np.array([*NAMES.values()])[counts.argmax(axis=1)])

    weights /= weights.sum(axis=1, keepdims=True)
    mean_probabilities = weights @ probabilities.data[:, is_valid].T
    expected_codes = np.array([*NAMES])[mean_probabilities.argmax(axis=1)]
    assert list(of_probabilities.class_code) == list(expected_codes)
    np.testing.assert_allclose(of_probabilities.probability, mean_probabilities.max(axis=1), 1e-5)

    values = heights.data[is_valid].astype(float)
    mean = weights @ values
    expected = {
        "mean": mean,
        "std": np.sqrt((weights * (values - mean[:, None]) ** 2).sum(axis=1)),
        "min": np.where(weights > 0, values, np.inf).min(axis=1),
        "max": np.where(weights > 0, values, 0).max(axis=1),
    }
    for name, column in expected.items():
        np.testing.assert_allclose(of_heights[name], column, atol=1e-5, rtol=0)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(-8, 32)] * 2), min_size=3, max_size=7, unique=True))
def test_coverage_is_exact_for_vertices_on_pixel_boundaries(quarter_pixel_vertices):
    polygon = shapely.Polygon(np.array(quarter_pixel_vertices) / 4)
    polygon = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
    polygon = shapely.union(polygon, shapely.box(0, 0, 1, 1))
    cover = make_raster(np.arange(30).reshape(5, 6))
    table = zonal_stats(cover, make_features([polygon]))
    areas = table.reindex(columns=[f"area_ha_{code}" for code in range(30)], fill_value=0)
    expected = compute_fractions([polygon], cover.shape).reshape(1, -1)
    np.testing.assert_allclose(areas / PIXEL_HECTARES, expected, atol=1e-5)


@pytest.mark.parametrize("raster_index", range(3))
def test_chunks_and_files_do_not_change_the_table(raster_index, tmp_path):
    array, polygons = make_rasters()[raster_index], make_features(make_discs())
    geohsi.write_geotiff(array, tmp_path / "a.tif")
    geohsi.write_zarr(array, tmp_path / "a.zarr")
    expected = zonal_stats(array, polygons)
    for source in (array.chunk(x=7, y=11), array.T, tmp_path / "a.tif", tmp_path / "a.zarr"):
        pd.testing.assert_frame_equal(zonal_stats(source, polygons), expected, check_exact=True)


@pytest.mark.usefixtures("small_tiles")
def test_parcels_that_tile_the_map_add_up_to_it():
    transform = Affine(0.3, 0, 500_000.1, 0, -0.3, 4_100_000.7)
    cover = make_rasters(transform)[0]
    x, y = np.mgrid[-0.5:44:5, -0.5:30:5].reshape(2, -1)
    table = zonal_stats(cover, make_features(shapely.box(x, y, x + 5, y + 5), transform))
    assert table.pixels.sum() == (cover > 0).sum()
    assert table.pixels.max() == 25


def test_a_reprojected_outline_on_pixel_boundaries_covers_no_neighbour():
    values = make_raster(np.pad(np.ones((2, 3)), 1, constant_values=99))
    table = zonal_stats(values, make_features([shapely.box(1, 1, 4, 3)]).to_crs(4326))
    assert table[["pixels", "max", "std", "coverage"]].to_numpy().tolist() == [[6, 1, 0, 1]]


OVERLAPPING_PARTS = [shapely.box(0, 3, 2.5, 4), shapely.box(0, 3, 1.5, 4)]


@pytest.mark.parametrize(
    ("geometry", "class_code", "pixels", "area", "coverage"),
    [
        pytest.param(shapely.box(1.1, 2.1, 1.3, 2.2), 3, 0.02, 0.02, 1, id="sub-pixel"),
        pytest.param(shapely.box(0, 1.7, 8, 2.2), 2, 4, 4, 1, id="between centres"),
        pytest.param(shapely.box(-2, 0, 2, 1), 1, 2, 2, 0.5, id="half outside"),
        pytest.param(shapely.box(20, 0, 22, 1), 0, 0, 0, 0, id="outside"),
        pytest.param(None, 0, 0, 0, 0, id="missing"),
        pytest.param(shapely.Polygon(), 0, 0, 0, 0, id="empty"),
        pytest.param(shapely.Polygon([(0, 1), (8, 2), (8, 1), (0, 2)]), 2, 4, 4, 1, id="bow tie"),
        pytest.param(shapely.MultiPolygon(OVERLAPPING_PARTS), 4, 2.5, 2.5, 1, id="multipolygon"),
        pytest.param(
            shapely.GeometryCollection(OVERLAPPING_PARTS), 4, 2.5, 2.5, 1, id="collection"
        ),
        pytest.param(shapely.force_3d(shapely.box(0, 0, 2, 1)), 1, 2, 2, 1, id="3-D"),
        pytest.param(shapely.Point(4, 5), 6, 1, 0, 1, id="point"),
        pytest.param(shapely.LineString([(0.5, 4.5), (3.5, 4.5)]), 5, 4, 0, 1, id="line"),
    ],
)
def test_unusual_geometries(geometry, class_code, pixels, area, coverage):
    cover = make_raster(np.arange(1, 7).repeat(8).reshape(6, 8))
    row = zonal_stats(cover, make_features([geometry, shapely.box(0, 0, 1, 1)])).iloc[0]
    actual = row.pixels, row.area_ha / PIXEL_HECTARES, row.coverage
    assert actual == pytest.approx((pixels, area, coverage), abs=1e-5)
    if class_code:
        assert (row.class_code, row.class_name) == (class_code, str(class_code))
    else:
        assert row[["class_code", "class_name"]].isna().all()


def test_geographic_pixels_are_weighted_by_ground_area():
    transform = Affine(0.5, 0, 190, 0, -0.5, 80)  # longitudes beyond 180
    is_north = make_raster((np.indices((120, 40))[0] < 60) * 1.0, transform, "EPSG:4326")
    boxes = shapely.segmentize(shapely.box(-165, [20, 50], -160, 80), 0.05)
    total, north = (pyproj.Geod(ellps="WGS84").geometry_area_perimeter(b)[0] / 1e4 for b in boxes)
    (row,) = zonal_stats(is_north, geopandas.GeoSeries(boxes[:1], crs=4326)).itertuples()
    assert (row.area_ha, row.mean) == pytest.approx((total, north / total), rel=1e-5)


def test_holds_overrides_the_default_interpretation(tmp_path):
    path = write_tiff(tmp_path / "cover.tif", np.array([[0, 30, 30, 255]], "u1"), nodata=255)
    box = make_features([shapely.box(0, 0, 4, 1)])
    assert zonal_stats(path, box).filter(like="area_ha_").shape == (1, 2)
    assert zonal_stats(path, box, holds="values")["mean"].item() == 20
    bands = make_raster(np.arange(8.0).reshape(2, 1, 4), band=["red", "nir"])
    assert zonal_stats(bands, box)[["mean_red", "mean_nir"]].to_numpy().tolist() == [[1.5, 5.5]]
    assert zonal_stats(bands[1] // 5 + 1, box, holds="classes").class_code.item() == 2


def test_a_series_gives_a_mean_and_a_coverage_for_each_date(tmp_path):
    cube, polygon = make_seasonal_cube(n_dates=3), shapely.box(0.5, 1, 6, 4.25)
    weights = make_raster(compute_fractions([polygon], cube.shape[2:])[0])
    means = cube.weighted(weights).mean(["y", "x"])
    dates, features = cube.time.dt.strftime("%Y-%m-%d").values, make_features([polygon])

    geohsi.write_zarr(cube, tmp_path / "cube.zarr")
    geohsi.write_geotiff(cube, tmp_path / "dates")
    paths = tmp_path / "cube.zarr", tmp_path / "dates", tmp_path / "dates/*.tif"
    for source in (cube.transpose("x", "band", "time", "y"), *paths):
        row = zonal_stats(source, features).iloc[0]
        actual = [[row[f"mean_{band}_{date}"] for band in cube.band.values] for date in dates]
        np.testing.assert_allclose(actual, means, rtol=1e-5)
        clear_fractions = cube.notnull().weighted(weights).mean(["y", "x"])[:, 0]
        assert [row[f"coverage_{date}"] for date in dates] == pytest.approx(clear_fractions.values)

    one_band = zonal_stats(cube.sel(band="red"), features)
    actual = one_band[[f"mean_{date}" for date in dates]].iloc[0]
    np.testing.assert_allclose(actual, means.sel(band="red"), rtol=1e-5)


@pytest.mark.usefixtures("small_tiles")
def test_only_the_tiles_under_polygons_are_computed():
    blocks, cover = [], make_rasters()[0].chunk(16)

    def record_block(block):
        blocks.append(block)
        return block

    cover.data = cover.data.map_blocks(record_block, meta=cover.data._meta)
    zonal_stats(cover, make_features([shapely.box(2, 2, 20, 4), shapely.box(1.1, 1.1, 1.2, 1.2)]))
    assert len(blocks) == 2


def test_existing_columns_keep_their_names():
    with pytest.warns(GeohsiWarning, match="named mean_2"):
        table = zonal_stats(make_rasters()[2], make_features(make_discs()).assign(Mean="existing"))
    assert (table.Mean == "existing").all()
    assert (table.mean_2 > 1000).all()


def test_polygons_outside_the_map_raise_an_error_that_names_the_crs():
    cover, polygons = make_rasters()[0], make_features(make_discs())
    with pytest.raises(GeohsiError, match="does not overlap the map.*EPSG:32614"):
        zonal_stats(cover, polygons.set_crs(32614, allow_override=True))
    with pytest.raises(GeohsiError, match="does not overlap the map.*declares no CRS"):
        zonal_stats(cover, polygons.to_crs(4326).set_crs(None, allow_override=True))


@pytest.mark.parametrize(
    "raster", [*make_rasters(), make_rasters()[0].drop_attrs().rio.write_nodata(0)]
)
def test_polygons_on_nodata_give_a_warning(raster):
    with pytest.warns(GeohsiWarning, match="only pixels without data"):
        assert zonal_stats(raster, make_features([shapely.box(4, 6, 9, 8)])).coverage.item() == 0


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 999), min_size=3, max_size=3, unique=True))
def test_renumbering_the_classes_renumbers_the_table(new_codes):
    indexes, polygons = (
        np.random.default_rng(0).integers(3, size=SHAPE),
        make_features(make_discs()),
    )
    original = zonal_stats(make_raster(indexes), polygons)
    renumbered = zonal_stats(make_raster(np.take(new_codes, indexes)), polygons)
    assert list(renumbered.class_code) == [new_codes[index] for index in original.class_code]
    for index, code in enumerate(new_codes):
        np.testing.assert_array_equal(renumbered[f"area_ha_{code}"], original[f"area_ha_{index}"])
