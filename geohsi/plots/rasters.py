"""Plots of rasters: a scene, a map of classes or values, and its uncertainty."""

import math
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, format_list, get_option
from ..core.legend import Colors, Legend, drop_inherited_legend
from ..core.values import build_value_array, get_quantity
from ..grid import Grid
from ..grid.dates import DATE_UNITS, decode_dates, encode_dates
from ..io.formats.arrays import decode_array, is_packed
from ..io.formats.detection import Source
from ..io.tiles import read_rasters
from ..postprocessing.classes import get_canonical_codes
from ..postprocessing.opening import (
    NO_CODE,
    Holds,
    convert_to_map,
    convert_to_values,
    get_nodata,
    open_array,
)
from ..spectral.indices import find_band
from ..spectral.scene import Scene, transpose_bands_first
from .layout import (
    MAX_LEGEND_ENTRIES,
    compute_image_size,
    compute_legend_width,
    draw_legend,
    draw_raster,
    get_axes,
    is_wide,
    select_most_frequent,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

COLORBAR_WIDTH_INCHES = 1

_MAX_IMAGE_SIZE = 2000  # pixels on a side
_COMPOSITES = {"true": ("red", "green", "blue"), "false": ("nir", "red", "green")}
_WAVELENGTHS_NM: dict[Any, float] = {"blue": 470, "green": 550, "red": 650, "nir": 850}
_BAND_SYMBOLS = {"blue": "B", "green": "G", "red": "R", "nir": "N"}
_MAX_WAVELENGTH_DISTANCE_NM = 60
_SCENE_PERCENTILES = (2, 98)
_VALUE_PERCENTILES = (0.5, 99.5)
_BLUE_CHANNEL = 2
_MAX_DRAWN_NOVELTY = 2
_MIN_DATE_RANGE_DAYS = 4  # a narrower scale would have ticks within a day
# By whether any value lies below, and whether any lies above, the colour range.
_COLORBAR_EXTENSIONS = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}


def plot_scene(
    scene: Scene, colors: str | Sequence[float] = "true", *, ax: "Axes | None" = None
) -> "Axes":
    """Draw three bands of a scene as a contrast-stretched RGB composite.

    Parameters
    ----------
    scene
        A scene, one date of a cube, or the components from `pca`. Nodata is transparent.
    colors
        ``"true"``, ``"false"`` (near infrared as red), or three wavelengths in nm, for which the
        nearest good bands are used. For a scene without wavelengths, three band numbers. For
        components, three of their numbers, by default ``(0, 1, 2)``.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        In map coordinates with north up, and with a scale bar. A grid without georeferencing is
        drawn by row and column.
    """
    spectra: Any = scene.get("spectra") if isinstance(scene, xr.Dataset) else scene
    is_components = "component" in getattr(spectra, "dims", ())
    if is_components:
        spectra = spectra.rename(component="band")
    _check_dims("scene (or one date of a cube)", spectra, ("band", "y", "x"))
    select_bands = _select_components if is_components else select_composite_bands
    composite = transpose_bands_first(spectra)[select_bands(spectra, colors)]
    values = decode_array(compute_overview(composite)).to_numpy()
    image = convert_to_rgba(values, preserve_hues=not is_components)

    grid = Grid.from_xarray(spectra)
    ax = get_axes(ax, compute_image_size(grid))
    draw_raster(ax, image, grid)
    return ax


