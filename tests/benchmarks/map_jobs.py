"""Benchmarks of predicted values, and of zonal statistics, the sieve and polygonisation.

The baselines of the group `zonal` need `pip install rasterstats exactextract`.
"""

import geopandas
import numpy as np
import rasterio
import rasterio.features
import shapely
from affine import Affine
from inputs import HOUSTON_SIZE
from measuring import measure, print_growth, print_row
from scene_jobs import map_scene
from scipy.ndimage import zoom

import geohsi
from geohsi.datasets import open_houston

MAP_FILE, HEIGHTS_FILE, PARCELS_FILE = "cover.tif", "heights.tif", "parcels.gpkg"
SAMPLE_SIZE = 2000  # of the polygons, for the baselines
MIN_PATCH_SIZE = 25


def benchmark_values(cache):
    scene = cache.get_scene(HOUSTON_SIZE)
    for network in ("auto", "listnet"):
        results = []
        for method in ("predict", "classify"):
            name = f"{scene.name}.{network}.{method}"
            model = cache.get_or_create(name, _train_model, scene, network, method)
            results.append(measure(map_scene, scene, model, cache.prepare_output(), method))
        print_row(f"{network}: predict, against classify", *results)


def benchmark_zonal(cache):
    directory = get_landscape(cache, 10_000)
    for name in (MAP_FILE, HEIGHTS_FILE):
        result = measure(run_zonal_stats, directory, name)
        for library, job in (("rasterstats", run_rasterstats), ("exactextract", run_exactextract)):
            title = f"zonal_stats of {name}, against {library}"
            print_row(title, result, measure(job, directory, name))


def benchmark_polygons(cache):
    for side in (1000, 10_000):
        directory, sieved = get_landscape(cache, side), cache.directory / "sieved.tif"
        baseline = measure(run_gdal_sieve, directory / MAP_FILE, sieved)
        result = measure(run_sieve, directory / MAP_FILE, sieved)
        print_row(f"sieve, {directory.name}, against GDAL", result, baseline)
        result = measure(run_write_vector, sieved, cache.prepare_output(".gpkg"))
        baseline = measure(run_gdal_polygonize, sieved, cache.prepare_output(".gpkg"))
        print_row(f"write_vector, {directory.name}, against GDAL", result, baseline)


def benchmark_scale_maps(cache):
    directories = [get_landscape(cache, side) for side in (3162, 10_000)]
    print_growth(
        "map: zonal_stats", *(measure(run_zonal_stats, path, MAP_FILE) for path in directories)
    )
    results = [measure(run_sieve, path / MAP_FILE, cache.prepare_output()) for path in directories]
    print_growth("map: sieve", *results)


def get_landscape(cache, side):
    """Return the directory that `_simulate_landscape` writes."""
    side = max(cache.scale_side(side), 200)
    return cache.get_or_create(f"landscape-{side}", _simulate_landscape, side)


def run_zonal_stats(clock, directory, name):
    with clock():
        table = geohsi.zonal_stats(directory / name, directory / PARCELS_FILE)
    return f"{table.pixels[:SAMPLE_SIZE].sum():,.0f} pixels in the sample"


def run_rasterstats(clock, directory, name):
    from rasterstats import zonal_stats

    parcels = geopandas.read_file(directory / PARCELS_FILE)
    options = {"stats": "count mean std min max"}
    if name == MAP_FILE:
        options = {"stats": "count majority", "categorical": True}
    with rasterio.open(directory / name) as file:  # it is fastest with the map in memory
        pixels, options = file.read(1), options | {"affine": file.transform, "nodata": file.nodata}
    with clock():
        table = zonal_stats(parcels.geometry[:SAMPLE_SIZE], pixels, **options)
    clock.seconds *= len(parcels) / len(table)
    return f"{sum(record['count'] for record in table):,}"


def run_exactextract(clock, directory, name):
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    parcels = geopandas.read_file(directory / PARCELS_FILE)
    operations = ["count", "mean", "stdev", "min", "max"]
    if name == MAP_FILE:
        operations = ["count", "majority", "unique", "frac"]
    with rasterio.open(directory / name) as file:  # it is fastest with the map in memory
        pixels = file.read(1)
        raster = NumPyRasterSource(
            pixels, *file.bounds, nodata=pixels.dtype.type(file.nodata).item()
        )
    with clock():
        table = exact_extract(raster, parcels[:SAMPLE_SIZE], operations, output="pandas")
    clock.seconds *= len(parcels) / len(table)
    return f"{table['count'].sum():,.0f}"


def run_sieve(clock, path, output):
    with clock():
        geohsi.write_geotiff(geohsi.sieve(path, MIN_PATCH_SIZE), output, overwrite=True)


def run_gdal_sieve(clock, path, output):
    with clock(), rasterio.open(path) as file:
        codes = rasterio.features.sieve(file.read(1), MIN_PATCH_SIZE)
        _write_cog(output, codes, file.transform, 0)


def run_write_vector(clock, path, output):
    with clock():
        geohsi.write_vector(path, output)
    return f"{len(geopandas.read_file(output, ignore_geometry=True)):,} polygons"


def run_gdal_polygonize(clock, path, output):
    with clock(), rasterio.open(path) as file:
        shapes = rasterio.features.shapes(file.read(1), transform=file.transform)
        rows = [(shapely.geometry.shape(outline), int(code)) for outline, code in shapes]
        geopandas.GeoDataFrame(rows, columns=["geometry", "code"], crs=file.crs).to_file(output)
    return f"{len(rows):,}"


def _train_model(path, directory, network, method):
    """Train for one epoch on the label codes: as values for `predict`, or else as classes."""
    scene, labels, _ = open_houston(directory)
    if method == "predict":
        labels = geohsi.open_values(labels.where(labels > 0).drop_attrs(), like=scene)
    scene.hsi.fit(labels, network=network, epochs=1).save(path)


def _simulate_landscape(directory, side):
    """Write a map of 8 classes with 2 % noise, a raster of heights, and parcels that tile both."""
    rng, transform = np.random.default_rng(0), Affine(10, 0, 450_000, 0, -10, 5_000_000)
    heights = zoom(rng.random((side // 100,) * 2, "f4"), side / (side // 100), order=1) * 8
    codes = heights.astype("u1") + 1
    noisy_pixels = rng.integers(codes.size, size=codes.size // 50)
    codes.flat[noisy_pixels] = rng.integers(1, 9, len(noisy_pixels))
    extent = shapely.box(*(transform @ (0, side)), *(transform @ (side, 0)))
    seeds = rng.uniform(*np.reshape(extent.bounds, (2, 2)), (side**2 // 2000, 2))
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seeds)))
    parcels = geopandas.GeoDataFrame(geometry=shapely.intersection(cells, extent), crs=32633)
    directory.mkdir()
    parcels.iloc[parcels.hilbert_distance().argsort()].to_file(
        directory / PARCELS_FILE, index=False
    )
    _write_cog(directory / MAP_FILE, codes, transform, 0)
    _write_cog(directory / HEIGHTS_FILE, heights, transform, np.nan)


def _write_cog(path, values, transform, nodata):
    layout = {"compress": "deflate", "blocksize": 256, "overview_resampling": "nearest"}
    with rasterio.open(
        path,
        "w",
        "COG",
        *values.shape[::-1],
        1,
        "EPSG:32633",
        transform,
        values.dtype,
        nodata,
        **layout,
    ) as file:
        file.write(values, 1)
