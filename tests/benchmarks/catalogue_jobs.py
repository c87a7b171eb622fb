"""Reading a simulated Sentinel-2 series into Zarr, beside odc-stac, which must be installed."""

import json
import os

import numpy as np
import pandas as pd
import pystac
import rasterio
from affine import Affine
from scipy.ndimage import zoom

import geohsi

BANDS = {"blue": "B02", "green": "B03", "red": "B04", "nir": "B08"}
FORMATS = {
    "tif": {"driver": "COG", "compress": "deflate", "predictor": "yes", "overviews": "none"},
    "jp2": {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100},
}


def simulate_catalogue(directory, side, suffix, date_count=50):
    """Write items with four bands of 10 m and SCL. All dates link to the same five files."""
    directory.mkdir()
    rng, assets = np.random.default_rng(0), {}
    for key, name in (BANDS | {"scl": "SCL"}).items():
        size = side // 2 if key == "scl" else side
        surface = zoom(rng.random((32, 32)), size / 32, order=1)
        values = (1200 + 3000 * surface + rng.normal(0, 40, surface.shape)).astype("u2")
        if key == "scl":
            values = np.where(surface > 0.65, 9, 4).astype("u1")
        transform = Affine(10 * side / size, 0, 500_000, 0, -10 * side / size, 5_000_000)
        grid = {"width": size, "height": size, "crs": "EPSG:32633", "transform": transform}
        with rasterio.open(
            directory / f"{name}.{suffix}",
            "w",
            count=1,
            dtype=values.dtype,
            **grid,
            **FORMATS[suffix],
        ) as file:
            file.write(values, 1)
        scaling = {} if key == "scl" else {"scale": 1e-4, "offset": -0.1}
        assets[key] = {
            "type": "image/tiff; application=geotiff" if suffix == "tif" else "image/jp2",
            "roles": ["data"],
            "proj:shape": [size, size],
            "proj:transform": transform[:6],
            "raster:bands": [{"nodata": 0, "data_type": values.dtype.name, **scaling}],
        }
    items = []
    for day in pd.date_range("2023-01-01", periods=date_count, freq="5D").strftime("%F"):
        item_assets = {}
        for key, name in (BANDS | {"scl": "SCL"}).items():
            link = directory / f"{day}_{name}.{suffix}"
            os.link(directory / f"{name}.{suffix}", link)
            item_assets[key] = assets[key] | {"href": link.name}
        items.append(
            {
                "type": "Feature",
                "stac_version": "1.0.0",
                "stac_extensions": [
                    f"https://stac-extensions.github.io/{name}/v1.1.0/schema.json"
                    for name in ("projection", "raster")
                ],
                "id": day,
                "geometry": None,
                "links": [],
                "properties": {"datetime": f"{day}T10:00:00Z", "proj:epsg": 32633},
                "assets": item_assets,
            }
        )
    (directory / "items.json").write_text(
        json.dumps({"type": "FeatureCollection", "features": items})
    )


def ingest_items(clock, directory, store):
    items = _load_items(directory)
    with clock():
        geohsi.write_zarr(geohsi.open_series(items), store)
    return _format_mean(geohsi.open_series(store).sel(band="red"))


def ingest_with_odc_stac(clock, directory, store, *, calibrated):
    """Write masked reflectance, or the stored integers, in chunks of a date and 1024 pixels."""
    import odc.stac
    import xarray as xr

    items = _load_items(directory)
    with clock():
        cube = odc.stac.load(items, resolution=10, chunks={"time": 1, "y": 1024, "x": 1024})
        if calibrated:
            bands = cube[list(BANDS)]
            is_clear = cube.scl.isin([4, 5, 6, 7]) & (bands != 0)
            cube = (bands.astype("f4") * np.float32(1e-4) - np.float32(0.1)).where(is_clear)
        cube.drop_attrs().to_zarr(store, consolidated=False)
    return _format_mean(xr.open_zarr(store, consolidated=False).red) if calibrated else None


def _load_items(directory):
    items = pystac.ItemCollection.from_file(directory / "items.json")
    for item in items:
        for asset in item.assets.values():
            asset.href = str(directory / asset.href)
    return items


def _format_mean(red):
    return f"mean red {float(red[0, :256, :256].mean()):.5f}"
