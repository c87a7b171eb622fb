"""The metadata of a written GeoTIFF: its georeferencing, its bands and a map's legend."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
import xarray as xr

from ...core.legend import Legend
from ...core.values import get_quantity
from ...grid import Grid
from ...grid.dates import DATE_UNITS
from ..formats.gdal import CLASS_CODES_TAG, CLASS_NAME_TAG_PREFIX, QUANTITY_TAG, WINDOW_TAG
from ..formats.units import convert_to_nanometres

DURATION_UNITS = "days"

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_PALETTE_DTYPES = (np.uint8, np.uint16)


@contextmanager
def create_tiled_geotiff(
    path: Path, array: xr.DataArray, grid: Grid, tags: dict[str, str]
) -> Iterator[rasterio.io.DatasetWriter]:
    """Create an empty, uncompressed GeoTIFF with the metadata of `array` (file, band, y, x)."""
    nodata = array.rio.nodata
    if nodata is None and array.dtype.kind == "f":
        nodata = np.nan
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        count=array.shape[1],
        height=grid.shape[0],
        width=grid.shape[1],
        dtype=array.dtype,
        crs=grid.crs,
        transform=grid.transform,
        nodata=nodata,
        photometric="minisblack",  # or three and four bands of bytes become RGB and RGBA
        interleave="band",
        tiled=True,
        bigtiff="if_safer",
    ) as dataset:
        dataset.update_tags(**tags)
        _write_band_metadata(dataset, array)
        _write_legend(dataset, array)
        if quantity := get_quantity(array):
            dataset.update_tags(1, **{QUANTITY_TAG: quantity})
        if "window" in array.attrs:
            dataset.update_tags(1, **{WINDOW_TAG: array.attrs["window"]})
        yield dataset


def write_category_names(array: xr.DataArray, path: Path) -> None:
    """Write a map's class names to the ``.aux.xml`` file at `path`, where GIS programs look."""
    legend = Legend.from_attrs(array.attrs)
    if not legend.names or array.dtype not in _PALETTE_DTYPES:
        return
    names = dict(zip(legend.codes, legend.names, strict=True))
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for code in range(max(names) + 1):
        category = ElementTree.SubElement(categories, "Category")
        category.text = _INVALID_XML_CHARACTERS.sub(" ", names.get(code, ""))
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


def _write_band_metadata(dataset: rasterio.io.DatasetWriter, array: xr.DataArray) -> None:
    band_dim = array.dims[1]
    coords = {name: coord for name, coord in array.coords.items() if coord.dims == (band_dim,)}
    name_key = "class_name" if band_dim == "label" else "band_name"
    band_names = coords.get(name_key, coords.get(band_dim))
    if band_names is not None:
        dataset.descriptions = [str(name) for name in band_names.to_numpy()]
    elif quantity := get_quantity(array):
        dataset.descriptions = [quantity] * dataset.count
    if array.attrs.get("units") in (DATE_UNITS, DURATION_UNITS):
        dataset.units = [array.attrs["units"]] * dataset.count
    if "good_band" in coords:
        for band, is_good in enumerate(coords["good_band"].to_numpy().astype(float), 1):
            dataset.update_tags(band, bbl=is_good)
    if "wavelength" in coords:
        units = str(coords["wavelength"].attrs.get("units", ""))
        wavelengths = convert_to_nanometres(coords["wavelength"].to_numpy(), units)
        for band, wavelength in enumerate(() if wavelengths is None else wavelengths, 1):
            # Nanometres are stored too, since converting back from micrometres is not exact.
            dataset.update_tags(band, wavelength=wavelength, wavelength_units="Nanometers")
            dataset.update_tags(band, "IMAGERY", CENTRAL_WAVELENGTH_UM=f"{wavelength / 1000:.12g}")
    if "fwhm" in coords and coords["fwhm"].attrs.get("units") == "nm":
        for band, width in enumerate(coords["fwhm"].to_numpy(), 1):
            dataset.update_tags(band, "IMAGERY", FWHM_UM=f"{width / 1000:.12g}")


def _write_legend(dataset: rasterio.io.DatasetWriter, array: xr.DataArray) -> None:
    """Write the classes of a map, or those of the bands of probabilities."""
    holds_probabilities = (
        array.dims[1] == "label" and dataset.count > 1 and "class_color" in array.coords
    )
    legend = Legend.from_coords(array) if holds_probabilities else Legend.from_attrs(array.attrs)
    codes = array.label.to_numpy().tolist() if holds_probabilities else legend.codes
    if not codes:
        return
    dataset.update_tags(1, **{CLASS_CODES_TAG: " ".join(map(str, codes))})
    if legend.names:
        names = zip(legend.codes, legend.names, strict=True)
        dataset.update_tags(1, **{f"{CLASS_NAME_TAG_PREFIX}{code}": name for code, name in names})
    if dataset.count == 1 and array.dtype in _PALETTE_DTYPES:
        colors = [(*bytes.fromhex(color.removeprefix("#")), 255) for color in legend.colors]
        dataset.write_colormap(1, dict(zip(legend.codes, colors, strict=True)))
