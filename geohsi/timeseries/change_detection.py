"""Change detection: the date, size and direction of lasting changes, and alerts on new dates."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer
from ..core.legend import Legend
from ..core.provenance import Provenance
from ..grid import get_spatial_coords
from ..grid.dates import DATE_DTYPE, decode_dates
from ..grid.tiling import map_tiles
from ..io.cubes import merge_by_date
from ..spectral.indices import compute_index
from .alerts import AlertStatus, find_alerts
from .breakpoints import find_breakpoints
from .harmonic_regression import YEAR_DAYS, HarmonicDesign, Observations
from .series import Series, convert_to_days

_HISTORY_DAYS = 3 * YEAR_DAYS
_MIN_SEASONAL_CYCLE_DAYS = 330  # a year, less the usual gaps at the ends of a delivery
_MIN_CLEAR_COUNT = 10
_MAX_BAND_COUNT = 64  # whitening takes cubic time in the number of bands
_BATCH_SIZE = 2**19  # values, so that the intermediate arrays stay in the CPU cache

_STATUS_LEGEND = Legend.from_codes(
    AlertStatus,
    {status: status.name.lower() for status in AlertStatus},
    dict(zip(AlertStatus, ("#d9d9d9", "#fdae61", "#d7191c"), strict=True)),
)


def detect_changes(
    cube: xr.DataArray,
    index: str | Sequence[str] | None = None,
    *,
    since: str | datetime.date | np.datetime64 | None = None,
    threshold: float = 3.0,
    min_duration: int = 90,
    mask: xr.DataArray | None = None,
) -> xr.Dataset:
    """Find the strongest lasting change of each pixel, or monitor new dates for one, lazily.

    A change is a shift of the pixel's own seasonal curve, so seasons, snow and missed clouds are
    not changes. Pass the series with its gaps, not a filled one. It must span 11 months plus
    `min_duration`, or with `since`, 11 months before that date.

    Parameters
    ----------
    cube
        A cube ``(time, band, y, x)`` or a table ``(sample, time, band)``, in any units. If a
        date is repeated, as where two satellites pass, its first clear observation is used.
    index
        A spectral index such as ``"NBR"``, or a list of them, to test instead of all bands.
    since
        Monitor the dates from this one on, such as ``"2024-06-01"``: test them against the three
        years before it, and report the first alert.
    threshold
        The `score` from which a shift is a change. A lower one finds subtler changes and more
        false alarms.
    min_duration
        The number of days for which a change must last, up to 365. With `since`, an alert is
        confirmed after them.
    mask
        True where values are to be ignored. It broadcasts by dimension name.

    Returns
    -------
    xarray.Dataset
        With the dimensions ``(y, x)`` or ``(sample,)``:

        - ``date``: the first clear date that shows the change, or NaT if there is none. Without
          `since`, a change in a long gap is dated inside the gap.
        - ``magnitude``, for each ``band``: the mean of the observed less the expected values in
          the year after the change, or during the alert. It is negative for a fall.
        - ``score``: the shift in standard errors, also where it is below `threshold`. It is 0 if
          no shift lasts, and NaN if the pixel has too few clear dates.
        - Without `since`, ``earliest_date`` and ``latest_date``: a 90 % interval for ``date``.
        - With `since`, ``status``, a class map (0 stable, 1 provisional, 2 confirmed, 255 nodata),
          and ``confirmation_date``. Later dates can withdraw only a provisional alert.
    """
    if not (isinstance(threshold, Real) and 0 < threshold < np.inf):
        raise build_argument_error("threshold", "a number above 0", threshold)
    min_duration = check_integer("min_duration", min_duration)
    if min_duration > YEAR_DAYS:
        raise build_argument_error("min_duration", f"at most {YEAR_DAYS} days", min_duration)
    spectra = series = _build_daily_series(cube, mask)
    if index is not None:
        indices = compute_index(cube, [index] if isinstance(index, str) else index)
        if mask is not None and "band" in getattr(mask, "dims", ()):
            mask = mask.any("band")
        series = _build_daily_series(indices, mask)
    if len(series.bands) > _MAX_BAND_COUNT:
        raise GeohsiError(
            f"The series has {len(series.bands)} bands; the limit is {_MAX_BAND_COUNT}. Select "
            "some of them, or pass ",
            Argument("index"),
            ".",
        )
    arrays = [series.values] if index is None else [series.values, spectra.values]

    detector = _Detector(series.days, float(threshold), min_duration)
    if since is None:
        _check_span(series.days, detector.min_span)
    else:
        first_index, history_length = _locate_history(series.days, since)
        arrays = [array[first_index:] for array in arrays]
        detector = _Monitor(
            series.days[first_index:], float(threshold), min_duration, history_length
        )
    layers = map_tiles(
        _detect_in_tile,
        arrays,
        detector,
        tiles=spectra.tiles,
        leading=(len(detector.layer_names) + len(series.bands),),
    )
    result = _build_dataset(series, layers, detector.layer_names)
    return Provenance.from_sources(cube).attach_to(result)


@dataclass(frozen=True, eq=False)
class _Detector:
    """Finds the strongest lasting change in a batch of pixels."""

    days: np.ndarray
    threshold: float
    min_duration: int

    layer_names = ("date", "earliest_date", "latest_date", "score")

    @property
    def min_span(self) -> int:
        """The number of days from a pixel's first to its last clear date that a result needs."""
        return _MIN_SEASONAL_CYCLE_DAYS + self.min_duration

    @cached_property
    def design(self) -> HarmonicDesign:
        """The regressors at `days`."""
        return HarmonicDesign.from_days(self.days)

    def detect(self, values: np.ndarray, spectra: np.ndarray) -> np.ndarray:
        """Return `layer_names`, then magnitudes, as (layer, pixel), of (pixel, band, time)."""
        observations = Observations.from_values(values, spectra, self.days, len(self.days))
        breaks = find_breakpoints(observations, self.design, self.threshold, self.min_duration)
        layers = np.vstack([breaks.days, breaks.scores, breaks.magnitudes.T])
        has_data = _has_enough_dates(observations.is_clear, self.days, self.min_span)
        return np.where(has_data, layers, np.nan)


