"""Plots of the fractions that spectral unmixing gives."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, format_list
from ..grid import Grid
from ..io.formats.detection import Source
from ..postprocessing.opening import convert_to_values, open_array
from .layout import draw_raster, truncate_label
from .rasters import compute_overview

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANEL_COUNT = 24

_PANEL_AREA = 11  # square inches
_FIGURE_ASPECT_RATIO = 1.5  # that the arrangement of the panels aims for
_MARGIN_INCHES = 1


def plot_fractions(
    fractions: Source, labels: Sequence[str] | None = None, *, colors: Any = "viridis"
) -> "Figure":
    """Draw a map of each class's fraction, all on one colour scale from 0 to 1.

    Parameters
    ----------
    fractions
        The result of `unmix_spectra` or its ``fraction(label, y, x)``, or the path that either was
        written to. Nodata is transparent. A lazy array is computed, so draw a large one from disk.
    labels
        The classes to draw, at most 24. By default all of them.
    colors
        A matplotlib colour map or its name.

    Returns
    -------
    matplotlib.figure.Figure
        With a panel for each class, as for `plot_scene`.
    """
    import matplotlib.pyplot as plt

    try:
        colormap = plt.get_cmap(colors)
    except (TypeError, ValueError):
        raise build_argument_error("colors", "a colour map, such as viridis", colors) from None
    array = _open_fractions(fractions, labels)
    grid, overview = Grid.from_xarray(array), compute_overview(array)

    panel_count, aspect_ratio = len(array), grid.shape[1] / grid.shape[0]
    panel_height = math.sqrt(_PANEL_AREA / aspect_ratio)
    row_count, column_count = _arrange_panels(panel_count, aspect_ratio)
    width = column_count * panel_height * aspect_ratio + 2 * _MARGIN_INCHES
    height = row_count * panel_height + _MARGIN_INCHES
    figure = plt.figure(figsize=(width, height), layout="compressed")
    for index, name in enumerate(array.label.to_numpy()):
        ax = figure.add_subplot(row_count, column_count, index + 1)
        image = overview.isel(label=index).to_numpy()
        artist = draw_raster(
            ax, image, grid, cmap=colormap, vmin=0, vmax=1, interpolation="nearest"
        )
        ax.set_title(truncate_label(name), fontsize="medium", parse_math=False)
        ax.label_outer()
    figure.colorbar(artist, ax=figure.axes, aspect=30, shrink=0.8, label="Fraction")
    return figure


def _open_fractions(fractions: Source, labels: Sequence[str] | None) -> xr.DataArray:
    """Return the lazy ``(label, y, x)`` of the classes `labels`, with their names as ``label``."""
    variable = "fraction" if isinstance(fractions, xr.Dataset) else None
    if isinstance(fractions, str | os.PathLike):
        if Path(fractions, "fraction.tif").is_file():  # a directory from `write_geotiff`
            fractions = Path(fractions, "fraction.tif")
        elif Path(fractions).suffix == ".zarr":
            variable = "fraction" if Path(fractions, "fraction").is_dir() else None
    array, name = open_array(fractions, variable, "values")
    if array.ndim == 2 and "label" in array.coords:
        array = array.expand_dims("label")
    if array.ndim != 3:
        raise GeohsiError(
            f"fractions must have dimensions (label, y, x), got ({format_list(array.dims)})."
        )
    class_dim = array.dims[0]
    names = array["class_name" if "class_name" in array.coords else class_dim].to_numpy()
    names = names.astype(str).tolist()
    array = convert_to_values(array, name).assign_coords({class_dim: names})
    array = array.rename({class_dim: "label"})

    if labels is not None:
        requested = [labels] if isinstance(labels, str) else list(map(str, labels))
        if not requested or not set(requested) <= set(names):
            raise build_argument_error("labels", f"some of {format_list(names, 20)}", labels)
        array = array.sel(label=requested)
    if len(array) > MAX_PANEL_COUNT:
        raise GeohsiError(
            f"fractions has {len(array)} classes. Choose at most {MAX_PANEL_COUNT} with ",
            Argument("labels"),
            ".",
        )
    return array


def _arrange_panels(panel_count: int, aspect_ratio: float) -> tuple[int, int]:
    """Return the rows and columns of a figure that is about landscape and has few empty cells."""

    def compute_cost(shape: tuple[int, int]) -> float:
        row_count, column_count = shape
        distortion = math.log(column_count * aspect_ratio / row_count / _FIGURE_ASPECT_RATIO)
        return abs(distortion) + 2 * (row_count * column_count / panel_count - 1)

    shapes = [(math.ceil(panel_count / count), count) for count in range(1, panel_count + 1)]
    return min(shapes, key=compute_cost)
