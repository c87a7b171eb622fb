"""Heights above ground from LAS and LAZ point clouds."""

import pickle
import sys
import zipfile

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from affine import Affine
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct

import geohsi
from geohsi.grid import Grid
from geohsi.io import point_clouds
from geohsi.io.files import File
from geohsi.io.formats import las
from geohsi.io.point_clouds import rasterize_point_clouds
from tests.helpers import CRS, TRANSFORM, make_raster, write_tiff

GRID = Grid((50, 90), TRANSFORM, rasterio.CRS.from_string(CRS))
HEIGHTS = np.zeros(GRID.shape)
HEIGHTS[10:45, 20:70] = 12  # a roof, which hides the ground over several cells
SURVEY_FOOT = 1200 / 3937


def build_points(grid=GRID, truth=HEIGHTS):
    """Return x, y, z and class of four points in each pixel, in random order, on level ground."""
    rows, columns = np.indices(np.multiply(grid.shape, 2)).reshape(2, -1) / 2 + 0.25
    heights = truth[rows.astype(int), columns.astype(int)]
    points = np.array([*grid.transform @ (columns, rows), 300 + heights, np.where(heights, 6, 2)])
    return np.random.default_rng(0).permutation(points, axis=1)


def write_las(path, points, crs=CRS, keys=None, withheld=None):
    header = laspy.LasHeader(point_format=1 if keys else 6)
    header.offsets = points[:3].min(axis=1)
    header.scales = [1e-8, 1e-8, 1e-3] if crs == "EPSG:4326" else [1e-3] * 3
    if keys:
        header.vlrs.append(record := GeoKeyDirectoryVlr())
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        record.geo_keys_header.number_of_keys = len(keys)
    elif crs:
        header.add_crs(pyproj.CRS(crs))
    data = laspy.LasData(header)
    data.x, data.y, data.z = points[:3]
    data.classification = points[3].astype("u1")
    if withheld is not None:
        data.withheld = withheld
    data.write(path)
    return File.from_path(path)


def compute_heights(*files, grid=GRID, chunks=None):
    return rasterize_point_clouds(files, grid).to_dask(chunks).compute()[0]


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_heights_are_above_ground_and_without_noise(name, tmp_path):
    stray = np.array([[500_001.0] * 3, [4_099_999] * 3, [900, 800, 700], [7, 18, 5]])
    points = np.hstack([build_points(), stray])
    file = write_las(tmp_path / name, points, withheld=points[2] == 700)
    np.testing.assert_allclose(compute_heights(file), HEIGHTS, atol=1e-3)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(file.path, name)
    np.testing.assert_allclose(compute_heights(File(tmp_path / "a.zip", name)), HEIGHTS, atol=1e-3)


def test_any_chunks_equal_no_chunks_and_a_file_is_read_once(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    columns, rows = rng.uniform(0, (80, 50), (1500, 2)).T
    points = [*TRANSFORM @ (columns, rows), rng.uniform(0, 30, 1500), rng.choice([1, 1, 2], 1500)]
    raster = rasterize_point_clouds([write_las(tmp_path / "a.las", np.array(points))], GRID)
    open_las, opened_files = las._open_las, []

    def record_opening(file):
        opened_files.append(file)
        return open_las(file)

    monkeypatch.setattr(las, "_open_las", record_opening)
    monkeypatch.setattr(point_clouds, "_BATCH_SIZE", 400)
    unchunked = raster.to_dask().compute()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(raster.to_dask((7, 13)))), unchunked)
    assert len(opened_files) == 1
    assert np.isfinite(unchunked[0, :, :80]).all()
    assert np.isnan(unchunked[0, :, 80:]).all()


def test_small_gaps_are_filled_and_wide_ones_are_not(tmp_path):
    points = build_points()
    columns, rows = np.array(~TRANSFORM @ points[:2]).astype(int)
    empty = np.zeros(GRID.shape, bool)
    empty[20:35, 30:45] = True
    expected = np.where(empty, np.nan, HEIGHTS)
    empty[0, 0] = empty[30:33, 60:64] = True
    file = write_las(tmp_path / "a.las", points[:, ~empty[rows, columns]])
    np.testing.assert_allclose(compute_heights(file, chunks=31), expected, atol=1e-3)


def test_files_share_their_ground(tmp_path):
    points = build_points()
    files = [write_las(tmp_path / f"{code}.las", points[:, points[3] == code]) for code in (2, 6)]
    with pytest.warns(geohsi.GeohsiWarning, match="6.las has no ground"):
        np.testing.assert_allclose(compute_heights(*files), HEIGHTS, atol=1e-3)
    with pytest.raises(geohsi.GeohsiError, match=r"6.las has no ground points \(class 2\)"):
        rasterize_point_clouds(files[1:], GRID)


def test_a_tree_low_on_a_slope_counts_in_a_coarse_pixel(tmp_path):
    truth = np.zeros(GRID.shape)
    truth[2, 1] = 5
    points = build_points(truth=truth)
    points[2] += (points[0] - 500_000) / 2
    coarse = Grid((2, 3), TRANSFORM @ Affine.scale(15), GRID.crs)
    actual = compute_heights(write_las(tmp_path / "a.las", points), grid=coarse)
    np.testing.assert_allclose(actual, [[5, 0, 0], [0, 0, 0]], atol=0.51)