@dataclass(frozen=True, eq=False)
class _Monitor(_Detector):
    """Tests the dates after the first `history_length` in a batch of pixels."""

    history_length: int

    layer_names = ("date", "confirmation_date", "status", "score")

    def detect(self, values: np.ndarray, spectra: np.ndarray) -> np.ndarray:
        observations = Observations.from_values(values, spectra, self.days, self.history_length)
        history = observations.select_first_dates(self.history_length)
        breaks = find_breakpoints(history, self.history_design, self.threshold, self.min_duration)
        # A change within the history is no new alert, so only the dates since then are fitted.
        is_before_change = history.days < breaks.days[0, :, None]
        weights = np.zeros_like(observations.weights)
        weights[:, : self.history_length] = history.weights * ~is_before_change
        alerts = find_alerts(
            observations,
            self.design,
            weights,
            self.history_length,
            self.threshold,
            self.min_duration,
        )
        layers = np.vstack([alerts.days, alerts.statuses, alerts.scores, alerts.magnitudes.T])
        has_new_date = observations.is_clear[:, self.history_length :].any(axis=1)
        has_history = _has_enough_dates(history.is_clear, history.days, min_span=0)
        return np.where(has_history & has_new_date, layers, np.nan)

    @cached_property
    def history_design(self) -> HarmonicDesign:
        """The regressors at the dates of the history."""
        return HarmonicDesign.from_days(self.days[: self.history_length])


def _build_daily_series(cube: xr.DataArray, mask: xr.DataArray | None) -> Series:
    """Return the masked series, with the observations of each repeated date merged."""
    times = cube.time.to_numpy()
    if times.dtype.kind != "M" or len(np.unique(convert_to_days(times))) == len(times):
        return Series.from_xarray(cube, mask)

    # Series requires unique dates, so the steps are numbered while the mask is applied.
    if isinstance(mask, xr.DataArray) and np.array_equal(mask.coords.get("time", ()), times):
        mask = mask.drop_vars("time", errors="ignore")
    step_numbers = np.arange(len(times)).astype("datetime64[D]")
    series = Series.from_xarray(cube.assign_coords(time=step_numbers), mask)
    dates, values = merge_by_date(times, series.values)
    return replace(series, values=values, days=convert_to_days(dates))


