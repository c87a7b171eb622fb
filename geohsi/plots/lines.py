"""Line plots: class mean spectra, the training loss, and one pixel's time series."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from ..core.errors import GeohsiError, format_list
from ..core.values import get_quantity
from ..grid import Grid
from ..grid.chunks import TileLayout
from ..grid.tiling import gather_pixels
from ..labels.recoding import get_valid_legend
from ..labels.samples import LabelledPixels, resample_labels
from ..metrics.sampling import sample_strata
from ..postprocessing.opening import NO_CODE
from ..spectral.indices import SpectralIndex, compute_index
from ..spectral.scene import Scene, SceneArrays
from ..timeseries.series import Series
from .layout import (
    BLUE,
    GREEN,
    ORANGE,
    FigureSize,
    compute_legend_width,
    draw_legend,
    get_axes,
    select_most_frequent,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ..models.model import Model

_MAX_STEP_RATIO = 3  # a wavelength step of over this many median steps is drawn as a gap
_RUNNING_MEAN_FRACTION = 0.04  # of the training steps
_CHART_SIZE = (7, 4)
_CHANGE_COLOR = "#c62828"
_MAX_UNSAMPLED_PIXELS = 2**20  # of a label raster
_CLASS_SAMPLE_SIZE = 2**14
_DEFAULT_SERIES_BANDS = ("NDVI", "nir")


def plot_spectra(
    scene: Scene, labels: xr.DataArray, *, band: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw the mean spectrum, or the mean time series, of each class or cluster.

    Only the tiles that hold labels are read. On a grid of over a million pixels, each mean is of up
    to 16,384 random pixels.

    Parameters
    ----------
    scene
        A scene, cube or table. A scene's bad and dropped bands are drawn as gaps.
    labels
        Labels, a class map, or the map of `cluster_pixels`. Of more than 40 classes, the most
        frequent are drawn.
    band
        For a series: a band or a spectral index. By default NDVI, if the bands allow it.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        With wavelengths or dates along x, or band numbers if the scene has no wavelengths.
    """
    is_series = isinstance(scene, xr.DataArray) and "time" in scene.dims
    layers = None if is_series else SceneArrays.from_xarray(scene)
    pixels, class_sizes = _find_class_pixels(labels, scene)
    legend = pixels.legend
    if layers is None:
        source = Series.from_xarray(cast(xr.DataArray, scene)).source
        index = select_series_index(source, band)
        series = Series.from_xarray(compute_index(source, index.name))
        means = _compute_class_means(series.values[:, 0], series.tiles, pixels)
        has_data = np.isfinite(means).any(axis=0)
        x, means = series.days.astype("datetime64[D]")[has_data], means[:, has_data]
        x_label, y_label = "", f"Mean {index.name}"
    else:
        means = _compute_class_means(layers.spectra, layers.tiles, pixels)
        x, x_label = get_spectral_axis(layers)
        x, means = insert_gaps(x, np.where(layers.good_band, means, np.nan))
        y_label = "Mean value"

    ax = _get_chart_axes(ax, (7.5 + compute_legend_width(legend.display_names), 4.5))
    indexes = select_most_frequent(class_sizes)
    lines = [ax.plot(x, means[i], color=legend.colors[i], linewidth=1.3)[0] for i in indexes]
    draw_legend(
        ax, lines, [legend.display_names[i] for i in indexes], class_count=len(legend.codes)
    )
    if is_series:
        _format_date_axis(ax)
    ax.set_xlabel(x_label)
    ax.set_ylabel(y_label, parse_math=False)
    return ax


