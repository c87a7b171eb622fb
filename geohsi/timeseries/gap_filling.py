"""Gap filling: cloud detection, estimates from other dates, and a regression on the same date."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, get_option, wrap_read_errors
from . import cloud_detection, same_day
from .cloud_detection import CloudDetector, mask_clouds
from .gap_simulation import FillSample
from .regional_regression import RegionGrid
from .same_day import SameDayRegression, crop_halo
from .series import MAX_DATE_COUNT, SAMPLE_PIXEL_COUNT, Series, convert_to_days
from .smoothing import apply_in_batches, interpolate_linear
from .temporal_ensemble import TemporalEnsemble, insert_dates

if TYPE_CHECKING:
    from .network_filling import Device, Model, NetworkCorrector

METHODS = {name: name for name in ("auto", "bert", "whittaker", "linear")}
METHODS_WITH_MODEL = ("auto", "bert")

# A short series can afford a larger sample, which allows more regions.
_SAMPLE_VALUE_COUNT = 2**22
_MAX_SAMPLE_SIZE = 2**14


def reconstruct(
    cube: xr.DataArray,
    model: "Model | None" = None,
    *,
    mask: xr.DataArray | None = None,
    times: Any = None,
    method: str = "auto",
    denoise: bool = False,
    same_day: bool | None = None,
    quality: bool = False,
    check: bool = True,
    seed: int = 0,
    device: "Device" = None,
    precision: str = "float32",
    progress: bool = True,
) -> Any:
    """Fill the gaps and the masked values, and return every other value unchanged.

    The method is fitted at the call, on a sample of pixels. The result is lazy.

    Parameters
    ----------
    model
        From `sits.pretrain`. ``"auto"`` adds it to its ensemble if it lowers the error. Without
        one, ``"bert"`` pretrains on the cube first.
    mask
        True where values are to be ignored and filled. It broadcasts by dimension name.
    times
        Other dates to return: a list, which may extend beyond the series, or a step such as
        ``"7D"`` from its first date to its last.
    method
        ``"auto"`` weights linear interpolation and each pixel's seasonal curves by their errors on
        gaps simulated in this cube, and ignores the clouds that `sits.screen` finds. ``"bert"`` is
        SITS-BERT alone. ``"whittaker"`` and ``"linear"`` treat each pixel independently.
    denoise
        Return the smooth estimate at clear dates too.
    same_day
        Under a cloud, regress on the clear pixels of the same date. It is on by default for
        ``"auto"`` and ``"bert"``. It reproduces that date's haze, so `denoise` turns it off.
    quality
        Also return which values were observed, and a prediction interval for the others.
    check
        Refuse a series whose scale differs from the model's.
    seed
        Seeds the sample, the simulated gaps and the pretraining.
    device, precision
        For the network, as in `sits.embed`.
    progress
        Show a progress bar while pretraining.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        A cube or table like `cube`, which is NaN only where a pixel was never clear. With
        `quality`, a Dataset of that as ``reflectance``, the boolean ``observed``, and ``error``:
        the half-width of a 90 % interval, which is 0 where a value is returned as observed.
    """
    method = get_option("method", method, METHODS)
    series = Series.from_xarray(cube, mask)
    if model is not None and method not in METHODS_WITH_MODEL:
        raise GeohsiError(
            Argument("method", method), " takes no model. Only 'auto' and 'bert' accept one."
        )
    dates = cube.time.to_numpy() if times is None else _parse_times(times, series.days)
    fitter = FillFitter(
        series, model, check=check, seed=seed, device=device, precision=precision, progress=progress
    )
    filler = fitter.fit(
        method, convert_to_days(dates), same_day=same_day, denoise=denoise, quality=quality
    )

    coords = dict(cube.coords)
    if times is not None:
        coords = {name: coord for name, coord in coords.items() if "time" not in coord.dims}
    coords["time"] = dates
    dims = [dim for dim in ("time", "band", *series.pixel_dims) if dim in cube.dims]
    layers = series.drop_table_column(filler.apply(series))
    if "band" not in dims:
        layers = layers[:, :, 0]
    arrays = [xr.DataArray(layer, coords, dims).transpose(*cube.dims) for layer in layers]
    filled = arrays[0]
    filled.name, filled.attrs = cube.name, series.source.attrs
    if not quality:
        return filled
    error, observed = arrays[1:]
    error.attrs = {"long_name": "half-width of a 90 % interval"}
    return xr.Dataset({"reflectance": filled, "observed": observed.astype(bool), "error": error})


@dataclass(frozen=True, eq=False)
class GapFiller:
    """A fitted method, which fills any tile of one series.

    Attributes
    ----------
    days : ndarray of shape (time,)
        The series' own days.
    output_days : ndarray of shape (output time,)
        The days to return, in any order.
    ensemble : TemporalEnsemble, optional
        For the union of both. Without one, the gaps are interpolated linearly.
    detector : CloudDetector, optional
    regression : SameDayRegression, optional
    value_range : ndarray of shape (2, band, 1), optional
        The sample's minimum and maximum. No estimate leaves both this range and the pixel's own.
    """

    days: np.ndarray
    output_days: np.ndarray
    ensemble: TemporalEnsemble | None = None
    detector: CloudDetector | None = None
    regression: SameDayRegression | None = None
    value_range: np.ndarray | None = None

    @property
    def has_quality(self) -> bool:
        """Whether the result has layers for the interval and for the observed values."""
        return self.ensemble is not None and self.ensemble.error_quantiles is not None

    def apply(self, series: Series) -> da.Array:
        """Fill `series` lazily.

        Returns
        -------
        dask.array.Array of shape (layer, output time, band, y, x)
            The values and, if `has_quality`, the intervals' half-widths and a 1 where observed.
        """
        halo = 0
        if self.detector is not None:
            halo += cloud_detection.HALO
        if self.regression is not None:
            halo += same_day.HALO
        leading_shape = 3 if self.has_quality else 1, len(self.output_days), len(series.bands)
        return series.map_with_positions(_fill_tile, self, leading_shape, halo)

    def fill_tile(self, tile: np.ndarray, positions: np.ndarray, halo: int) -> np.ndarray:
        """Fill one tile, and return the layers of `apply` inside its margin.

        Parameters
        ----------
        tile : ndarray of shape (time, band, y, x)
        positions : ndarray of shape (2, y, x)
            The tile's rows and columns.
        halo : int
            The margin of both, in pixels. It is 0 for a table.
        """
        observed = crop_halo(tile, halo)
        is_observed = np.isfinite(observed)
        if is_observed.any():
            layers = self._estimate_tile(tile, positions, halo, is_observed)
        else:
            layer_count = 2 if self.has_quality else 1
            shape = layer_count, len(self.output_days), *observed.shape[1:]
            layers = np.full(shape, np.nan, np.float32)
        if self.has_quality:
            zeros = np.zeros_like(layers[:1])
            layers = np.concatenate([layers, zeros])

        keeps_observed = self.ensemble is None or not self.ensemble.denoise
        for output_index, date in self._match_dates():
            if keeps_observed:
                np.copyto(layers[0, output_index], observed[date], where=is_observed[date])
            if self.has_quality:
                layers[2, output_index] = is_observed[date]
                if keeps_observed:
                    np.copyto(layers[1, output_index], 0, where=is_observed[date])
        return layers

    def _estimate_tile(
        self, tile: np.ndarray, positions: np.ndarray, halo: int, is_observed: np.ndarray
    ) -> np.ndarray:
        """Return the estimates and any half-widths, as (layer, output time, band, y, x)."""
        if self.detector is not None:
            if halo > 0:
                tile = mask_clouds(tile, self.detector.detect_in_images(tile))
                tile = crop_halo(tile, cloud_detection.HALO)
                positions = crop_halo(positions, cloud_detection.HALO)
                halo -= cloud_detection.HALO
            else:
                tile = mask_clouds(tile, self.detector.detect_in_pixels(tile[..., 0])[..., None])
        values = crop_halo(tile, halo).reshape(*tile.shape[:2], -1)
        layers = apply_in_batches(self._estimate_from_other_dates, values)

        if self.regression is not None:
            has_gap = (~is_observed & is_observed.any(axis=0)).any(axis=(1, 2, 3))
            matches = [(index, date) for index, date in self._match_dates() if has_gap[date]]
            # A date that is requested twice is corrected once and copied.
            estimates = {date: layers[:, index] for index, date in matches}
            self.regression.correct(tile, positions, halo, estimates)
            for index, date in matches:
                layers[:, index] = estimates[date]
        if self.value_range is not None:
            lower, upper = np.fmin.reduce(values), np.fmax.reduce(values)
            lower, upper = np.fmin(lower, self.value_range[0]), np.fmax(upper, self.value_range[1])
            layers[0].clip(lower, upper, out=layers[0])
        return layers.reshape(*layers.shape[:3], *is_observed.shape[2:])

    def _estimate_from_other_dates(self, values: np.ndarray) -> np.ndarray:
        """Map (time, band, pixel) to (layer, output time, band, pixel)."""
        all_days = np.union1d(self.days, self.output_days)
        values = insert_dates(values, self.days, all_days)
        if self.ensemble is None:
            layers = interpolate_linear(values, all_days)[None]
        else:
            layers = self.ensemble.predict(values)
        if np.array_equal(self.output_days, all_days):
            return layers
        return layers.take(all_days.searchsorted(self.output_days), axis=1)

    def _match_dates(self) -> list[tuple[int, int]]:
        """Return the pairs of indexes into `output_days` and `days` that are the same day."""
        output_indexes = np.flatnonzero(np.isin(self.output_days, self.days))
        dates = self.days.searchsorted(self.output_days[output_indexes])
        return list(zip(output_indexes.tolist(), dates.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class FillFitter:
    """Fits methods to one series, and shares the sample and the model between them.

    The attributes after `series` are arguments of `reconstruct` and `validate`.
    """

    series: Series
    model: "Model | None" = None
    check: bool = True
    epochs: int | None = None
    seed: int = 0
    device: "Device" = None
    precision: str = "float32"
    progress: bool = True

    def fit(
        self,
        method: str,
        output_days: np.ndarray,
        *,
        same_day: bool | None = None,
        denoise: bool = False,
        quality: bool = False,
    ) -> GapFiller:
        """Fit `method` for `output_days`, in days since 1970. See `reconstruct` for the rest."""
        days = self.series.days
        if method == "linear" and (denoise or same_day):
            option = Argument("denoise" if denoise else "same_day", subject=True)
            raise GeohsiError(option, " does not apply to ", Argument("method", "linear"), ".")
        if method == "linear" and not quality:
            return GapFiller(days, output_days)
        if denoise:
            same_day = False
        elif same_day is None:
            same_day = method in ("auto", "bert")
        detector = self._detector if method == "auto" or same_day else None
        sample = self._raw_sample if detector is None else self._screened_sample
        network = None
        if method == "bert" or (method == "auto" and self.model is not None):
            network = self._load_network(sample)

        if method == "auto":
            ensemble = TemporalEnsemble.fit(sample, self.seed, denoise=denoise)
            if network is not None:
                ensemble = ensemble.add_network(network.correct_in_parallel, sample, self.seed)
        else:
            member = "network" if method == "bert" else method
            ensemble = TemporalEnsemble.from_member(member, sample, denoise=denoise)
        if quality:
            ensemble = ensemble.calibrate(sample, self.seed)
        ensemble = ensemble.extend_to(np.union1d(days, output_days))
        regression = self._fit_regression(sample, output_days, quality) if same_day else None

        if network is not None and "network" in ensemble.weights:
            is_corrected = np.isin(ensemble.days, output_days)
            if regression is not None:
                is_corrected &= ~np.isin(ensemble.days, days[regression.find_confident_dates()])
            pixel_count = int(np.prod(self.series.values.shape[2:]))
            corrector = network.build_tile_corrector(
                sample, pixel_count, ensemble.days, is_corrected
            )
            ensemble = replace(ensemble, corrector=corrector, is_corrected=is_corrected)

        value_range = None
        if method == "auto" or same_day:  # the other methods interpolate
            minimum = np.fmin.reduce(sample.values, axis=(0, 2))
            value_range = np.stack([minimum, np.fmax.reduce(sample.values, axis=(0, 2))])[..., None]
        return GapFiller(days, output_days, ensemble, detector, regression, value_range)

    def _fit_regression(
        self, sample: FillSample, output_days: np.ndarray, quality: bool
    ) -> SameDayRegression:
        image_shape = self.series.values.shape[2:]
        grid = RegionGrid(image_shape)
        if self.series.is_cube:
            grid = RegionGrid.from_sample_size(image_shape, sample.values.shape[-1])
        is_requested = np.isin(sample.days, output_days)
        regression = SameDayRegression.fit(
            sample, grid, self._detector, is_requested, with_intervals=quality
        )
        return regression.calibrate(sample, self._detector, self.seed) if quality else regression

    def _load_network(self, sample: FillSample) -> "NetworkCorrector":
        """Check the model, or pretrain one if none was given."""
        from .network_filling import NetworkCorrector, check_network_options, pretrain_model

        series, model, device, precision = self.series, self.model, self.device, self.precision
        check_network_options(
            series,
            sample.observed,
            model,
            check_scale=self.check,
            device=device,
            precision=precision,
        )
        if model is None:
            model = pretrain_model(
                self._screened_sample,
                series.bands,
                epochs=self.epochs,
                seed=self.seed,
                device=device,
                progress=self.progress,
            )
        return NetworkCorrector.from_model(
            model, series, sample.smoother, device=device, precision=precision
        )

    @cached_property
    def _raw_sample(self) -> FillSample:
        affordable_size = _SAMPLE_VALUE_COUNT // np.prod(self.series.values.shape[:2])
        size = int(np.clip(affordable_size, SAMPLE_PIXEL_COUNT, _MAX_SAMPLE_SIZE))
        drawn = self.series.draw_sample(self.seed, size).require_clear_pixels()
        return FillSample(drawn.values, drawn.days, drawn.rows, drawn.columns, drawn.values)

    @cached_property
    def _detector(self) -> CloudDetector:
        sample = self._raw_sample
        positions = sample.positions if self.series.is_cube else None
        return CloudDetector.fit(sample.values, sample.days, positions=positions)

    @cached_property
    def _screened_sample(self) -> FillSample:
        sample = self._raw_sample
        is_cloud = self._detector.detect_in_pixels(sample.values)
        # When most of a date's clear pixels are cloud, the rest are thinner cloud.
        clear_counts = np.isfinite(sample.values).all(axis=1).sum(axis=1)
        is_cloud[is_cloud.sum(axis=1) > clear_counts / 2] = True
        return replace(sample, values=mask_clouds(sample.values, is_cloud))


def _fill_tile(tile: np.ndarray, positions: np.ndarray, halo: int, filler: GapFiller) -> np.ndarray:
    return filler.fill_tile(tile, positions, halo)


def _parse_times(times: Any, days: np.ndarray) -> np.ndarray:
    """Return the dates that the argument `times` gives for a series with these `days`."""
    first, last = days[[0, -1]].astype("datetime64[D]")
    with wrap_read_errors(
        "times, which takes dates as YYYY-MM-DD or a step such as '7D',", TypeError
    ):
        if isinstance(times, str) and not times[:4].isdecimal():
            dates = pd.date_range(first, last, freq=times)
        else:
            dates = pd.to_datetime(np.ravel(times), format="ISO8601", utc=True).tz_localize(None)
    if not 0 < len(dates) <= MAX_DATE_COUNT:
        expectation = f" must give 1 to {MAX_DATE_COUNT:,} dates, but gives {len(dates):,}."
        raise GeohsiError(Argument("times", subject=True), expectation)
    return dates.to_numpy("datetime64[ns]")
