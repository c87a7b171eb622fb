"""The point sheet: an HTML page that shows the imagery at each point that is to be labelled.

Its charts are written as SVG directly, which is far faster than a matplotlib figure for each point.
"""

import base64
import io
import math
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from numbers import Real
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.atomic import PathLike, check_suffix, stage_output
from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer, format_list
from ..grid import Grid
from ..grid.dates import encode_dates
from ..grid.tiling import map_tiles, select_pixels
from ..io.formats.vector import reproject_features
from ..labels.points import get_pixel_grid
from ..spectral.scene import Scene, SceneArrays, transpose_bands_first
from ..timeseries.composites import compute_clear_quantile
from ..timeseries.series import Series
from .layout import BLUE
from .lines import get_spectral_axis, insert_gaps, select_series_index
from .page import render_page, render_table
from .rasters import convert_to_rgba, select_composite_bands

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

MAX_SHEET_POINT_COUNT = 2000
MAX_CHIP_SIZE = 65  # pixels

# The map's class would influence the label of a validation point.
_HIDDEN_COLUMNS = ("stratum", "stratum_area_fraction", "suggested")
_COMPOSITE_TITLES = {"true": "true colour", "false": "false colour (near infrared as red)"}
_CHART_WIDTH, _CHART_HEIGHT = 1000, 300  # SVG units, without the margins for the ticks' labels
_MIN_DATE_TICK_COUNT, _MAX_DATE_TICK_COUNT = 3, 6
_STYLE = f"""
body {{ max-width: 72rem; }}
article {{ display: flex; flex-wrap: wrap; gap: .6rem; padding: .6rem 0; align-items: center;
  border-top: 1px solid #ddd; }}
article h2 {{ width: 2.6rem; margin: 0; border: 0; }}
article table {{ flex: 1; margin: 0; font-size: .8rem; line-height: 1.2; overflow-wrap: anywhere; }}
.chip {{ width: 9.5rem; height: 9.5rem; background: #eee; image-rendering: pixelated; }}
.chip circle {{ fill: none; stroke: #ff0; stroke-width: 1.5px; vector-effect: non-scaling-stroke; }}
.chart {{ width: 28rem; max-width: 100%; font-size: 28px; fill: #555; }}
.chart path {{ fill: none; stroke-linecap: round; stroke-linejoin: round; }}
.grid {{ stroke: #e4e4e4; stroke-width: 2; }}
.median {{ stroke: #bbb; stroke-width: 3; }}
.line {{ stroke: {BLUE}; stroke-width: 4; }}
.dots {{ stroke: {BLUE}; stroke-width: 10; }}
"""


@dataclass(frozen=True)
class _Profiles:
    """The spectrum or the time series of each point.

    Attributes
    ----------
    x : ndarray of shape (n_steps,)
        Wavelengths or band numbers with NaN at gaps, or days since 1970.
    values : ndarray of shape (n_points, n_steps)
    description
        What they are, for the page's introduction.
    is_series
        Whether `x` holds days.
    """

    x: np.ndarray
    values: np.ndarray
    description: str
    is_series: bool