def plot_training(model: "Model", *, ax: "Axes | None" = None) -> "Axes":
    """Draw a model's training loss at each step, and its running mean.

    For an ensemble, such as the default, draw the weight of each member instead.

    Parameters
    ----------
    model
        From any `fit`, `sits.pretrain` or `load_model`.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    history, held_out = getattr(model, "history", ()), getattr(model, "held_out", None)
    if held_out is None and len(history) == 0:
        raise GeohsiError("model has neither training losses nor ensemble weights to plot.")
    if held_out is not None:
        weights = dict(reversed(held_out.mixture_weights.items()))  # the first member goes on top
        ax = _get_chart_axes(ax, _CHART_SIZE)
        ax.barh(list(weights), list(weights.values()), color=BLUE)
        ax.set(xlabel="Weight, from held-out labels", xlim=(0, 1))
        return ax

    losses = pd.Series(history, index=range(1, len(history) + 1))
    window = int(len(losses) * _RUNNING_MEAN_FRACTION) + 1
    running_mean = losses.rolling(window, min_periods=1, center=True).mean()
    ax = _get_chart_axes(ax, _CHART_SIZE)
    ax.plot(losses, color=BLUE, alpha=0.3, linewidth=0.8, label="Each step")
    ax.plot(running_mean, color=BLUE, marker="o" if len(losses) == 1 else "", label="Running mean")
    ax.set(xlabel="Step", ylabel="Training loss", ylim=(0, None))
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    return ax


def plot_series(
    cube: xr.DataArray,
    filled: xr.DataArray | None = None,
    mask: xr.DataArray | None = None,
    *,
    x: float,
    y: float,
    band: str | None = None,
    seasons: xr.Dataset | None = None,
    changes: xr.Dataset | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one pixel's clear, masked and reconstructed values, with its seasons and its change.

    Parameters
    ----------
    cube
        The observations ``(time, band, y, x)``.
    filled
        The result of `cube.sits.reconstruct`, at any dates. Only one tile is computed.
    mask
        The mask that was passed to `reconstruct`. Clear values under it are drawn as "Hidden".
    x, y
        A point in the pixel, in the cube's coordinates.
    band
        A band, or a spectral index such as ``"NDVI"``. By default the index of `seasons`, or
        ``"nir"``, or the first band if there is none of that name.
    seasons
        The result of `cube.sits.extract_phenology`. Each season is shaded from its start to its
        end, with a line at its peak. Only one tile is computed.
    changes
        The result of `cube.sits.detect_changes`. The change is a line, in its interval of dates.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    series = Series.from_xarray(cube)
    if band is None and len(series.bands) > 1:
        band = getattr(seasons, "attrs", {}).get("index")
    if band is None:
        band = "nir" if "nir" in series.bands else series.bands[0]
    filled_series = None if filled is None else Series.from_xarray(filled)
    observed, unmasked, reconstructed, seasons, changes = dask.compute(
        _select_pixel(series, band, x, y),
        _select_pixel(Series.from_xarray(cube, mask), band, x, y),
        None if filled_series is None else _select_pixel(filled_series, band, x, y),
        _select_dates("seasons", seasons, ["start", "peak", "end"], x, y),
        _select_dates("changes", changes, ["date"], x, y),
    )
    dates = series.days.astype("datetime64[D]")

    ax = _get_chart_axes(ax, (10, 3.8))
    ax.plot(dates, unmasked, "o", color="0.15", markersize=3, label="Clear")
    if mask is not None:
        masked = np.where(np.isnan(unmasked), observed, np.nan)
        ax.plot(dates, masked, "o", color=ORANGE, markersize=4, fillstyle="none", label="Hidden")
    if filled_series is not None:
        dates = filled_series.days.astype("datetime64[D]")
        ax.plot(dates, reconstructed, color=BLUE, linewidth=1, zorder=1.9, label="Reconstructed")
    if seasons is not None:
        _mark_seasons(ax, seasons, series.days[[0, -1]].astype("datetime64[D]"))
    if changes is not None:
        _mark_change(ax, changes)
    _format_date_axis(ax)
    index_name = SpectralIndex.from_array(series.source, band).name
    is_reflectance = cube.name == "reflectance" and index_name in series.bands
    label = f"Reflectance ({index_name})" if is_reflectance else get_quantity(cube) or index_name
    ax.set_ylabel(label, parse_math=False)
    # Each season has its own artists, and the legend lists each kind once.
    handles, labels = ax.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    position: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    ax.legend(entries.values(), entries, ncols=len(entries), frameon=False, **position)
    return ax


def select_series_index(source: xr.DataArray, band: str | None) -> SpectralIndex:
    """Return the band or index `band` of a series; by default NDVI, nir or the first band."""
    if band is None:
        with suppress(GeohsiError):
            return SpectralIndex.find_first(source, _DEFAULT_SERIES_BANDS)
        band = str(source.band.to_numpy()[0])
    return SpectralIndex.from_array(source, band)


def get_spectral_axis(layers: SceneArrays) -> tuple[np.ndarray, str]:
    """Return a scene's wavelengths or else its band numbers, and the label of that axis."""
    if layers.wavelength is None:
        return np.arange(1, len(layers.spectra) + 1), "Band"
    return layers.wavelength, "Wavelength (nm)"


def _mark_seasons(ax: "Axes", seasons: xr.Dataset, date_range: np.ndarray) -> None:
    """Shade one pixel's seasons. One without a start or an end runs to the end of `date_range`."""
    columns = (seasons[name].to_numpy().ravel() for name in ("start", "peak", "end"))
    for start, peak, end in zip(*columns, strict=True):
        if np.isnat([start, peak, end]).all():
            continue
        limits = np.where(np.isnat([start, end]), date_range, [start, end])
        ax.axvspan(*limits, color=GREEN, alpha=0.15, linewidth=0, label="Season")
        if not np.isnat(peak):
            ax.axvline(peak, color=GREEN, linewidth=1, linestyle=":", label="Peak")


def _mark_change(ax: "Axes", changes: xr.Dataset) -> None:
    if changes["date"].isnull():
        return
    date: Any = changes["date"].to_numpy()
    label = f"Change ({np.datetime_as_string(date, 'D')})"
    ax.axvline(date, color=_CHANGE_COLOR, linewidth=1.3, label=label)
    if "earliest_date" in changes and "latest_date" in changes:
        limits: Any = changes["earliest_date"].to_numpy(), changes["latest_date"].to_numpy()
        ax.axvspan(*limits, color=_CHANGE_COLOR, alpha=0.15, linewidth=0)


