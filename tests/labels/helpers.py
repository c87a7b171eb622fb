"""A small scene, and features that are drawn in its pixel coordinates."""

import geopandas
from shapely.affinity import affine_transform

import geohsi
from tests.helpers import CRS, TRANSFORM, make_pixels, make_raster

SHAPE = (12, 17)
SCENE = geohsi.open_scene(make_raster(make_pixels((5, *SHAPE))))


def make_features(geometries, transform=TRANSFORM, **columns):
    """Return a GeoDataFrame from geometries whose x is the column and whose y is the row."""
    matrix = transform.to_shapely()
    projected = [None if one is None else affine_transform(one, matrix) for one in geometries]
    return geopandas.GeoDataFrame(columns, geometry=projected, crs=CRS)


def write_csv(directory, text, encoding="utf-8", name="a.csv"):
    path = directory / name
    path.write_bytes(text.encode(encoding))
    return path
