import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pytest
import rioxarray
import xarray as xr
from affine import Affine

import geohsi
from geohsi import GeohsiError
from geohsi.postprocessing.object_ids import build_id_array
from tests.helpers import TRANSFORM, make_raster, make_striped_scene, write_tiff


@pytest.fixture(scope="module")
def large_ids():
    """More objects than a map may have classes, with ids that float32 cannot tell apart."""
    values = (2**24 + np.arange(30 * 40, dtype="u4")).reshape(30, 40).repeat(2, axis=1)
    values[0] = 0
    return build_id_array(values, make_raster(values))


def test_each_object_is_one_polygon_also_after_saving(large_ids, tmp_path):
    geohsi.write_geotiff(large_ids, tmp_path / "ids.tif")
    geohsi.write_zarr(large_ids, tmp_path / "ids.zarr")
    reopened = rioxarray.open_rasterio(tmp_path / "ids.tif")
    assert np.array_equal(reopened[0], large_ids)
    for source in (large_ids, tmp_path / "ids.tif", tmp_path / "ids.zarr", reopened):
        geohsi.write_vector(source, tmp_path / "ids.gpkg", overwrite=True)
        table = geopandas.read_file(tmp_path / "ids.gpkg")
        assert list(table) == ["object_id", "area_ha", "geometry"]
        assert sorted(table.object_id) == np.unique(large_ids[1:]).tolist()
        assert np.allclose(table.area_ha, 8e-4)


def test_ids_that_were_rounded_or_are_not_whole_numbers_are_refused(large_ids, tmp_path):
    for ids in (large_ids.astype("f4"), large_ids / 3):
        with pytest.raises(GeohsiError, match="object ids are whole numbers"):
            geohsi.write_vector(ids, tmp_path / "ids.gpkg")


@pytest.mark.parametrize("transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30), None])
def test_outlines_run_along_the_edges_of_an_object_in_a_crop(transform):
    values = np.zeros((8, 12), "u1")
    values[3:5, 4:9] = 7
    ids = make_raster(values, transform, transform and "EPSG:32615").assign_attrs(nodata=0)
    background = ids.copy(data=np.random.default_rng(0).random(values.shape)).drop_attrs(deep=False)
    ax = geohsi.plot_outlines(ids, background[2:, 1:])
    points = ax.lines[0].get_xydata()
    plt.close("all")
    to_axes = transform or Affine.translation(-1.5, -2.5)
    corners = np.column_stack(~to_axes @ tuple(points[np.isfinite(points[:, 0])].T)).round(6)
    assert sorted(map(tuple, corners)) == sorted(2 * [(4, 3), (4, 5), (9, 3), (9, 5)])


def test_zonal_stats_equals_a_groupby_on_the_ids(large_ids, tmp_path):
    values = make_raster(np.random.default_rng(0).random(large_ids.shape))
    expected = values.groupby(large_ids).mean().to_series().drop(0)
    geohsi.write_geotiff(large_ids, tmp_path / "ids.tif")
    for zones in (large_ids, tmp_path / "ids.tif"):
        table = geohsi.zonal_stats(values, zones)
        assert table.index.equals(expected.index)
        assert np.allclose(table["mean"], expected)
        assert table.crs == values.rio.crs


def test_zonal_stats_takes_ids_of_a_scene_without_georeferencing():
    scene, labels = make_striped_scene(lidar=False)
    scene = geohsi.open_scene(xr.DataArray(scene.spectra.data, dims=("band", "y", "x")))
    classes = xr.DataArray(labels.data, dims=("y", "x"))
    ids = scene.hsi.segment_objects(30)
    table = geohsi.zonal_stats(classes, ids)
    assert np.array_equal(table.class_code[ids.to_numpy().ravel()], classes.to_numpy().ravel())
    assert table.area_pixels.sum() == ids.size
    with pytest.raises(GeohsiError, match="their shapes must be equal"):
        geohsi.zonal_stats(classes[1:], ids)


def test_a_zone_from_other_software_may_be_zero_or_in_pieces(tmp_path):
    zones = np.array([[0, 5, 0], [-1, 5, 9]], "i2")
    write_tiff(tmp_path / "zones.tif", zones, nodata=-1)
    values = make_raster(
        np.arange(6.0).reshape(2, 3).repeat(2, 0).repeat(2, 1), TRANSFORM @ Affine.scale(0.5)
    )
    table = geohsi.zonal_stats(values, tmp_path / "zones.tif")
    assert table["mean"].to_dict() == pytest.approx({0: 1, 5: 2.5, 9: 5})
    assert table.geom_type.tolist() == ["MultiPolygon", "Polygon", "Polygon"]
