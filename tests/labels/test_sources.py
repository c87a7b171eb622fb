"""Labels and extracted series from every file format, and from lists of files."""

import zipfile

import geopandas
import numpy as np
import pytest
import shapely
from affine import Affine

import geohsi
from geohsi.cli.label_options import FeatureOptions, LabelOptions
from geohsi.core.legend import ClassNameIndex
from tests.helpers import CRS, TRANSFORM, make_raster, make_seasonal_cube, write_tiff
from tests.labels.helpers import SCENE, SHAPE

GEOMETRIES = [
    shapely.box(*TRANSFORM @ (1, 5), *TRANSFORM @ (4, 2)),
    shapely.Point(TRANSFORM @ (9.5, 7.5)),
]
FIELDS = geopandas.GeoDataFrame({"cover": ["oak", "reed"]}, geometry=GEOMETRIES, crs=CRS)
FIELDS_WGS84 = FIELDS.to_crs(4326)
EXPECTED = np.zeros(SHAPE)
EXPECTED[2:5, 1:4], EXPECTED[7, 9] = 1, 2
OAK_WKT, REED_WKT = shapely.to_wkt(GEOMETRIES)
HEX_WKB = shapely.to_wkb(
    shapely.set_srid(FIELDS_WGS84.geometry.array, 4326), hex=True, include_srid=True
)


def assert_oak_and_reed(source, expected=EXPECTED, **options):
    labels = geohsi.open_labels(source, like=SCENE, **options)
    np.testing.assert_array_equal(labels, expected)
    assert labels.class_names == ["oak", "reed"]
    return labels


@pytest.mark.parametrize("name", ["a.tab", "a.mif", "a.gml", "a.geojsonl"])
def test_a_format_with_an_unusual_suffix_is_read(name, tmp_path):
    FIELDS.to_file(tmp_path / name)
    assert_oak_and_reed(tmp_path / name, column="cover")


def test_a_geojson_feature_that_gdal_would_skip_is_refused(tmp_path):
    (tmp_path / "a.geojson").write_text(FIELDS_WGS84.to_json().replace('"Feature"', '"feature"', 1))
    with pytest.raises(geohsi.GeohsiError, match="a.geojson .* 1 of its 2 features"):
        assert_oak_and_reed(tmp_path / "a.geojson")


def test_geoparquet_is_read(tmp_path):
    FIELDS.to_parquet(tmp_path / "a.parquet")
    assert_oak_and_reed(tmp_path / "a.parquet")


def test_a_list_of_sources_in_different_formats_and_crss_is_joined(tmp_path):
    FIELDS_WGS84[:1].rename(columns={"cover": "COVER"}).to_file(tmp_path / "a.gpkg")
    FIELDS[1:].to_csv(tmp_path / "b.csv")
    assert_oak_and_reed([tmp_path / "a.gpkg", tmp_path / "b.csv"], column="cover")
    assert_oak_and_reed((FIELDS[:1], FIELDS_WGS84[1:].rename_geometry("outline")))
    FIELDS_WGS84[1:].to_csv(tmp_path / "b.csv")
    with pytest.raises(geohsi.GeohsiError, match="b.csv does not overlap .* states no CRS"):
        assert_oak_and_reed([tmp_path / "a.gpkg", tmp_path / "b.csv"], column="cover")


@pytest.mark.parametrize(
    ("suffix", "pattern"), [(".shp", "*.shp"), (".shp", "*"), (".gml", "*.gml")]
)
def test_a_glob_of_vector_files_is_joined(suffix, pattern, tmp_path):
    FIELDS[:1].to_file(tmp_path / f"a{suffix}")
    FIELDS[1:].to_file(tmp_path / f"b{suffix}")
    assert_oak_and_reed(tmp_path / pattern, column="cover")
    assert_oak_and_reed(sorted(tmp_path.glob(pattern)), column="cover")


def test_the_command_line_joins_several_files_for_one_scene(tmp_path):
    paths = [str(tmp_path / "a.gpkg"), str(tmp_path / "b.gpkg")]
    FIELDS[:1].to_file(paths[0])
    FIELDS[1:].to_file(paths[1])
    options = LabelOptions(labels=paths, features=FeatureOptions())
    np.testing.assert_array_equal(options.open_for_sources(["scene.tif"], [SCENE]), [EXPECTED])


