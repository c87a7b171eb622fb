"""Small generated files and objects. Scenes are never square: that would hide swapped axes."""

from contextlib import contextmanager

import dask
import h5py
import numpy as np
import pandas as pd
import rasterio
import torch
import xarray as xr
from affine import Affine

import geohsi
from geohsi.grid import Grid

TRANSFORM = Affine(2, 0, 500_000, 0, -2, 4_100_000)
CRS = "EPSG:32615"
BANDS = ["blue", "green", "red", "nir"]


def make_pixels(shape=(5, 12, 17), dtype="int16", seed=0):
    return np.random.default_rng(seed).integers(1, 5000, shape).astype(dtype)


def write_tiff(path, values, transform=TRANSFORM, crs=CRS, *, edit=None, **profile):
    values = values if values.ndim == 3 else values[None]
    count, height, width = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, values.dtype, **profile
    ) as file:
        file.write(values)
        if edit:
            edit(file)
    return path


def write_mat73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name.replace("__", "/")] = array.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def make_raster(values, transform=TRANSFORM, crs=CRS, **coords):
    grid = Grid(values.shape[-2:], transform, crs and rasterio.CRS.from_string(crs))
    return xr.DataArray(
        values, grid.build_coords() | coords, ("time", "band", "y", "x")[-values.ndim :]
    )


def make_striped_scene(n_bands=24, shape=(21, 30), lidar=True):
    """Three stripes of classes 10, 40 and 300. With LiDAR, the last two differ only in height."""
    rng = np.random.default_rng(0)
    stripe = np.broadcast_to(np.arange(shape[1]) * 3 // shape[1], shape)
    means = rng.uniform(1000, 3000, (n_bands, 3))[:, stripe.clip(0, 1) if lidar else stripe]
    spectra = make_raster(
        (means + rng.normal(0, 100, means.shape)).astype("f4"),
        wavelength=("band", np.linspace(400, 900, n_bands)),
    )
    heights = make_raster((10 * (stripe == 2) + rng.normal(0, 0.3, shape)).astype("f4"))
    scene = geohsi.open_scene(spectra, lidar=heights if lidar else None)
    names = {10: "water", 40: "road", 300: "roof"}
    codes = make_raster(np.array(list(names))[stripe])
    return scene, geohsi.open_labels(codes, like=scene, classes=names)


def make_field_scene(shape=(72, 96), size=12, noise=500, seed=0):
    """A patchwork of four classes, whose spectra are the same for any seed, under much noise."""
    means, rng = np.random.default_rng(9).uniform(4000, 5000, (8, 4)), np.random.default_rng(seed)
    classes = rng.integers(4, size=np.floor_divide(shape, size)).repeat(size, 0).repeat(size, 1)
    spectra = means[:, classes] + rng.normal(0, noise, (8, *shape))
    return geohsi.open_scene(make_raster(spectra)), make_raster(classes + 1)


def make_seasonal_cube(n_dates=40, shape=(9, 14), step=9, cloud=0.25):
    """Two kinds of season, west and east, with noise and scattered gaps."""
    rng = np.random.default_rng(0)
    days = np.sort(rng.choice(n_dates * step, n_dates, replace=False))
    peak = np.where(np.arange(shape[1]) < shape[1] // 2, 120, 240)
    season = np.cos((days[:, None, None, None] - peak) * 2 * np.pi / 365)
    values = 0.2 + season * np.array([-0.02, 0.01, -0.05, 0.12])[:, None, None]
    values = values + rng.normal(0, 0.01, (n_dates, 4, *shape))
    values = np.where(rng.random((n_dates, 1, *shape)) < cloud, np.nan, values)
    time = pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")
    return make_raster(values.astype("f4"), time=time, band=BANDS).rename("reflectance")


def randomize_parameters(network):
    """In eval mode, with batch statistics and gates that are not their neutral first values."""
    for name, tensor in network.state_dict().items():
        if tensor.ndim < 2 and tensor.is_floating_point():
            low = 0.3 if name.endswith(("running_var", "weight")) else -0.5
            tensor.copy_(torch.empty_like(tensor).uniform_(low, low + 1))
    return network.eval()


def predict_by_window(scene, model):
    windows = model.features(scene).hsi.windows(model.window, edge=model.edge)
    inputs = [torch.tensor(array.to_numpy()).flatten(0, 1) for array in windows.values()]
    with torch.inference_mode():
        probabilities = model.network(*inputs).softmax(dim=1)
    return probabilities.T.reshape(-1, scene.sizes["y"], scene.sizes["x"]).numpy()


@contextmanager
def forbid_compute():
    def refuse(*args, **kwargs):
        raise AssertionError("A lazy call computed.")

    with dask.config.set(scheduler=refuse):
        yield
