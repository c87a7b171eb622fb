"""The preprocessing of a model of series."""

import copy
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ...core.errors import Argument, GeohsiError, format_list
from ...grid import get_spatial_coords
from ...grid.tiling import map_tiles
from ...networks.discriminant import SeriesDiscriminant
from ...networks.encoder import SERIES_LAYOUTS, SeriesAdapter, SeriesBlend, SeriesEncoder
from ...networks.recipes import Recipe
from ...networks.registry import NetworkSpec
from ...timeseries.series import Series
from ..custom_modules import wrap_series_module
from ..model import CUSTOM_NETWORK
from ..model_file import ModelRecord, export_weights, require
from ..scale_check import describe_mismatch, draw_examples
from ..targets import Target
from .time_steps import CoverageRequirement, StepResampler, TimeSteps
from .tokens import fit_encoder_scaling, get_day_of_year

_KEEP_PROBABILITY, _MAX_TOKEN_COUNT = 0.85, 48  # of a year's clear dates, in each training step
_MAX_SHIFT_DAYS, _GAIN_STD = 3, 0.02


@dataclass(frozen=True, eq=False)
class SeriesPreprocessor:
    """The bands and dates that a model of series expects.

    Attributes
    ----------
    bands
        Their names.
    examples
        Some clear training observations ``(band, observation)``.
    coverage
        The clear dates that a pixel needs.
    steps
        The time steps of the network; None for SITS-BERT, which takes any dates.
    """

    kind: ClassVar[str] = "series"
    window = 1
    edge = "reflect"
    bands: tuple[str, ...]
    examples: np.ndarray
    coverage: CoverageRequirement = field(default_factory=CoverageRequirement)
    steps: TimeSteps | None = None

    def check_scale(self, values: np.ndarray) -> None:
        """Raise an error if a sample ``(time, band, pixel)`` of the bands is in other units."""
        if mismatch := describe_mismatch(draw_observations(values), self.examples):
            raise GeohsiError(
                f"Compared with the model's training data, the values are {mismatch}. Correct "
                "that, or pass ",
                Argument("check", False),
                ".",
            )

    def compute_features(self, source: xr.DataArray) -> xr.DataArray:
        series = Series.from_xarray(source)
        if self.steps is None:
            return series.source.isel(band=list(series.find_bands(self.bands)))
        series = series.select_bands(self.bands)
        values = map_tiles(
            _resample_tile,
            series.values,
            self.steps.build_resampler(series.days),
            tiles=series.tiles,
            leading=(len(self.steps), len(self.bands)),
        )
        dates = self.steps.days.astype("datetime64[D]").astype("datetime64[ns]")
        coords = get_spatial_coords(source) | {"time": dates, "band": list(self.bands)}
        dims = ("time", "band", *series.pixel_dims)
        features = xr.DataArray(series.drop_table_column(values), coords, dims)
        return features.transpose("sample", ..., missing_dims="ignore")

    def build_module(
        self, spec: NetworkSpec, recipe: Recipe, target: Target, layout: str | None
    ) -> tuple[nn.Module, Self]:
        network = spec.build(target.output_count, len(self.steps or ()), len(self.bands))
        if spec.name == CUSTOM_NETWORK:
            day = self._get_step_days()
            return wrap_series_module(network, day, len(self.bands), target, layout), self
        if isinstance(network, SeriesEncoder):
            fit_encoder_scaling(network, self.examples[None])
        if recipe.initialize is not None:
            network.apply(recipe.initialize)
        return self.wrap_network(network)

    def build_discriminant(self, output_count: int, landmark_count: int) -> SeriesDiscriminant:
        sizes = output_count, len(self.steps or ()), len(self.bands)
        return SeriesDiscriminant(*sizes, n_landmarks=landmark_count)

    def wrap_network(self, network: nn.Module) -> tuple[nn.Module, Self]:
        if isinstance(network, SeriesEncoder | SeriesBlend):
            return network, self
        return SeriesAdapter(network, self._get_step_days()), self

    def augment(self, inputs: Tensor, recipe: Recipe) -> Tensor:
        """Return the series as another year might show them: other clear dates, other light."""
        if self.steps is None:
            return _augment_tokens(inputs, recipe.pixel_noise)
        previous = torch.cat([inputs[:, :1], inputs[:, :-1]], dim=1)
        following = torch.cat([inputs[:, 1:], inputs[:, -1:]], dim=1)
        is_kept = torch.rand_like(inputs[..., :1]) < _KEEP_PROBABILITY
        inputs = torch.where(is_kept, inputs, (previous + following) / 2)
        # On the arcsinh scale a gain is nearly an offset.
        offsets = _GAIN_STD * torch.randn_like(inputs[:, :1, :1])
        return inputs + offsets + recipe.pixel_noise * torch.randn_like(inputs)

    def extract_pixel_features(self, module: Any, inputs: Tensor) -> Tensor:
        """Return the embeddings of packed tokens, or the flattened time steps."""
        return module.embed(inputs) if self.steps is None else inputs.flatten(1)

    extract_estimator_features = extract_pixel_features

    def summarize(self) -> dict[str, Any]:
        requirement = str(self.coverage) if self.coverage.min_month_count else None
        return {"bands": list(self.bands), "pixels_need": requirement}

    def __str__(self) -> str:
        return format_list(self.bands)

    def export(self, module: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings: dict[str, Any] = {"bands": self.bands, **asdict(self.coverage)}
        arrays = {"examples": self.examples} | (self.steps.to_arrays() if self.steps else {})
        if isinstance(module, SeriesAdapter):
            settings |= {"layout": module.layout, "softmax": module.softmax}
            module = module.network
        if module is not None:
            network_settings = getattr(module, "settings", {})
            settings["network_settings"] = (
                network_settings if isinstance(network_settings, dict) else {}
            )
            arrays |= export_weights(module)
        return settings, arrays

    @classmethod
    def from_record(cls, record: ModelRecord) -> Self:
        bands, examples = tuple(map(str, record.settings["bands"])), record.arrays["examples"]
        require(bands, "it names no bands.")
        is_valid = examples.ndim == 2 and len(examples) == len(bands)
        require(is_valid, f"its examples must have a row for each of {len(bands)} bands.")
        coverage = CoverageRequirement.from_settings(record.settings)
        return cls(bands, examples, coverage, TimeSteps.from_arrays(record.arrays, len(bands)))

    def restore_module(
        self, record: ModelRecord, network: NetworkSpec | nn.Module, output_count: int
    ) -> nn.Module:
        settings = record.settings
        takes_tokens = isinstance(network, NetworkSpec) and network.takes_tokens
        require(takes_tokens == (self.steps is None), "its time steps do not match its network.")
        require(takes_tokens or output_count, "it has no classes.")
        if isinstance(network, nn.Module):
            layout, softmax = settings["layout"], bool(settings["softmax"])
            require(layout in SERIES_LAYOUTS, f"its layout {layout!r} is unknown.")
            restored = record.load_weights(copy.deepcopy(network).cpu().float())
            return SeriesAdapter(restored, self._get_step_days(), layout, softmax=softmax).eval()
        sizes = output_count, len(self.steps or ()), len(self.bands)
        build = partial(network.build, *sizes, **settings["network_settings"])
        return self.wrap_network(record.build_module(build))[0].eval()

    def _get_step_days(self) -> Tensor:
        assert self.steps is not None
        return torch.from_numpy(get_day_of_year(self.steps.days))


def draw_observations(values: np.ndarray) -> np.ndarray:
    """Return some clear observations of ``(time, band, pixel)``, as ``(band, observation)``."""
    return draw_examples(values.swapaxes(0, 1).reshape(values.shape[1], -1))


def _resample_tile(tile: np.ndarray, resampler: StepResampler) -> np.ndarray:
    steps = resampler(tile.reshape(*tile.shape[:2], -1))
    return np.moveaxis(steps, 0, -1).reshape(*steps.shape[1:], *tile.shape[2:])


def _augment_tokens(packed: Tensor, noise: float) -> Tensor:
    """Keep a random subset of each year's tokens, shift their dates, and perturb their values."""
    priorities = torch.rand_like(packed[..., -1]).where(packed[..., -1] > 0, 2)
    priorities, indexes = priorities.topk(min(_MAX_TOKEN_COUNT, packed.shape[2]), largest=False)
    tokens = packed.take_along_dim(indexes[..., None], dim=2)
    values, day, states = tokens[..., :-2], tokens[..., -2:-1], tokens[..., -1:]
    is_kept = (priorities < _KEEP_PROBABILITY) | (priorities == priorities[..., :1])

    weights = (states > 0) / (states > 0).sum()
    mean = (values * weights).sum(dim=(0, 1, 2))
    std = ((values - mean).square() * weights).sum(dim=(0, 1, 2)).sqrt()
    gains = 1 + _GAIN_STD * torch.randn_like(day[:, :1, :1])
    shifts = torch.randint_like(day[:, :1, :1], -_MAX_SHIFT_DAYS, _MAX_SHIFT_DAYS + 1)
    values = values * gains + noise * std * torch.randn_like(values)
    return torch.cat([values, day + shifts, states * is_kept[..., None]], dim=3)