def test_all_folders_of_a_kmz_are_read(tmp_path):
    ring, point = (
        " ".join(f"{x},{y},0" for x, y in shapely.get_coordinates(shape))
        for shape in FIELDS_WGS84.geometry
    )
    kml = f"""<kml xmlns="http://www.opengis.net/kml/2.2"><Document>
        <Folder><name>oak</name><Placemark><name>oak</name><Polygon><outerBoundaryIs><LinearRing>
        <coordinates>{ring}</coordinates></LinearRing></outerBoundaryIs></Polygon></Placemark></Folder>
        <Folder><name>empty</name></Folder>
        <Folder><name>reed</name><Placemark><name>reed</name>
        <Point><coordinates>{point}</coordinates></Point></Placemark></Folder></Document></kml>"""
    with zipfile.ZipFile(path := tmp_path / "a.kmz", "w") as file:
        file.writestr("doc.kml", kml)
    assert_oak_and_reed(path, column="name")
    assert_oak_and_reed(path, column="folder")
    assert geohsi.open_labels(path, like=SCENE, layer="reed").class_names == ["reed"]


def test_the_waypoints_of_a_gpx_are_read(tmp_path):
    points = FIELDS_WGS84.set_geometry(FIELDS.centroid.to_crs(4326)).rename(
        columns={"cover": "name"}
    )
    points.to_file(tmp_path / "a.gpx")
    expected = np.zeros(SHAPE)
    expected[3, 2], expected[7, 9] = 1, 2
    assert_oak_and_reed(tmp_path / "a.gpx", expected)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (FIELDS.to_csv(index=False), {}),
        (FIELDS_WGS84.to_csv(), {"crs": 4326}),
        (f'Plot geometry,May\n\nWKT;cover\n{OAK_WKT};oak\n"{REED_WKT.lower()}";reed\n;\n', {}),
        (f"cover\tthe_geom\r\n\t\r\noak\t{OAK_WKT}\r\nreed\t{REED_WKT}\r\n", {}),
        ('geom;cover\n"SRID=4326;{}";oak\n"SRID=4326;{}";reed'.format(*FIELDS_WGS84.geometry), {}),
        ("geom,cover\n{},oak\n{},reed".format(*HEX_WKB), {}),
        (f'x,y,shape,WKT,class\n0,0,square,"{OAK_WKT}",oak\n0,0,dot,{REED_WKT},reed', {}),
        (f"outline|cover\n{OAK_WKT}|oak\n{REED_WKT}|reed", {"coordinates": "outline"}),
        (f'wkt,cover\n"{GEOMETRIES[0].segmentize(0.002)}",oak\n{REED_WKT},reed', {}),
    ],
    ids=range(9),
)
def test_a_geometry_column_in_a_csv_is_read(text, options, tmp_path):
    (tmp_path / "a.csv").write_text(text, newline="")
    assert_oak_and_reed(tmp_path / "a.csv", **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"wkt;cover\n{REED_WKT};reed\n{OAK_WKT[:-9]};oak", "Line 3 of .*a.csv"),
        (f"wkt,cover\n{OAK_WKT},oak", "Line 2 .* needs quotes"),
        (f"wkt,geom,cover\n{REED_WKT},{REED_WKT},reed", "wkt, geom. Name one"),
        (
            f"wkt,cover\nSRID=4326;{REED_WKT},a\nSRID=32615;{REED_WKT},b",
            "CRSs EPSG:32615, EPSG:4326",
        ),
        (f"wkt,cover\nSRID=999999;{REED_WKT},a", "a.csv cannot be read"),
        (FIELDS_WGS84.to_csv(), "states no CRS.* crs="),
    ],
    ids=range(6),
)
def test_an_invalid_geometry_column_raises_an_error_that_names_the_cause(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.open_labels(tmp_path / "a.csv", like=SCENE)


def write_tile(path, codes, left, names, colors=None):
    def edit(file):
        file.update_tags(1, **{f"CLASS_{code}": name for code, name in names.items()})
        if colors:
            file.write_colormap(1, colors)

    return write_tiff(path, codes.astype("u1"), TRANSFORM @ Affine.translation(left, 0), edit=edit)


def test_tiles_are_matched_by_name(tmp_path):
    west, east = EXPECTED[:, :11].copy(), EXPECTED[:, 6:] / 2
    west[7, 9] = 0  # in the overlap, an unlabelled pixel does not hide the next tile's class
    tiles = [
        write_tile(tmp_path / "1.tif", west, 0, {1: "oak"}, {1: (0, 255, 0)}),
        write_tile(
            tmp_path / "2.tif", east, 6, {1: "reed", 2: "Oak"}, {1: (0, 0, 255), 2: (9, 9, 9)}
        ),
    ]
    assert assert_oak_and_reed(tmp_path / "*.tif").class_colors == ["#00ff00", "#0000ff"]
    assert_oak_and_reed(tiles, classes=["oak", "reed"])
    write_tile(tmp_path / "3.tif", east, 6, {})
    with pytest.raises(geohsi.GeohsiError, match="3.tif has no name for its code 1"):
        assert_oak_and_reed(tmp_path / "*.tif")


def test_tiles_without_names_keep_their_codes(tmp_path):
    for left in (0, 9):
        write_tile(tmp_path / f"{left}.tif", EXPECTED[:, left : left + 9] * 40, left, {})
    assert_oak_and_reed(tmp_path / "*.tif", EXPECTED * 40, classes={40: "oak", 80: "reed"})
    assert geohsi.open_labels(tmp_path / "*.tif", like=SCENE, unlabelled=None).class_codes[0] == 0


@pytest.mark.parametrize("tile_count", [1, 2])
def test_a_finer_raster_is_resampled_by_the_majority_class(tile_count, tmp_path):
    # The centre, the corner, the mean and the mode with 0 would all give another result.
    block = np.array(
        [[0, 0, 0, 0, 0], [0, 7, 7, 7, 0], [0, 0, 40, 0, 0], [0, 0, 40, 0, 0], [0] * 5]
    )
    codes = np.tile(block, SHAPE).astype("u1")
    codes[:5, :5], codes[5:10, :5] = 0, 40
    for index, part in enumerate(np.array_split(codes, tile_count, axis=1)):
        transform = TRANSFORM @ Affine.scale(1 / 5) @ Affine.translation(43 * index, 0)
        write_tiff(tmp_path / f"{index}.tif", part, transform)
    expected = np.full(SHAPE, 7)
    expected[:2, 0] = 0, 40
    np.testing.assert_array_equal(geohsi.open_labels(tmp_path / "*.tif", like=SCENE), expected)


def test_extract_reads_csvs_layers_and_lists(tmp_path):
    cube = make_seasonal_cube(shape=SHAPE)
    expected = cube.sits.extract(FIELDS)
    FIELDS_WGS84.to_csv(tmp_path / "a.csv", sep=";", index=False)
    FIELDS.to_file(tmp_path / "a.gpkg", layer="all")
    FIELDS[:1].to_file(tmp_path / "a.gpkg", layer="one")
    from_csv = cube.sits.extract(tmp_path / "a.csv", crs=4326)
    assert from_csv.drop_vars("observed").equals(expected.drop_vars("observed"))
    assert cube.sits.extract(tmp_path / "a.gpkg", layer="all").equals(expected)
    assert cube.sits.extract([FIELDS[:1], FIELDS[1:]]).equals(expected)
    (tmp_path / "b.csv").write_text(f"e;n\n{GEOMETRIES[1].x};{GEOMETRIES[1].y}")
    (tmp_path / "c.csv").write_text(f"WKT\n{REED_WKT}")
    for name, coordinates in (("b.csv", ("e", "n")), ("c.csv", None)):
        table = cube.sits.extract(tmp_path / name, coordinates=coordinates)
        np.testing.assert_array_equal(table, expected[1:])


def test_extract_returns_a_series_for_each_class_of_a_raster(tmp_path):
    cube = make_seasonal_cube(shape=(140, 17))
    codes = np.random.default_rng(0).choice([0, 3, 200], (140, 17))
    path = write_tile(tmp_path / "a.tif", codes, 0, {3: "oak", 9: "absent", 200: "reed"})
    table = cube.chunk(y=50).sits.extract(path)
    assert (list(table.sample), list(table.class_name)) == ([3, 200], ["oak", "reed"])
    for row, code in zip(table, (3, 200), strict=True):
        inside = cube.where(make_raster(codes) == code)
        assert row.pixels == (codes == code).sum()
        np.testing.assert_allclose(row, inside.mean(("y", "x")), rtol=1e-4)
        np.testing.assert_allclose(row.observed, inside[:, 0].count(("y", "x")) / row.pixels)
    labels = geohsi.open_labels(path, like=cube)
    assert cube.sits.extract(labels).equals(table)


def test_names_match_regardless_of_case_and_spacing():
    names = ClassNameIndex.from_spellings(["Bare soil", "", "bare_soil", "Ash"])
    assert names.names_by_code == {1: "Ash", 2: "Bare soil"}
    assert (names.get_code("BARE  SOIL"), names.find_missing(["ash", "oak"])) == (2, ["oak"])
    assert [names.add_name("ash", 7), names.add_name("oak", 7), names.add_name("elm", 2)] == [
        1,
        7,
        8,
    ]
