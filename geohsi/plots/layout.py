"""What the plots share: figure sizes, legends, and map axes with a scale bar."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from pyproj import CRS, Transformer

from ..grid import Grid

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

FigureSize = tuple[float, float]  # inches

BLUE, ORANGE, GREEN = "#1f6fd0", "#e8710a", "#2e9147"
MAX_LEGEND_ENTRIES = 40
CHARACTER_WIDTH_INCHES = 0.07

_MAX_LABEL_LENGTH = 32
_LEGEND_ENTRIES_PER_COLUMN = 20
_LEGEND_CHARACTERS_PER_ROW = 120
_LEGEND_HANDLE_CHARACTERS = 6
_X_AXIS_HEIGHT_INCHES = 30 / 72
_WIDE_ASPECT_RATIO = 2.2  # above this ratio of width to height, a legend goes below the image
_MAX_SCALE_BAR_FRACTION = 0.3  # of the image's width
_UNIT_SYMBOLS = {"metre": "m", "degree": "°", "foot": "ft", "US survey foot": "US ft"}


def get_axes(ax: "Axes | None", size: FigureSize) -> "Axes":
    """Return `ax`, or if it is None the axes of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="compressed")[1]


def truncate_label(label: str) -> str:
    """Shorten a class name that would leave no room for the plot."""
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def select_most_frequent(counts: np.ndarray) -> np.ndarray:
    """Return the ascending indexes of the largest `counts`, as many as a legend can list."""
    return np.sort(np.argsort(-counts, kind="stable")[:MAX_LEGEND_ENTRIES])


def compute_legend_width(labels: Sequence[str]) -> float:
    """Return the width in inches of a legend beside the axes."""
    column_count = math.ceil(min(len(labels), MAX_LEGEND_ENTRIES) / _LEGEND_ENTRIES_PER_COLUMN)
    label_length = max((len(truncate_label(label)) for label in labels), default=0)
    return column_count * (0.6 + CHARACTER_WIDTH_INCHES * label_length)