def _detect_in_tile(tiles: list[np.ndarray], detector: _Detector) -> np.ndarray:
    """Return the layers of a tile (time, band, y, x). A second tile holds an index's bands."""
    date_count, band_count, height, width = tiles[0].shape
    tables = [tile.reshape(*tile.shape[:2], -1).T for tile in tiles]
    layers = np.empty((len(detector.layer_names) + band_count, height * width), np.float32)
    batch_size = max(1, _BATCH_SIZE // (date_count * (band_count + 2)))
    for start in range(0, height * width, batch_size):
        pixels = slice(start, start + batch_size)
        batches = [np.ascontiguousarray(table[pixels]) for table in tables]
        layers[:, pixels] = detector.detect(batches[0], batches[-1])
    return layers.reshape(-1, height, width)


def _has_enough_dates(is_clear: np.ndarray, days: np.ndarray, min_span: int) -> np.ndarray:
    """Return whether each pixel has enough clear dates, spread over at least `min_span` days."""
    first_days = days[is_clear.argmax(axis=1)]
    last_days = days[::-1][is_clear[:, ::-1].argmax(axis=1)]
    return (is_clear.sum(axis=1) >= _MIN_CLEAR_COUNT) & (last_days - first_days >= min_span)


def _build_dataset(series: Series, layers: da.Array, names: Sequence[str]) -> xr.Dataset:
    """Return `layers` (layer, y, x), which are `names` and then magnitudes, as variables."""
    layers, dims = series.drop_table_column(layers), series.pixel_dims
    coords = get_spatial_coords(series.source, (*names, "magnitude"))
    result = xr.Dataset(coords=coords | {"band": list(series.bands)})
    for name, layer in zip(names, layers, strict=False):
        if name.endswith("date"):
            result[name] = (
                dims,
                layer.map_blocks(_decode_days, meta=np.empty((0,) * layer.ndim, DATE_DTYPE)),
            )
        elif name == "status":
            result[name] = _STATUS_LEGEND.build_array(_STATUS_LEGEND.encode_values(layer), dims, {})
        else:
            result[name] = dims, layer
    result["magnitude"] = ("band", *dims), layers[len(names) :]
    return result if series.is_cube else result.transpose("sample", "band")


def _decode_days(days: np.ndarray) -> np.ndarray:
    return decode_dates(days.astype(np.float64))


def _check_span(days: np.ndarray, min_span: int) -> None:
    if days[-1] - days[0] < min_span or len(days) < _MIN_CLEAR_COUNT:
        raise GeohsiError(
            f"To tell a change from a season, the series needs at least {_MIN_CLEAR_COUNT} dates "
            f"over {min_span} days ({_MIN_SEASONAL_CYCLE_DAYS} plus ",
            Argument("min_duration", subject=True),
            f"), but it has {len(days)} over {days[-1] - days[0]} days. Add earlier images.",
        )


def _locate_history(days: np.ndarray, since: object) -> tuple[int, int]:
    """Return the index of the first date of the history before `since`, and its date count."""
    first_new_day = _parse_day(since)
    start, stop = days.searchsorted([first_new_day - _HISTORY_DAYS, first_new_day]).tolist()
    first_date, last_date = days[[0, -1]].astype("datetime64[D]")
    if stop == len(days):
        raise build_argument_error("since", f"at most the series' last date, {last_date}", since)
    if stop - start < _MIN_CLEAR_COUNT or first_new_day - days[start] < _MIN_SEASONAL_CYCLE_DAYS:
        raise GeohsiError(
            Argument("since", since),
            f" needs a history of at least {_MIN_CLEAR_COUNT} dates over "
            f"{_MIN_SEASONAL_CYCLE_DAYS} days, but the series starts on {first_date} and has "
            f"{stop - start} dates in the three years before it.",
        )
    return start, stop - start


def _parse_day(since: object) -> int:
    """Convert `since` to days since 1970. Only ISO 8601 text is unambiguous."""
    date = pd.NaT
    if isinstance(since, str | datetime.date | np.datetime64):
        date = pd.to_datetime(since, format="ISO8601", errors="coerce")
    if pd.isna(date):
        raise build_argument_error("since", "a date such as '2024-06-01'", since)
    return int(np.datetime64(date.date(), "D").astype(int))