def plot_map(
    map: Source,
    *,
    ax: "Axes | None" = None,
    legend: bool = True,
    colors: Colors = None,
    holds: Holds | None = None,
) -> "Axes":
    """Draw a class map or labels in their colours, or values or dates with a colour bar.

    Parameters
    ----------
    map
        Codes, values, dates or durations ``(y, x)``, as an array or a path. Nodata is transparent.
        A lazy map is computed, so draw a large one from its file.
    ax
        The axes to draw on. By default, those of a new figure.
    legend
        Whether to list the classes, up to the 40 most frequent, or to draw the colour bar.
    colors
        Colours for some classes, by name or code, or a list with one for each class. For values, a
        matplotlib colour map or its name.
    holds
        ``"classes"`` or ``"values"``. By default a raster without a legend holds classes if it has
        at most 40 distinct values, all of them non-negative whole numbers.

    Returns
    -------
    matplotlib.axes.Axes
        As for `plot_scene`.
    """
    array, name = open_array(_convert_times(map), holds=holds)
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    _check_dims("map", array, ("y", "x"))
    grid, overview = Grid.from_xarray(array), compute_overview(array)
    if _holds_dates(map, array):
        return _plot_dates(convert_to_values(overview, name).to_numpy(), grid, ax, legend, colors)
    if holds == "classes" or (holds is None and _is_categorical(overview)):
        class_map = convert_to_map(overview.chunk(token=uuid.uuid4().hex), name).compute()
        return _plot_classes(class_map, grid, ax, legend, colors)
    label = get_quantity(array) or ""  # an array's name outlives arithmetic, so it may mislead
    values = convert_to_values(overview, name).to_numpy()
    return _plot_values(values, grid, ax, label if legend else None, colors)


