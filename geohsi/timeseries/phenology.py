"""Land surface phenology: the dates and the size of each pixel's growing seasons, by year."""

from dataclasses import dataclass
from numbers import Real

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import GeohsiError, build_argument_error, check_integer
from ..core.provenance import Provenance
from ..grid import get_spatial_coords
from ..grid.dates import DATE_DTYPE, decode_dates
from ..grid.tiling import map_tiles
from ..io.cubes import MIDPOINT_COORD
from ..spectral.indices import SpectralIndex
from .growing_seasons import STEP_DAYS, SeasonCriteria, SeasonQuality, Seasons, find_seasons
from .index_screening import ScreenedIndex
from .pixelwise import plan_pixel_tiles
from .series import Series, convert_to_days
from .smoothing import apply_in_batches

MIN_CLEAR_DATE_COUNT = 5
MAX_SEASON_COUNT = 12

_DEFAULT_INDICES = ("EVI2", "EVI", "NDVI")
_DATE_VARIABLES = ("start", "peak", "end")
_VARIABLES = (*_DATE_VARIABLES, "amplitude", "integral", "quality")


def extract_phenology(
    cube: xr.DataArray,
    index: str | None = None,
    *,
    threshold: float = 0.5,
    min_amplitude: float | None = None,
    max_gap_days: int = 32,
    max_season_count: int = 3,
    mask: xr.DataArray | None = None,
) -> xr.Dataset:
    """Find the start, peak and end of each growing season, lazily.

    Pass the series as it was observed, not a filled one, so that gaps can be flagged. Missed
    clouds, haze, shadow and snow are screened, and the index is smoothed. Each prominent peak of
    the curve is a season, so a season may span New Year, and a year may have several or none. A
    pixel's result depends only on its own series.

    Parameters
    ----------
    cube
        A cube or a table, of reflectance or of one index.
    index
        A vegetation index or a band; see `compute_index`. By default EVI2. A series without red
        and near infrared uses its band named EVI or NDVI, or its only band.
    threshold
        The fraction of the amplitude at which a season starts and ends.
    min_amplitude
        How far the index must rise and fall to make a season. By default that is 0.1, up to 0.2
        for a noisy pixel or a year's second season, and at least a quarter of the peak's value.
        Set it for an index with a smaller range than NDVI's, such as GCC.
    max_gap_days
        A date is flagged if the clear dates around it are further apart than this.
    max_season_count
        The size of the ``season`` dimension. A year with more seasons keeps its largest.
    mask
        True where values are to be ignored, such as the result of `sits.screen`. It broadcasts by
        dimension name.

    Returns
    -------
    xarray.Dataset
        Variables ``(year, season, y, x)`` or ``(sample, year, season)``. A season belongs to the
        year of its peak, and season 0 is the earliest.

        - ``start``, ``peak``, ``end``: dates, or NaT where there is no season or the date lies
          beyond the series. The peak is the middle of the time above 90 % of the amplitude.
        - ``amplitude``: the curve's maximum less its base, the mean of the minima on both sides.
        - ``integral``: the area between the curve and its base from start to end, in index days.
        - ``quality``: 0, or the sum of 1, 2 and 4 if the start, the peak or the end lies in a long
          gap, and 8 if the series starts or ends within the season. It is 16 where there is no
          season, or 32 if the year also has under five clear dates.
    """
    criteria = _check_criteria(threshold, min_amplitude, max_gap_days)
    season_count = check_integer("max_season_count", max_season_count)
    if season_count > MAX_SEASON_COUNT:
        raise build_argument_error("max_season_count", f"at most {MAX_SEASON_COUNT}", season_count)
    series = Series.from_xarray(cube, mask)
    if len(series.days) < MIN_CLEAR_DATE_COUNT:
        raise GeohsiError(
            f"Phenology needs at least {MIN_CLEAR_DATE_COUNT} dates, but the series has "
            f"{len(series.days)}."
        )
    if index is None:
        vegetation_index = SpectralIndex.find_first(cube, _DEFAULT_INDICES)
    else:
        vegetation_index = SpectralIndex.from_array(cube, index)

    screened_index = ScreenedIndex.from_array(cube, vegetation_index)
    days = series.days
    if MIDPOINT_COORD in cube.coords:  # a composite's time is only the label of its period
        days = convert_to_days(series.source[MIDPOINT_COORD].to_numpy())
    extractor = _PhenologyExtractor(screened_index, days, criteria, season_count)
    leading = (len(_VARIABLES), len(extractor.years), season_count)
    tiles = plan_pixel_tiles(series.values, max(len(days), int(np.ptp(days)) // STEP_DAYS))
    layers = map_tiles(_extract_tile, series.values, extractor, tiles=tiles, leading=leading)
    result = _build_dataset(series, layers, extractor.years)
    result.attrs = {"index": vegetation_index.name, "threshold": criteria.threshold}
    return Provenance.from_sources(cube).attach_to(result)


@dataclass(frozen=True, eq=False)
class _PhenologyExtractor:
    """Finds the seasons of any pixels of one series, and arranges them by year."""

    screened_index: ScreenedIndex
    days: np.ndarray
    criteria: SeasonCriteria
    season_count: int

    @property
    def years(self) -> np.ndarray:
        first_year, last_year = _convert_to_years(self.days[[0, -1]])
        return np.arange(first_year, last_year + 1)

    def extract(self, values: np.ndarray) -> np.ndarray:
        """Return the layers (variable, year, season, pixel) of `values` (time, band, pixel)."""
        index_values, years = self.screened_index.compute(values, self.days), self.years
        is_clear = np.isfinite(index_values)
        shape = len(_VARIABLES), len(years), self.season_count, values.shape[-1]
        layers = np.full(shape, np.nan, np.float32)
        date_years = _convert_to_years(self.days)
        for quality, year in zip(layers[-1], years, strict=True):
            is_observed = is_clear[date_years == year].sum(axis=0) >= MIN_CLEAR_DATE_COUNT
            quality[:] = np.where(is_observed, SeasonQuality.NO_SEASON, SeasonQuality.TOO_FEW_DATES)

        observed_pixels = np.flatnonzero(is_clear.sum(axis=0) >= MIN_CLEAR_DATE_COUNT)
        seasons = find_seasons(index_values.take(observed_pixels, axis=1), self.days, self.criteria)
        peak_days = np.where(np.isnan(seasons.peak), seasons.maximum, seasons.peak).round()
        year_indexes = _convert_to_years(peak_days.clip(*self.days[[0, -1]])) - years[0]
        kept, season_indexes = self._number_seasons(seasons, year_indexes)
        fields = np.stack([getattr(seasons, name)[kept] for name in _VARIABLES])
        fields[: len(_DATE_VARIABLES)] = fields[: len(_DATE_VARIABLES)].round()
        pixels = observed_pixels[seasons.pixels[kept]]
        layers[:, year_indexes[kept], season_indexes, pixels] = fields
        return layers

    def _number_seasons(
        self, seasons: Seasons, year_indexes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indexes of each year's largest seasons, and their order within the year."""
        groups = seasons.pixels * len(self.years) + year_indexes
        by_size = np.lexsort((-seasons.amplitude, groups))
        kept = np.sort(by_size[_rank_within_groups(groups[by_size]) < self.season_count])
        return kept, _rank_within_groups(groups[kept])


def _check_criteria(
    threshold: float, min_amplitude: float | None, max_gap_days: int
) -> SeasonCriteria:
    if not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise build_argument_error("threshold", "a fraction between 0 and 1", threshold)
    if not (min_amplitude is None or (isinstance(min_amplitude, Real) and min_amplitude > 0)):
        raise build_argument_error("min_amplitude", "a number above 0", min_amplitude)
    max_gap_days = check_integer("max_gap_days", max_gap_days)
    return SeasonCriteria(float(threshold), min_amplitude, max_gap_days)


def _extract_tile(tile: np.ndarray, extractor: _PhenologyExtractor) -> np.ndarray:
    layers = apply_in_batches(extractor.extract, tile.reshape(*tile.shape[:2], -1))
    return layers.reshape(*layers.shape[:-1], *tile.shape[2:])


def _build_dataset(series: Series, layers: da.Array, years: np.ndarray) -> xr.Dataset:
    """Label the layers (variable, year, season, y, x), and give each its type."""
    arrays = dict(zip(_VARIABLES, series.drop_table_column(layers), strict=True))
    for name in _DATE_VARIABLES:
        days = arrays[name].astype(np.float64)
        arrays[name] = days.map_blocks(decode_dates, meta=np.empty((0,) * days.ndim, DATE_DTYPE))
    arrays["quality"] = arrays["quality"].astype(np.uint8)
    dims = ("year", "season", *series.pixel_dims)
    coords = get_spatial_coords(series.source, (*_VARIABLES, "year", "season"))
    coords |= {"year": years, "season": np.arange(layers.shape[2])}
    result = xr.Dataset({name: (dims, array) for name, array in arrays.items()}, coords)
    result["quality"].attrs = {
        "flag_masks": [flag.value for flag in SeasonQuality],
        "flag_meanings": " ".join(str(flag.name).lower() for flag in SeasonQuality),
    }
    return result if series.is_cube else result.transpose("sample", ...)


def _convert_to_years(days: np.ndarray) -> np.ndarray:
    dates = days.astype(np.int64).astype("datetime64[D]")
    return dates.astype("datetime64[Y]").astype(np.int64) + 1970


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return the position of each element of the sorted `groups` among its equals."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