def write_point_sheet(
    points: "GeoDataFrame",
    source: Scene,
    path: PathLike,
    *,
    chip_size: int = 31,
    band: str | None = None,
    title: str = "Points to label",
    overwrite: bool = False,
) -> None:
    """Write one self-contained HTML page with each point's image chips and its spectrum or series.

    The points are numbered from 1, as QGIS numbers those of `write_points`. Their columns are
    listed, except for the strata of a validation sample. Only the tiles around them are read.

    Parameters
    ----------
    points
        Up to 2,000 points, from `suggest_labels`, `sample_validation_points` or
        `find_label_errors`. They are located by their geometry, or in a table by their ``row``.
    source
        A scene, a cube or a table. The chips of a cube show its median over the clear dates, and a
        table has none.
    path
        The file to write.
    chip_size
        The odd width of a chip in pixels, up to 65.
    band
        For a series: the band or spectral index to chart. By default NDVI, if the bands allow it.
    title
        The page's heading.
    overwrite
        Whether to replace an existing file.
    """
    import geopandas

    if not isinstance(points, geopandas.GeoDataFrame):
        raise GeohsiError(f"points must be a GeoDataFrame, got {type(points).__name__}.")
    if not 0 < len(points) <= MAX_SHEET_POINT_COUNT:
        raise GeohsiError(
            f"points must have 1 to {MAX_SHEET_POINT_COUNT:,} rows, got {len(points):,}."
        )
    if check_integer("chip_size", chip_size, odd=True) > MAX_CHIP_SIZE:
        raise build_argument_error("chip_size", f"at most {MAX_CHIP_SIZE}", chip_size)
    check_suffix(path, "HTML")

    with stage_output(path, overwrite=overwrite) as draft:
        if isinstance(source, xr.DataArray) and "time" in source.dims:
            profiles, chips = _read_series(points, source, chip_size, band)
        elif band is not None:
            raise GeohsiError(Argument("band"), " applies only to series.")
        else:
            profiles, chips = _read_scene(points, source, chip_size)
        images = [convert_to_rgba(values) for values in chips.values()]
        attributes = points.drop(columns=[points.geometry.name, *_HIDDEN_COLUMNS], errors="ignore")
        sections = [_render_introduction(profiles, list(chips), chip_size)]
        rows = zip(attributes.to_numpy(object), _render_charts(profiles), strict=True)
        for index, (cells, chart) in enumerate(rows):
            facts = dict(zip(map(str, attributes), map(_format_cell, cells), strict=True))
            parts = [_render_chip(image[index]) for image in images]
            body = "".join([*parts, chart, render_table(facts)])
            sections.append(f"<article><h2>{index + 1}</h2>{body}</article>")
        draft.write_text(render_page(title, sections, _STYLE), encoding="utf-8")


def _read_scene(
    points: "GeoDataFrame", scene: Scene, chip_size: int
) -> tuple[_Profiles, dict[str, np.ndarray]]:
    """Return the points' spectra, and their chips ``(point, y, x, 3)`` by title."""
    layers = SceneArrays.from_xarray(scene)
    rows, columns = _locate_points(points, scene)
    spectra = transpose_bands_first(scene["spectra"] if isinstance(scene, xr.Dataset) else scene)
    composites = _select_composites(spectra.rename({spectra.dims[0]: "band"}), layers.good_band)
    images = {title: layers.spectra[bands] for title, bands in composites.items()}
    values, chips = _read_pixels(layers.spectra, images, rows, columns, chip_size)
    x, label = get_spectral_axis(layers)
    x, values = insert_gaps(x, np.where(layers.good_band, values.T, np.nan))
    return _Profiles(x, values, f"spectrum by {label.lower()}", is_series=False), chips


def _read_series(
    points: "GeoDataFrame", source: xr.DataArray, chip_size: int, band: str | None
) -> tuple[_Profiles, dict[str, np.ndarray]]:
    """Return the points' series, and their chips ``(point, y, x, 3)`` by title."""
    series = Series.from_xarray(source)
    index = select_series_index(series.source, band)
    rows, columns = _locate_points(points, source)
    images = {}
    if series.is_cube:
        band_count = len(series.bands)
        medians = map_tiles(
            compute_clear_quantile, series.values, 0.5, tiles=series.tiles, leading=(band_count,)
        )
        composites = _select_composites(series.source, np.ones(band_count, bool))
        images = {f"median {title}": medians[bands] for title, bands in composites.items()}
    values, chips = _read_pixels(series.values, images, rows, columns, chip_size)
    return _Profiles(series.days, index.evaluate_series(values).T, index.name, True), chips