def plot_uncertainty(uncertainty: xr.DataArray, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a map's uncertainty, from dark (certain) to bright.

    Parameters
    ----------
    uncertainty
        Values from 0 to 1, ``(y, x)``, from `geohsi.uncertainty`. NaN is transparent.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        As for `plot_scene`.
    """
    _check_dims("uncertainty", uncertainty, ("y", "x"))
    grid, values = Grid.from_xarray(uncertainty), compute_overview(uncertainty).to_numpy()
    ax = get_axes(ax, compute_image_size(grid, COLORBAR_WIDTH_INCHES))
    artist = draw_raster(ax, values, grid, cmap="viridis", vmin=0, vmax=1)
    method = f" ({uncertainty.name})" if uncertainty.name in ("entropy", "margin") else ""
    _draw_colorbar(ax, artist, grid, f"Uncertainty{method}")
    return ax


def plot_novelty(novelty: xr.DataArray, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a model's novelty ``(y, x)``: blue below the threshold of 1, and red above it."""
    _check_dims("novelty", novelty, ("y", "x"))
    grid, values = Grid.from_xarray(novelty), compute_overview(novelty).to_numpy()
    ax = get_axes(ax, compute_image_size(grid, COLORBAR_WIDTH_INCHES))
    artist = draw_raster(ax, values, grid, cmap="coolwarm", vmin=0, vmax=_MAX_DRAWN_NOVELTY)
    _draw_colorbar(ax, artist, grid, "Novelty", extend="max", ticks=[0, 1, _MAX_DRAWN_NOVELTY])
    return ax


def _convert_times(map: Source) -> Source:
    """Return an xarray object of dates or durations in days, and any other source unchanged."""
    if isinstance(map, xr.Dataset):
        return map.map(_convert_times)
    if not isinstance(map, xr.DataArray) or map.dtype.kind not in "mM":
        return map
    if map.dtype.kind == "M":
        return xr.DataArray(
            encode_dates(map.data), map.coords, map.dims, attrs={"units": DATE_UNITS}
        )
    return build_value_array(map.data / np.timedelta64(1, "D"), map.dims, map.coords, "Days")


def _holds_dates(map: Source, array: xr.DataArray) -> bool:
    """Return whether `array`, which was opened from `map`, holds days since 1970."""
    if isinstance(map, xr.DataArray | xr.Dataset) or array.dtype.kind != "f":
        return array.attrs.get("units") == DATE_UNITS
    return np.dtype(read_rasters(map, None)[0].dtype).kind == "M"


def _check_dims(parameter: str, array: object, dims: tuple[str, ...]) -> None:
    if not isinstance(array, xr.DataArray):
        raise GeohsiError(f"{parameter} must be a DataArray, got {type(array).__name__}.")
    if set(array.dims) != set(dims):
        raise GeohsiError(
            f"{parameter} must have dimensions ({format_list(dims)}), got "
            f"({format_list(array.dims)})."
        )


def compute_overview(array: xr.DataArray) -> xr.DataArray:
    """Return the array in memory as (y, x, ...), decimated to at most `_MAX_IMAGE_SIZE`."""
    step = math.ceil(max(array.sizes["y"], array.sizes["x"]) / _MAX_IMAGE_SIZE)
    decimated = array.isel(y=slice(None, None, step), x=slice(None, None, step))
    return decimated.compute().transpose("y", "x", ...)


def _is_categorical(array: xr.DataArray) -> bool:
    """Return whether an in-memory raster has a legend, or only a few values that can be codes."""
    if array.dtype == bool or Legend.from_attrs(drop_inherited_legend(array).attrs).codes:
        return True
    if get_quantity(array) is not None or is_packed(array):
        return False
    values = pd.unique(array.to_numpy().ravel())
    values = values[np.isfinite(values) & (values != get_nodata(array))]
    max_class_count = max(MAX_LEGEND_ENTRIES, len(array.attrs.get("class_codes", ())))
    return len(values) <= max_class_count and bool(((values >= 0) & (values % 1 == 0)).all())


def _plot_classes(
    class_map: xr.DataArray, grid: Grid, ax: "Axes | None", show_legend: bool, colors: Colors
) -> "Axes":
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    is_valid = class_map.to_numpy() != class_map.attrs.get("nodata", NO_CODE)
    legend = Legend.from_attrs(class_map.attrs)
    codes = get_canonical_codes(class_map.to_numpy()[is_valid], legend)
    declared_codes = get_canonical_codes(np.array(legend.codes), legend)
    legend = legend.select_codes([*declared_codes, *np.unique(codes)]).with_colors(colors)
    class_indexes = np.searchsorted(legend.codes, codes)
    image = np.zeros((*class_map.shape, 4), dtype=np.float32)
    image[is_valid] = to_rgba_array(list(legend.colors))[class_indexes]

    legend_width = compute_legend_width(legend.display_names) if show_legend else 0
    ax = get_axes(ax, compute_image_size(grid, legend_width))
    draw_raster(ax, image, grid, interpolation="nearest")
    if show_legend and legend.codes:
        indexes = select_most_frequent(np.bincount(class_indexes, minlength=len(legend.codes)))
        handles = [Patch(color=legend.colors[index]) for index in indexes]
        labels = [legend.display_names[index] for index in indexes]
        draw_legend(ax, handles, labels, class_count=len(legend.codes), below=is_wide(grid))
    return ax


def _plot_values(
    values: np.ndarray,
    grid: Grid,
    ax: "Axes | None",
    label: str | None,
    colors: Any,
    min_range: float = 0,
) -> "Axes":
    """Draw `values` with a colour bar, or without one if `label` is None."""
    from matplotlib import colormaps

    try:
        colormap = colormaps.get_cmap(colors or "viridis")
    except (TypeError, ValueError):
        raise build_argument_error(
            "colors", "a colour map, such as viridis, for values", colors
        ) from None
    image = np.ma.masked_invalid(values)
    valid_values = image.compressed() if image.count() else np.zeros(1)
    minimum, maximum = valid_values.min(), valid_values.max()
    # Percentiles keep a few outliers from compressing all other values into one colour.
    low, high = np.percentile(valid_values, _VALUE_PERCENTILES)
    if low == high:
        low, high = minimum, maximum
    padding = max(min_range - (high - low), 0) / 2
    low, high = low - padding, high + padding

    ax = get_axes(ax, compute_image_size(grid, 0 if label is None else COLORBAR_WIDTH_INCHES))
    artist = draw_raster(
        ax, image, grid, cmap=colormap, vmin=low, vmax=high, interpolation="nearest"
    )
    if label is not None:
        extend = _COLORBAR_EXTENSIONS[bool(minimum < low), bool(maximum > high)]
        _draw_colorbar(ax, artist, grid, label, extend=extend)
    return ax


def _plot_dates(
    days: np.ndarray, grid: Grid, ax: "Axes | None", show_colorbar: bool, colors: Any
) -> "Axes":
    """Draw `days` since 1970 on a scale of dates."""
    from matplotlib.dates import AutoDateLocator, DateFormatter, date2num

    label = "Date" if show_colorbar and np.isfinite(days).any() else None
    values = date2num(decode_dates(days))
    ax = _plot_values(values, grid, ax, label, colors, min_range=_MIN_DATE_RANGE_DAYS)
    if (colorbar := ax.images[-1].colorbar) is not None:
        colorbar.locator = AutoDateLocator(minticks=3, maxticks=8)
        colorbar.formatter = DateFormatter("%Y-%m-%d")
    return ax


def _draw_colorbar(ax: "Axes", artist: "AxesImage", grid: Grid, label: str, **style: Any) -> None:
    if is_wide(grid):
        style |= {"location": "bottom", "shrink": 0.4}
    ax.figure.colorbar(artist, ax=ax, aspect=30, **style).set_label(label, parse_math=False)


def convert_to_rgba(values: np.ndarray, *, preserve_hues: bool = True) -> np.ndarray:
    """Stretch three bands ``(..., 3)`` to colours ``(..., 4)`` from 0 to 1. NaN is transparent."""
    is_valid = np.isfinite(values).all(axis=-1)
    image, pixels = np.zeros((*is_valid.shape, 4), dtype=np.float32), values[is_valid]
    if len(pixels) == 0:
        return image
    low, high = np.percentile(pixels, _SCENE_PERCENTILES, axis=0)
    # A stretch of each band removes haze, which raises the blue minimum, but would turn a uniform
    # forest grey. Without haze, the limits move halfway to common ones, which preserves the hues.
    if preserve_hues and low.argmax() != _BLUE_CHANNEL:
        low, high = (low + low.min()) / 2, (high + high.max()) / 2
    stretched = (pixels - low) / np.where(high > low, high - low, 1)
    image[is_valid, :3] = stretched.clip(0, 1)
    image[is_valid, 3] = 1
    return image


def _select_components(components: xr.DataArray, colors: str | Sequence[float]) -> list[int]:
    """Return the indexes of the components, along ``band``, to draw as red, green and blue."""
    numbers = components.band.to_numpy().tolist()
    if isinstance(colors, str) and colors == "true":
        return np.minimum([0, 1, 2], len(numbers) - 1).tolist()
    if np.shape(colors) != (3,) or not set(colors) <= set(numbers):
        raise build_argument_error(
            "colors", f"three of the components {format_list(numbers)}", colors
        )
    return [numbers.index(number) for number in colors]


def select_composite_bands(spectra: xr.DataArray, colors: str | Sequence[float]) -> list[int]:
    """Return the indexes of the bands to draw as red, green and blue."""
    requested: Any = (
        get_option("colors", colors, _COMPOSITES) if isinstance(colors, str) else colors
    )
    if np.shape(requested) != (3,):
        raise build_argument_error("colors", "'true', 'false' or three wavelengths", colors)
    if "wavelength" in spectra.coords:
        return [_find_nearest_band(spectra, _WAVELENGTHS_NM.get(band, band)) for band in requested]
    indexes_by_band = {band: index for index, band in enumerate(spectra.band.to_numpy().tolist())}
    bands = list(indexes_by_band)
    for name, symbol in _BAND_SYMBOLS.items():  # a sensor's own names, such as B04 for red
        if (index := find_band(spectra, symbol)) is not None:
            indexes_by_band.setdefault(name, index)
    if missing := [band for band in requested if band not in indexes_by_band]:
        raise GeohsiError(
            f"The scene has no wavelengths, and no band {format_list(missing)}. Pass three of its "
            f"bands ({format_list(bands, 4)}) as ",
            Argument("colors"),
            ".",
        )
    return [indexes_by_band[band] for band in requested]


def _find_nearest_band(spectra: xr.DataArray, wavelength_nm: float) -> int:
    wavelengths, is_good = spectra.wavelength.to_numpy(), spectra.coords.get("good_band", True)
    distances = np.where(is_good, np.abs(wavelengths - wavelength_nm), np.inf)
    if distances.min() > _MAX_WAVELENGTH_DISTANCE_NM:
        raise GeohsiError(
            f"The scene has no good band near {wavelength_nm:g} nm. Pass three wavelengths from "
            f"{wavelengths.min():.0f} to {wavelengths.max():.0f} nm as ",
            Argument("colors"),
            ".",
        )
    return int(distances.argmin())
