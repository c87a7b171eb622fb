"""Benchmark jobs on series, and their baselines."""

from collections import defaultdict
from functools import reduce
from importlib import import_module

import numpy as np
import rioxarray
import xarray as xr

import geohsi


def load_cube(store, gaps=None):
    """Load the cube into memory.

    If `gaps` is given, return instead the 24 clearest dates of its first year, filled and then
    with a fifth of the values masked: whole dates for "days", and half images for "clouds".
    """
    cube = geohsi.open_series(store).compute()
    if gaps is None:
        return cube
    year = cube.sel(time=slice(None, cube.time[0] + np.timedelta64(364, "D")))
    clearest_dates = np.argsort(-year.count(["band", "y", "x"]).values)[:24]
    cube = year.isel(time=np.sort(clearest_dates)).sits.reconstruct(method="linear").compute()
    cube = cube.fillna(cube.mean(["y", "x"]))  # the pixels outside the site's outline
    date_index = xr.DataArray(np.arange(24), dims="time")
    if gaps == "days":
        return cube.where(date_index % 5 != 2)
    is_in_cloudy_half = (cube.x < cube.x.mean()) ^ (date_index % 2 == 0)
    return cube.where(~((date_index % 5 < 2) & is_in_cloudy_half))


def fill_gaps(clock, store, gaps=None, model_path=None, method="auto"):
    cube = load_cube(store, gaps)
    model = None if model_path is None else geohsi.load_model(model_path)
    with clock():
        cube.sits.reconstruct(model, method=method).compute()
    return f"{float(cube.isnull().mean()):.0%} missing"


def embed_cube(clock, store, model_path, gaps=None):
    cube, model = load_cube(store, gaps), geohsi.load_model(model_path)
    with clock():
        cube.sits.embed(model).compute()


def run_transformer(clock, store, gaps=None):
    """Time four transformer layers of SITS-BERT's size, over each pixel's whole series."""
    import torch
    from torch import nn

    cube, batch_size = load_cube(store, gaps), 128
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    layer = nn.TransformerEncoderLayer(128, 8, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4).to(device).eval()
    tokens = torch.randn(batch_size, cube.sizes["time"], 128, device=device)
    batch_count = cube.sizes["y"] * cube.sizes["x"] / batch_size
    with torch.inference_mode():
        clock.extrapolate(lambda: encoder(tokens)[0, 0].cpu(), batch_count)


def interpolate_with_xarray(clock, store):
    cube = load_cube(store)
    with clock():
        cube.interpolate_na("time")


def ingest_series(clock, delivery, output):
    with clock():
        geohsi.write_zarr(geohsi.open_series(delivery), output)


def ingest_with_rioxarray(clock, delivery, output):
    """Open, mask and warp each scene with rioxarray, merge by day, and write."""
    images_by_date, like = defaultdict(list), None
    with clock():
        for path in sorted(delivery.rglob("*_SR*.tif"), key=lambda path: path.name):
            udm2 = next(path.parent.glob(path.name.split("_3B_")[0] + "_3B_udm2*.tif"))
            image = rioxarray.open_rasterio(path, masked=True) / 10_000
            image = image.where(rioxarray.open_rasterio(udm2).values[0] == 1)
            like = image if like is None else like
            if (image.rio.crs, image.rio.bounds()) != (like.rio.crs, like.rio.bounds()):
                image = image.rio.reproject_match(like)
            images_by_date[path.name[:8]].append(image)
        mosaics = [reduce(xr.DataArray.fillna, images) for images in images_by_date.values()]
        cube = xr.concat(mosaics, "time").drop_attrs().to_dataset(name="reflectance")
        cube.to_zarr(output, consolidated=False)


def pretrain_one_epoch(clock, store):
    """Time sampling 1,024 pixels, and one epoch on them."""
    import_module("torch")
    with clock():
        geohsi.open_series(store).sits.pretrain(pixels=1024, epochs=1)


def fill_to_store(clock, store, output, model_path, method):
    model = None if model_path is None else geohsi.load_model(model_path)
    with clock():
        filled = geohsi.open_series(store).sits.reconstruct(model, method=method)
        geohsi.write_zarr(filled, output)


def write_weekly_ndvi(clock, delivery, output, method):
    """Time fitting and writing, directly from the delivery's files."""
    with clock():
        cube = geohsi.open_series(delivery, bands=["red", "nir"])
        weekly = cube.sits.reconstruct(times="7D", method=method, progress=False)
    fit_seconds = clock.seconds
    with clock():
        red, nir = (weekly.sel(band=band, drop=True) for band in ("red", "nir"))
        geohsi.write_zarr(((nir - red) / (nir + red)).rename("ndvi"), output)
    clock.seconds += fit_seconds
    return f"{fit_seconds:.0f} s to fit"
