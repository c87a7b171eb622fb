"""What scenes and series each supply to the one `fit` and the one `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import dask.array as da
import numpy as np
import xarray as xr
from torch import Tensor

from ..labels.samples import LabelledPixels
from .model import Model, Preprocessor
from .options import FitPlan
from .outputs import OutputRequest
from .scenes.data import SceneData
from .scenes.inference import predict_scene
from .scenes.preprocessor import ScenePreprocessor
from .series.data import SeriesData
from .series.inference import predict_series
from .series.preprocessor import SeriesPreprocessor
from .training_set import Inputs

Source = xr.Dataset | xr.DataArray


class TrainingData(Protocol):
    """The labelled sources of a fit. One instance can serve fits to several subsets of labels."""

    @property
    def labels(self) -> LabelledPixels:
        """The labels that lie on data."""

    @property
    def weights(self) -> np.ndarray:
        """The number of labelled pixels that each label represents."""

    @property
    def map_positions(self) -> np.ndarray:
        """The source, row and column ``(pixel, 3)`` of a sample of pixels; empty for tables."""

    def fit_preprocessor(self, indexes: np.ndarray, plan: FitPlan) -> Preprocessor:
        """Fit the preprocessor of the plan's recipe, using only the labels at `indexes`."""

    def read_inputs(self, preprocessor: Any, indexes: np.ndarray, plan: FitPlan) -> Inputs:
        """Read the input of the plan's network for the labels at `indexes`."""

    def sample_unlabelled(self, preprocessor: Any, count: int, seed: int) -> Tensor:
        """Read an ensemble's input for about `count` random pixels."""

    def read_baseline_features(self) -> tuple[np.ndarray, str]:
        """Return plain features ``(label, feature)`` for a baseline, and their description."""


@dataclass(frozen=True)
class Modality:
    """A kind of source.

    Attributes
    ----------
    preprocessor_type
        Its `Preprocessor`.
    read_training_data
        Reads the statistics of labelled sources.
    predict
        Returns a lazy array ``(output, y, x)`` or ``(output, sample)``.
    """

    preprocessor_type: type[Preprocessor]
    read_training_data: Callable[[Sequence[Any], LabelledPixels, FitPlan], TrainingData]
    predict: Callable[[Any, Model, OutputRequest], da.Array]


MODALITIES = {
    "scene": Modality(ScenePreprocessor, SceneData.read, predict_scene),
    "series": Modality(SeriesPreprocessor, SeriesData.read, predict_series),
}


def get_source_kind(source: object) -> str:
    """Return ``"series"`` for a DataArray with a time dimension, and otherwise ``"scene"``."""
    return "series" if isinstance(source, xr.DataArray) and "time" in source.dims else "scene"
