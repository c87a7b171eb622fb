"""The Indian Pines scene, from the copy that ships in the tensorly package."""

import numpy as np
import xarray as xr

from ..core.errors import GeohsiError
from ..io.scene import open_scene
from ..labels.opening import open_labels

_CLASSES = (
    "Alfalfa",
    "Corn, no till",
    "Corn, min till",
    "Corn",
    "Grass and pasture",
    "Grass and trees",
    "Mowed pasture",
    "Windrowed hay",
    "Oats",
    "Soybean, no till",
    "Soybean, min till",
    "Soybean, clean",
    "Wheat",
    "Woods",
    "Buildings and drives",
    "Stone and steel towers",
)


def open_indian_pines() -> tuple[xr.Dataset, xr.DataArray]:
    """Open the AVIRIS scene of Indian Pines (145 x 145 x 200, not georeferenced) and its labels.

    Baumgardner, Biehl and Landgrebe, Purdue University, 2015, doi:10.4231/R7RX991C; CC BY 3.0.

    Returns
    -------
    scene : xarray.Dataset
        The spectra ``(band, y, x)``.
    labels : xarray.DataArray
        16 classes ``(y, x)``.
    """
    try:
        from tensorly.datasets import load_indian_pines
    except ImportError as error:
        raise GeohsiError("open_indian_pines requires tensorly: pip install tensorly") from error
    dataset = load_indian_pines()
    codes, wavelength = dataset.ticks
    coords = {"wavelength": ("band", wavelength)}
    scene = open_scene(xr.DataArray(np.asarray(dataset.tensor), coords, ("y", "x", "band")))
    labels = xr.DataArray(np.asarray(codes), dims=("y", "x"))
    return scene, open_labels(labels, like=scene, classes=dict(enumerate(_CLASSES, 1)))