@pytest.mark.parametrize(
    ("crs", "z_unit", "keys"),
    [
        (None, 1, None),
        ("EPSG:4326", 1, None),
        ("EPSG:32614", 1, None),
        ("EPSG:3433", SURVEY_FOOT, None),
        ("EPSG:3433+5703", 1, None),
        (f"{CRS}+6360", SURVEY_FOOT, None),
        (CRS, 0.3048, {3072: 32615, 4099: 9002}),
        (CRS, SURVEY_FOOT, {3072: 32615, 4096: 6360}),
    ],
)
def test_heights_are_metres_in_any_crs_and_unit(crs, z_unit, keys, tmp_path):
    points = build_points()
    points[:2] = pyproj.Transformer.from_crs(CRS, crs or CRS, always_xy=True).transform(*points[:2])
    points[2] /= z_unit
    np.testing.assert_allclose(
        compute_heights(write_las(tmp_path / "a.las", points, crs, keys)), HEIGHTS, atol=1e-2
    )


def test_keys_may_put_a_metric_crs_in_feet(tmp_path):
    points = build_points()
    points[:3] /= SURVEY_FOOT
    file = write_las(tmp_path / "a.las", points, keys={3072: 32615, 3076: 9003})
    np.testing.assert_allclose(compute_heights(file), HEIGHTS, atol=1e-2)


def test_points_are_aligned_to_a_rotated_scene(tmp_path):
    grid = Grid(GRID.shape, TRANSFORM @ Affine.rotation(30), GRID.crs)
    actual = compute_heights(write_las(tmp_path / "a.las", build_points(grid)), grid=grid)
    np.testing.assert_allclose(actual, HEIGHTS, atol=1e-3)


def test_dask_names_change_with_the_file_and_the_grid(tmp_path):
    file = write_las(tmp_path / "a.las", build_points())
    grids = GRID, GRID, GRID.window(slice(1, 51), slice(0, 90))
    assert len({rasterize_point_clouds([file], grid).to_dask().name for grid in grids}) == 2
    assert compute_heights(file).max() == 12
    assert compute_heights(write_las(file.path, build_points(truth=HEIGHTS * 2)[:, 1:])).max() == 24


def test_errors_name_the_faulty_file(tmp_path, monkeypatch):
    file = write_las(tmp_path / "a.las", build_points())
    with pytest.raises(geohsi.GeohsiError, match="a.las does not overlap the scene: .* km west"):
        compute_heights(file, grid=GRID.window(slice(0, 5), slice(900, 905)))
    with pytest.raises(geohsi.GeohsiError, match="no georeferencing"):
        compute_heights(file, grid=Grid(GRID.shape))
    for truncated in (file, write_las(tmp_path / "a.laz", build_points())):
        contents = truncated.path.read_bytes()
        for size in (len(contents) - 3000, len(contents) - 7, 100, 0):
            truncated.path.write_bytes(contents[:size])
            with pytest.raises(geohsi.GeohsiError, match=truncated.name):
                compute_heights(truncated)
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(geohsi.GeohsiError, match="needs laspy"):
        compute_heights(file)


def test_neon_plots_agree_with_their_canopy_rasters(data):
    for path in sorted((data / "idtrees/LAS").glob("*.las")):
        with rasterio.open(data / f"idtrees/CHM/{path.stem}.tif") as file:
            canopy, grid = file.read(1), Grid(file.shape, file.transform, file.crs)
        differences = compute_heights(File.from_path(path), grid=grid) - canopy
        assert np.median(np.abs(differences)) < 0.3


@pytest.mark.parametrize(
    "roof_columns", [slice(20, 70), slice(0, 6)], ids=["inside", "at the edge"]
)
def test_heights_are_above_the_interpolated_ground_on_a_slope(roof_columns, tmp_path):
    truth = np.zeros(GRID.shape)
    truth[10:45, roof_columns] = 12
    points = build_points(truth=truth)
    points[2] += 0.7 * (points[0] - 500_000) + 0.3 * (4_100_000 - points[1])
    np.testing.assert_allclose(
        compute_heights(write_las(tmp_path / "a.las", points)), truth, atol=0.2
    )


def test_water_is_ground(tmp_path):
    points = build_points(truth=np.zeros(GRID.shape))
    is_reservoir = points[0] > 500_040
    points[2:, is_reservoir] = [[320], [9]]
    assert compute_heights(write_las(tmp_path / "a.las", points)).max() == 0


def test_a_prj_sidecar_gives_the_crs_and_other_sidecars_are_ignored(tmp_path):
    points = build_points()
    points[:2] = pyproj.Transformer.from_crs(CRS, 3433, always_xy=True).transform(*points[:2])
    points[2] /= SURVEY_FOOT
    write_las(tmp_path / "a.las", points, crs=None)
    (tmp_path / "a.prj").write_text(pyproj.CRS(3433).to_wkt("WKT1_ESRI"))
    for name in ("a.lax", "a.las.aux.xml"):
        (tmp_path / name).write_text("")
    expanded_glob = sorted(tmp_path.iterdir())
    (tmp_path / "report.pdf").write_text("")
    scene = make_raster(HEIGHTS[None])
    for lidar in (tmp_path, tmp_path / "a.*", expanded_glob):
        np.testing.assert_allclose(geohsi.open_scene(scene, lidar=lidar).lidar, scene, atol=1e-2)
    write_tiff(tmp_path / "dem.tif", HEIGHTS)
    with pytest.warns(geohsi.GeohsiWarning, match="left out: dem.tif"):
        geohsi.open_scene(scene, lidar=tmp_path)


def test_a_stac_item_with_a_point_cloud_is_lidar(tmp_path):
    file = write_las(tmp_path / "a.copc.laz", build_points())
    item = {"properties": {"datetime": "2020-01-01"}, "assets": {"data": {"href": str(file)}}}
    scene = make_raster(HEIGHTS[None])
    np.testing.assert_allclose(geohsi.open_scene(scene, lidar=item).lidar, scene, atol=1e-3)