def _format_date_axis(ax: "Axes") -> None:
    from matplotlib.dates import ConciseDateFormatter

    ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _get_chart_axes(ax: "Axes | None", size: FigureSize) -> "Axes":
    ax = get_axes(ax, size)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    return ax


def _find_class_pixels(labels: xr.DataArray, source: Scene) -> tuple[LabelledPixels, np.ndarray]:
    """Return a bounded number of the labelled pixels, and the relative size of each class."""
    pixel_count = source.sizes.get("y", 0) * source.sizes.get("x", 0)
    if pixel_count <= _MAX_UNSAMPLED_PIXELS:
        pixels = LabelledPixels.from_scene(labels, source)
        return pixels, np.bincount(pixels.class_indexes)

    grid = Grid.from_xarray(source)
    raster, nodata = resample_labels(labels, grid)
    nodata = NO_CODE if np.isnan(nodata) else nodata
    raster = da.asarray(raster, name=False).map_blocks(np.nan_to_num, nan=nodata)
    reservoirs = dict(sorted(sample_strata(raster, nodata, grid, _CLASS_SAMPLE_SIZE, 0).items()))
    indexes = [reservoir.pixels for reservoir in reservoirs.values()]
    rows, columns = np.divmod(np.concatenate(indexes), grid.shape[1])
    codes = np.array(list(reservoirs))
    legend = get_valid_legend(labels, codes).select_codes(codes)
    pixel_codes = codes.repeat(list(map(len, indexes)))
    pixels = LabelledPixels(np.zeros_like(rows), rows, columns, pixel_codes, legend)
    return pixels, np.array([reservoir.area for reservoir in reservoirs.values()])


def _compute_class_means(layers: da.Array, tiles: TileLayout, pixels: LabelledPixels) -> np.ndarray:
    """Return the means ``(class, layer)`` of `layers` ``(layer, y, x)``, ignoring nodata."""
    positions = pixels.rows, pixels.columns, pixels.class_indexes
    parts, _ = gather_pixels(_sum_class_spectra, layers, *positions, tiles=tiles)
    sums = pd.concat(tile_sums for tile_sums, _ in parts).groupby(level=0).sum()
    counts = pd.concat(tile_counts for _, tile_counts in parts).groupby(level=0).sum()
    return (sums / counts).to_numpy()


def _sum_class_spectra(
    tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, class_indexes: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the sum and the count of each class's finite values, both of shape (class, band)."""
    spectra = pd.DataFrame(tile[:, rows, columns].T, dtype=np.float64)
    groups = spectra.where(np.isfinite(spectra)).groupby(class_indexes)
    return groups.sum(), groups.count()


def insert_gaps(x: np.ndarray, spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort `spectra` (class, band) by `x`, and insert NaN where bands were dropped."""
    order = np.argsort(x)
    x, spectra = x[order].astype(np.float64), spectra[:, order]
    steps = np.diff(x, prepend=x[0])
    gaps = np.flatnonzero(steps > _MAX_STEP_RATIO * np.quantile(steps, 0.5, method="higher"))
    return np.insert(x, gaps, np.nan), np.insert(spectra, gaps, np.nan, axis=1)


def _select_pixel(series: Series, band: str, x: float, y: float) -> Delayed:
    """Return the lazy time series of a band or index at the pixel with the point (x, y)."""
    if series.pixel_dims != ("y", "x"):
        raise GeohsiError(
            f"cube must have dimensions (time, band, y, x), got {series.source.dims}."
        )
    position = _locate_pixel("the cube", series.source, x, y)
    index = SpectralIndex.from_array(series.source, band)
    return dask.delayed(index.evaluate_series)(series.values[:, :, position["y"], position["x"]])


def _select_dates(
    parameter: str, result: xr.Dataset | None, required: list[str], x: float, y: float
) -> xr.Dataset | None:
    """Return the lazy dates of `result` at the pixel with the point (x, y)."""
    if result is None:
        return None
    variables = result.data_vars if isinstance(result, xr.Dataset) else {}
    names = [name for name, array in variables.items() if array.dtype.kind == "M"]
    if not set(required) <= set(names) or not {"y", "x"} <= set(result.dims):
        raise GeohsiError(
            f"{parameter} must be a Dataset with the dimensions y and x and the dates "
            f"{format_list(required)}, got {type(result).__name__} with {names or 'none'}."
        )
    return result[names].isel(_locate_pixel(parameter, result, x, y))


def _locate_pixel(name: str, raster: Scene, x: float, y: float) -> dict[str, int]:
    """Return the indexes, by dimension, of the pixel that contains the point (x, y)."""
    indexes = {}
    for dim, value in (("y", y), ("x", x)):
        centres = raster[dim].to_numpy()
        distances = np.abs(centres - value)
        if len(centres) > 1 and not distances.min() <= abs(centres[1] - centres[0]):
            raise GeohsiError(
                f"{dim}={value} lies outside {name}, whose {dim} runs from "
                f"{centres.min():.10g} to {centres.max():.10g}."
            )
        indexes[dim] = int(distances.argmin())
    return indexes