def _locate_points(points: "GeoDataFrame", source: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each point in `source`."""
    grid = get_pixel_grid(source)
    assert grid.transform is not None
    if "sample" in source.dims:
        if "row" not in points:
            raise GeohsiError("points must have the column 'row' to be located in a table.")
        positions = np.stack([points["row"].to_numpy(float), np.zeros(len(points))])
    else:
        centres = reproject_features(points, grid, "points").representative_point()
        x, y = centres.x.to_numpy(), centres.y.to_numpy()
        if Grid.from_xarray(source).transform is None:
            y = np.abs(y)  # `write_points` negates it
        positions = np.floor(~grid.transform @ (x, y))[::-1]
    is_inside = ((positions.T >= 0) & (grid.shape > positions.T)).all(axis=1)
    if not is_inside.all():
        numbers = np.flatnonzero(~is_inside) + 1
        raise GeohsiError(
            f"{len(numbers):,} of {len(points):,} points lie outside the source: number "
            f"{format_list(numbers)}."
        )
    rows, columns = positions.astype(np.int64)
    return rows, columns


def _select_composites(array: xr.DataArray, is_good: np.ndarray) -> dict[str, list[int]]:
    """Return the bands of each composite by title. Without visible ones, they span the spectrum."""
    composites = {}
    for colors, title in _COMPOSITE_TITLES.items():
        with suppress(GeohsiError):
            composites[title] = select_composite_bands(array, colors)
    if composites:
        return composites
    good_bands = np.flatnonzero(is_good)
    bands = good_bands[np.array([5, 3, 1]) * len(good_bands) // 6]
    return {f"bands {format_list(array.band.to_numpy()[bands])} as RGB": bands.tolist()}


def _read_pixels(
    array: da.Array, images: dict[str, da.Array], rows: np.ndarray, columns: np.ndarray, size: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return `array` at the pixels, and the chips around them, with NaN beyond the images."""
    offsets = np.arange(size) - size // 2
    chip_rows, chip_columns = np.broadcast_arrays(
        rows[:, None, None] + offsets[:, None], columns[:, None, None] + offsets
    )
    height, width = array.shape[-2:]
    is_inside = (chip_rows >= 0) & (chip_rows < height)
    is_inside &= (chip_columns >= 0) & (chip_columns < width)
    positions = chip_rows[is_inside], chip_columns[is_inside]
    tasks = [select_pixels(image, *positions) for image in images.values()]
    values, *image_pixels = dask.compute(select_pixels(array, rows, columns), *tasks)
    chips = {}
    for title, pixels in zip(images, image_pixels, strict=True):
        chips[title] = np.full((*is_inside.shape, 3), np.nan, np.float32)
        chips[title][is_inside] = pixels.T
    return values, chips


def _render_introduction(profiles: _Profiles, chip_titles: list[str], chip_size: int) -> str:
    text = f"Each chart shows a point's {profiles.description}, with the points' median in grey."
    if chip_titles:
        text += (
            f" The chips, in {' and '.join(chip_titles)}, are {chip_size} pixels wide, with the "
            "point in the ring."
        )
    return f"<p>{escape(text)}</p>"


def _format_cell(cell: Any) -> str:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    is_fractional = isinstance(cell, Real) and float(cell) % 1 != 0
    return f"{cell:.4g}" if is_fractional and abs(cell) < 1000 else str(cell)


def _render_chip(image: np.ndarray) -> str:
    """Return an RGBA image ``(y, x, 4)`` with a ring around its central pixel."""
    from matplotlib.image import imsave

    png, size = io.BytesIO(), len(image)
    imsave(png, image, format="png", origin="upper")
    uri = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return (
        f'<svg class="chip" viewBox="0 0 {size} {size}">'
        f'<image width="{size}" height="{size}" href="{uri}"/>'
        f'<circle cx="{size / 2}" cy="{size / 2}" r="1.5"/></svg>'
    )


def _render_charts(profiles: _Profiles) -> list[str]:
    """Return an SVG chart of each profile. They share their axes, so that they can be compared."""
    values = np.where(np.isfinite(profiles.values), profiles.values, np.nan)
    x_limits, y_limits = _compute_limits(profiles.x), _compute_limits(values)
    xs = np.interp(profiles.x, x_limits, (0, _CHART_WIDTH))
    ys = np.interp(values, y_limits, (_CHART_HEIGHT, 0))
    median = _format_path(xs, compute_clear_quantile(ys, 0.5), joins_gaps=profiles.is_series)
    background = _render_axes(x_limits, y_limits, is_series=profiles.is_series)
    background += f'<path class="median" d="{median}"/>'
    view_box = f"-110 -20 {_CHART_WIDTH + 160} {_CHART_HEIGHT + 65}"
    charts = []
    for y in ys:
        path = _format_dots(xs, y) if profiles.is_series else _format_path(xs, y, joins_gaps=False)
        curve = f'<path class="{"dots" if profiles.is_series else "line"}" d="{path}"/>'
        charts.append(f'<svg class="chart" viewBox="{view_box}">{background}{curve}</svg>')
    return charts


def _compute_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the finite `values`, widened if it is empty."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    return (low, high) if high > low else (low - 1, high + 1)


def _render_axes(
    x_limits: tuple[float, float], y_limits: tuple[float, float], *, is_series: bool
) -> str:
    """Return the grid lines and their labels."""
    from matplotlib.ticker import MaxNLocator

    locator = MaxNLocator(4, steps=[1, 2, 5, 10])
    x_ticks, y_ticks = (np.asarray(locator.tick_values(*limits)) for limits in (x_limits, y_limits))
    x_labels = [f"{tick:g}" for tick in x_ticks]
    if is_series:
        dates = _choose_date_ticks(x_limits)
        x_ticks, x_labels = encode_dates(dates), list(dates.astype(str))

    parts = []
    for tick, label in zip(x_ticks, x_labels, strict=True):
        if x_limits[0] <= tick <= x_limits[1]:
            x = np.interp(tick, x_limits, (0, _CHART_WIDTH))
            parts.append(f'<path class="grid" d="M{x:.0f} 0V{_CHART_HEIGHT}"/>')
            parts.append(
                f'<text x="{x:.0f}" y="{_CHART_HEIGHT + 36}" text-anchor="middle">{label}</text>'
            )
    for tick in y_ticks:
        if y_limits[0] <= tick <= y_limits[1]:
            y = np.interp(tick, y_limits, (_CHART_HEIGHT, 0))
            parts.append(f'<path class="grid" d="M0 {y:.0f}H{_CHART_WIDTH}"/>')
            parts.append(f'<text x="-12" y="{y + 10:.0f}" text-anchor="end">{tick:zg}</text>')
    return "".join(parts)


def _choose_date_ticks(limits: tuple[float, float]) -> np.ndarray:
    """Return a few first days of years or months, or else days, within `limits` in days."""
    first, last = np.array(limits, np.int64).astype("datetime64[D]")
    for unit in "YMD":
        dtype, step = f"datetime64[{unit}]", np.timedelta64(1, unit)
        ticks = np.arange(first.astype(dtype), last.astype(dtype), step) + step
        if len(ticks) >= _MIN_DATE_TICK_COUNT:
            break
    return ticks[:: len(ticks) // _MAX_DATE_TICK_COUNT + 1]


def _format_path(xs: np.ndarray, ys: np.ndarray, *, joins_gaps: bool) -> str:
    """Return the SVG path of a line, which is broken at NaN unless it `joins_gaps`."""
    commands, command = [], "M"
    for x, y in zip(xs.tolist(), ys.tolist(), strict=True):
        if math.isfinite(y):
            commands.append(f"{command}{x:.0f} {y:.0f}{'h0' if command == 'M' else ''}")
            command = "L"
        elif not joins_gaps:
            command = "M"
    return "".join(commands)


def _format_dots(xs: np.ndarray, ys: np.ndarray) -> str:
    """Return an SVG path with a segment of no length, which is drawn as a dot, at each value."""
    is_clear = np.isfinite(ys)
    dots = zip(xs[is_clear].tolist(), ys[is_clear].tolist(), strict=True)
    return "".join(f"M{x:.0f} {y:.0f}h0" for x, y in dots)