def draw_legend(
    ax: "Axes",
    handles: Sequence["Artist"],
    labels: Sequence[str],
    *,
    class_count: int,
    below: bool = False,
) -> None:
    """Draw a legend beside or below the axes, with a title if it omits some of the classes."""
    from matplotlib.transforms import ScaledTranslation

    labels = [truncate_label(label) for label in labels]
    position: dict[str, Any]
    if below:
        offset = -_X_AXIS_HEIGHT_INCHES if ax.axison else 0
        entry_length = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
        position = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "bbox_transform": ax.transAxes
            + ScaledTranslation(0, offset, ax.figure.dpi_scale_trans),
            "ncols": _LEGEND_CHARACTERS_PER_ROW // entry_length,
        }
    else:
        column_count = math.ceil(len(labels) / _LEGEND_ENTRIES_PER_COLUMN)
        position = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "ncols": column_count}
    title = None
    if len(labels) < class_count:
        title = f"The {len(labels)} most frequent of {class_count} classes"
    legend = ax.legend(
        handles,
        labels,
        title=title,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        handlelength=1.2,
        **position,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def is_wide(grid: Grid) -> bool:
    """Return whether a legend or colour bar belongs below an image of `grid`."""
    return _compute_aspect_ratio(grid) > _WIDE_ASPECT_RATIO


def compute_image_size(grid: Grid, legend_width: float = 0) -> FigureSize:
    """Return the size of a figure with an image of `grid`, its axes and a legend."""
    aspect_ratio = _compute_aspect_ratio(grid)
    if is_wide(grid):
        return 12, 11.3 / aspect_ratio + 1 + 0.7 * legend_width
    return max(5.3 * aspect_ratio, 2) + 0.7 + legend_width, 5.9


def draw_raster(ax: "Axes", image: np.ndarray, grid: Grid, **style: Any) -> "AxesImage":
    """Draw `image` over `grid` with north up, or by row and column if it has no transform."""
    from matplotlib.transforms import Affine2D

    (height, width), transform = grid.shape, grid.transform
    if transform is None:
        ax.set_axis_off()
        extent = (-0.5, width - 0.5, height - 0.5, -0.5)
        return ax.imshow(image, origin="upper", extent=extent, **style)

    if transform.b or transform.d:  # rotated
        extent = (0, width, height, 0)
        style["transform"] = Affine2D(np.reshape(tuple(transform), (3, 3))) + ax.transData
    else:
        (left, top), (right, bottom) = transform @ (0, 0), transform @ (width, height)
        extent = (left, right, bottom, top)
    artist = ax.imshow(image, origin="upper", extent=extent, aspect=_get_y_scale(grid), **style)
    west, south, east, north = grid.bounds
    ax.set(xlim=(west, east), ylim=(south, north))
    _style_ticks(ax, grid)
    if grid.crs:
        _label_axes(ax, CRS.from_user_input(grid.crs))
        _draw_scale_bar(ax, grid)
    return artist


def _get_y_scale(grid: Grid) -> float:
    """Return the ground length of one unit of y, relative to that of one unit of x."""
    if not (grid.crs and grid.crs.is_geographic):
        return 1
    _, south, _, north = grid.bounds
    return 1 / np.cos(np.radians((south + north) / 2))


def _compute_aspect_ratio(grid: Grid) -> float:
    """Return the width of the drawn grid divided by its height."""
    if grid.transform is None:
        return grid.shape[1] / grid.shape[0]
    west, south, east, north = grid.bounds
    return (east - west) / (north - south) / _get_y_scale(grid)


def _style_ticks(ax: "Axes", grid: Grid) -> None:
    aspect_ratio = _compute_aspect_ratio(grid)
    ax.locator_params("x", nbins=int(np.clip(6 * aspect_ratio, 1, 7)), min_n_ticks=1)
    ax.locator_params("y", nbins=int(np.clip(8 / aspect_ratio, 1, 5)), min_n_ticks=1)
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.tick_params(labelsize="small", color="0.5")
    ax.tick_params("y", labelrotation=90)
    for label in ax.get_yticklabels():
        label.set_verticalalignment("center")
    ax.spines[:].set(color="0.5", linewidth=0.6)


def _label_axes(ax: "Axes", crs: CRS) -> None:
    unit_name = crs.axis_info[0].unit_name
    unit = _UNIT_SYMBOLS.get(unit_name, unit_name)
    x_name, y_name = ("Longitude", "Latitude") if crs.is_geographic else ("Easting", "Northing")
    crs_suffix = "" if crs.name in ("unknown", "unnamed") else f", {crs.name}"
    ax.set_xlabel(f"{x_name} ({unit}){crs_suffix}", fontsize="small", parse_math=False)
    ax.set_ylabel(f"{y_name} ({unit})", fontsize="small", parse_math=False)


def _draw_scale_bar(ax: "Axes", grid: Grid) -> None:
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    metres_per_unit = _compute_metres_per_unit(grid)
    if not 0 < metres_per_unit < np.inf:
        return
    west, south, east, north = grid.bounds
    max_metres = _MAX_SCALE_BAR_FRACTION * (east - west) * metres_per_unit
    magnitude = 10 ** np.floor(np.log10(max_metres))
    metres = magnitude * max((step for step in (2, 5) if step * magnitude <= max_metres), default=1)
    figure_height = max(north - south, (east - west) / _get_y_scale(grid) / _WIDE_ASPECT_RATIO)
    bar = AnchoredSizeBar(
        ax.transData,
        metres / metres_per_unit,
        f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m",
        "lower left",
        pad=0.35,
        size_vertical=0.007 * figure_height,
        fontproperties={"size": "small"},
    )
    bar.patch.set(alpha=0.85, linewidth=0)
    ax.add_artist(bar)


def _compute_metres_per_unit(grid: Grid) -> float:
    """Return the geodesic length of one unit of x at the centre: not 1 m in Web Mercator."""
    crs = CRS.from_user_input(grid.crs)
    geod = crs.get_geod()
    if geod is None:
        return crs.axis_info[0].unit_conversion_factor
    west, south, east, north = grid.bounds
    x, y, step = (west + east) / 2, (south + north) / 2, (east - west) / 100
    transformer = Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    return geod.line_length(*transformer.transform([x, x + step], [y, y])) / step
