"""The last steps of a tile, for both modalities: smoothing, masking and class selection."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.errors import Argument, GeohsiWarning
from ..networks.bilateral import smooth_probabilities
from ..networks.student import Student, damp_logits
from ..runtime.devices import Device
from .targets import Classes, Target

_SUSPECT_NOVEL_FRACTION = 0.25  # in a small sample, from which a large sample is read
_MAX_NOVEL_FRACTION = 0.5


@dataclass(frozen=True)
class OutputRequest:
    """What to compute for each pixel, and how.

    Attributes
    ----------
    target
        That of the model.
    kind
        ``"outputs"`` (probabilities, or the value), ``"codes"``, ``"novelty"``, or
        ``"outputs_and_novelty"``.
    smoothing_radius
        The radius in pixels of the bilateral filter on probabilities; 0 for none.
    max_novelty
        The novelty above which a pixel is nodata.
    check, device, precision
        As for `probabilities`.
    """

    target: Target
    kind: Literal["outputs", "codes", "novelty", "outputs_and_novelty"] = "outputs"
    smoothing_radius: int = 0
    max_novelty: float | None = None
    check: bool = True
    device: Device = None
    precision: str = "float32"

    @property
    def needs_outputs(self) -> bool:
        """Whether the network must run."""
        return self.kind != "novelty"

    @property
    def needs_novelty(self) -> bool:
        """Whether the result depends directly on the novelty."""
        return self.kind.endswith("novelty") or self.max_novelty is not None

    @property
    def layer_count(self) -> int:
        """The length of the result's first axis."""
        if self.kind in ("codes", "novelty"):
            return 1
        return self.target.output_count + int(self.kind == "outputs_and_novelty")

    @property
    def dtype(self) -> np.dtype:
        """The data type of the result."""
        return self._legend.dtype if self.kind == "codes" else np.dtype(np.float32)

    def create_empty_tile(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a result ``(layer, *shape)`` that is all nodata."""
        nodata = self._legend.nodata if self.kind == "codes" else np.nan
        return np.full((self.layer_count, *shape), nodata, self.dtype)

    def score_with_student(self, student: Student, features: Tensor) -> Tensor:
        """Return a student's raw outputs ``(pixel, output)``, and then the novelty if needed.

        Damping keeps the order of the classes, so plain class selection skips the detector.
        """
        needs_damping = self.kind != "codes" or self.smoothing_radius > 0
        if not needs_damping and not self.needs_novelty:
            return student.perceptron(features)
        outputs = student.perceptron(features)
        novelty = student.detector(features, outputs)
        if needs_damping:
            outputs = damp_logits(outputs, novelty)
        return torch.cat([outputs, novelty[:, None]], dim=1) if self.needs_novelty else outputs

    def finish_tile(self, outputs: Any, novelty: Any, is_valid: Tensor) -> Tensor:
        """Return the result ``(layer, y, x)`` on the device, with class indexes for codes.

        Parameters
        ----------
        outputs
            Probabilities or values ``(output, y, x)``, if needed.
        novelty
            ``(y, x)``, if needed.
        is_valid
            ``(y, x)``. All three have a margin of `smoothing_radius`.
        """
        if self.max_novelty is not None:
            is_valid = is_valid & (novelty <= self.max_novelty)
        if radius := self.smoothing_radius:
            outputs = smooth_probabilities(outputs.where(is_valid, 0), radius)
            is_valid = is_valid[radius:-radius, radius:-radius]
        if self.kind == "codes":
            dtype = torch.uint8 if len(outputs) < 256 else torch.int16
            return outputs.max(dim=0).indices.where(is_valid, len(outputs)).to(dtype)[None]
        if self.kind == "novelty":
            outputs = novelty[None]
        elif self.kind == "outputs_and_novelty":
            outputs = torch.cat([outputs, novelty[None]])
        return outputs.float().where(is_valid, torch.nan)

    def convert_result(self, result: np.ndarray) -> np.ndarray:
        """Convert the class indexes of a downloaded result to codes."""
        if self.kind != "codes":
            return result
        return np.array([*self._legend.codes, self._legend.nodata], self.dtype)[result]

    @property
    def _legend(self) -> Any:
        assert isinstance(self.target, Classes)
        return self.target.legend


def is_largely_novel(novelty: np.ndarray) -> bool:
    """Return whether a small sample has enough novel pixels to justify reading a large one."""
    return _compute_novel_fraction(novelty) > _SUSPECT_NOVEL_FRACTION


def warn_if_largely_novel(novelty: np.ndarray, noun: str) -> None:
    """Warn if most of a sample of pixels is unlike every training label."""
    fraction = _compute_novel_fraction(novelty)
    if fraction > _MAX_NOVEL_FRACTION:
        warning = GeohsiWarning(
            f"About {fraction:.0%} of the {noun} is unlike every label that the model was trained "
            "on, so the result is unreliable there. Add labels, or leave those pixels unmapped "
            "with ",
            Argument("max_novelty", 1),
            ".",
        )
        warnings.warn(warning, stacklevel=4)


def _compute_novel_fraction(novelty: np.ndarray) -> float:
    return int((novelty > 1).sum()) / max(int(np.count_nonzero(~np.isnan(novelty))), 1)
