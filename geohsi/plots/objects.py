"""Plots of the outlines of objects or crowns over a scene."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from affine import Affine

from ..core.errors import build_argument_error
from ..grid import Grid
from ..io.formats.detection import Source
from ..postprocessing.object_ids import NO_OBJECT, align_ids, convert_to_ids
from ..postprocessing.opening import open_array
from ..spectral.scene import Scene
from .rasters import plot_map, plot_scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_OUTLINE_GRID_SIZE = 1000  # pixels on a side; finer outlines would cover the image
_MIN_LINE_WIDTH, _MAX_LINE_WIDTH = 0.2, 1.2  # points
_LINE_WIDTH_TIMES_GRID_SIZE = 150


def plot_outlines(
    objects: Source,
    scene: Scene,
    colors: str | Sequence[float] = "true",
    *,
    line_color: Any = "yellow",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the outlines of objects or crowns over a scene.

    Parameters
    ----------
    objects
        Integer ids ``(y, x)``, as an array or a path.
    scene
        A scene or one date of a cube, drawn as by `plot_scene`; or a single layer, such as the
        canopy height or a class map, drawn as by `plot_map`. Pass a crop of it to zoom in.
    colors
        The bands of a scene to draw, as for `plot_scene`.
    line_color
        A matplotlib colour for the outlines.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        As for `plot_scene`.
    """
    from matplotlib.colors import is_color_like

    if not is_color_like(line_color):
        raise build_argument_error("line_color", "a colour such as white or #1f6fd0", line_color)
    array, name = open_array(objects, holds="classes")
    grid = Grid.from_xarray(scene)
    step = math.ceil(max(grid.shape) / _MAX_OUTLINE_GRID_SIZE)
    ids = align_ids(convert_to_ids(array, name), grid, name)[::step, ::step].to_numpy()
    columns, rows = _list_outline_points(ids) * step
    # Without georeferencing, `draw_raster` puts the centres of pixels at whole numbers.
    x, y = (grid.transform or Affine.translation(-0.5, -0.5)) @ (columns, rows)

    if isinstance(scene, xr.DataArray) and scene.size == math.prod(grid.shape):
        ax = plot_map(scene, ax=ax)
    else:
        ax = plot_scene(scene, colors, ax=ax)
    width = np.clip(_LINE_WIDTH_TIMES_GRID_SIZE / max(ids.shape), _MIN_LINE_WIDTH, _MAX_LINE_WIDTH)
    ax.plot(x, y, color=line_color, linewidth=width, scalex=False, scaley=False)
    return ax


def _list_outline_points(ids: np.ndarray) -> np.ndarray:
    """Return the columns and rows ``(2, point)`` of all outlines, as one line with NaN breaks."""
    padded = np.pad(ids, 1, constant_values=NO_OBJECT)
    horizontal = _list_run_points(padded[:-1, 1:-1] != padded[1:, 1:-1])
    vertical = _list_run_points((padded[1:-1, :-1] != padded[1:-1, 1:]).T)
    return np.hstack([horizontal, vertical[::-1]])


def _list_run_points(is_edge: np.ndarray) -> np.ndarray:
    """Return the start, the end and a NaN for each run of true values along a row."""
    rows, columns = np.nonzero(np.diff(is_edge, prepend=False, append=False))
    points = np.full((2, len(rows) // 2, 3), np.nan)
    points[..., :2] = np.reshape([columns, rows], (2, -1, 2))
    return points.reshape(2, -1)
