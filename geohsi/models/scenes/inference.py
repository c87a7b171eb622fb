"""Mapping a scene: one task for each tile, from stored values to the finished result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import torch
from torch import Tensor, nn

from ...grid.chunks import plan_halo_tiles
from ...grid.tiling import TileWindow, map_tiles
from ...networks import build_evaluator, freeze_linear_layers
from ...networks.student import NoveltyDetector, SceneStudent
from ...networks.window_adapter import WindowAdapter
from ...runtime.devices import choose_tile_size
from ...runtime.inference import InferenceSession, run_with_oom_split
from ...spectral.scene import Scene, SceneArrays
from ...spectral.windows import view_windows
from ..model import Model
from ..outputs import OutputRequest, is_largely_novel, warn_if_largely_novel
from .channels import ChannelProjection, ChannelReader
from .screening import WIDE_PATCH_SIDE, SceneSample

TILE_SIDE = 256  # larger tiles are slightly faster, but memory then grows with the scene's width

_NOVELTY_PATCH_COUNT = 32
_ESTIMATOR_BATCH_SIZE = 2**22  # values


class ScenePipeline(nn.Module):
    """The modules that a tile passes through. Tasks use it after `prepare`."""

    evaluate_network: Callable[[Tensor], Tensor]

    def __init__(
        self,
        projection: ChannelProjection,
        module: WindowAdapter | None,
        detector: NoveltyDetector | None,
    ) -> None:
        super().__init__()
        self.projection, self.module, self.detector = projection, module, detector

    def prepare(self) -> "ScenePipeline":
        """Build the fastest exact evaluator of the network, on its current device."""
        if self.module is not None:
            if isinstance(self.module.network, SceneStudent):
                freeze_linear_layers(self.module.network)
            else:
                self.evaluate_network = build_evaluator(self.module)
        return self


@dataclass(frozen=True, eq=False)
class TilePredictor:
    """Computes an `OutputRequest` for the tiles of one scene."""

    reader: ChannelReader
    session: InferenceSession
    estimator: Any
    request: OutputRequest
    window: int
    edge: str

    @property
    def halo(self) -> int:
        """The margin that a tile needs, in pixels."""
        return self.window // 2 + self.request.smoothing_radius

    def __call__(self, tiles: list[np.ndarray], interior: tuple[slice, slice]) -> np.ndarray:
        """Return ``(layer, y, x)`` for tiles with a halo, whose `interior` lies in the scene."""
        halo, is_inside = self.halo, np.zeros(tiles[0].shape[1:], bool)
        is_inside[interior] = True
        if self.edge == "zero":
            is_valid, *arrays = self.reader.prepare_tile(tiles, interior)
        else:  # the padding is input to the network, but gets no result
            is_valid, *arrays = self.reader.prepare_tile(tiles)
        has_result = is_valid & is_inside
        centre = has_result[halo : len(has_result) - halo, halo : has_result.shape[1] - halo]
        result = self.request.create_empty_tile(centre.shape)
        if not centre.any():
            return result

        # Flight lines have wide empty margins, which need no work.
        rows, columns = (np.flatnonzero(centre.any(axis=axis)) for axis in (1, 0))
        top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
        box = np.s_[..., top : bottom + 2 * halo, left : right + 2 * halo]
        inputs = [array[box] for array in (has_result, is_valid, *arrays)]
        run = partial(self.session.run, self._evaluate)
        outputs = run_with_oom_split(run, *inputs, axis_count=2, halo=halo)
        result[:, top:bottom, left:right] = self.request.convert_result(outputs)
        return result

    def _evaluate(self, pipeline: ScenePipeline, has_result: Tensor, *inputs: Tensor) -> Tensor:
        """Calibrate, project, evaluate, smooth and select, all on the device."""
        request, channels, margin = self.request, pipeline.projection(*inputs), self.window // 2
        centre = np.s_[
            ..., margin : channels.shape[1] - margin, margin : channels.shape[2] - margin
        ]
        network = None if pipeline.module is None else pipeline.module.network
        outputs = novelty = None
        if isinstance(network, SceneStudent):
            scores = network.evaluate_tile(
                channels, lambda context: request.score_with_student(network, context.flatten(1))
            )
            outputs, novelty = scores[: request.target.output_count], scores[-1]
            # Class selection needs only the order of the logits.
            if request.kind != "codes" or request.smoothing_radius:
                outputs = request.target.activate(outputs, dim=0)
            return request.finish_tile(outputs, novelty, has_result[centre])

        if request.needs_outputs and network is None:
            outputs = torch.from_numpy(self._apply_estimator(channels.numpy()))
        elif request.needs_outputs:
            outputs = request.target.activate(pipeline.evaluate_network(channels), dim=0)
        if request.needs_novelty and pipeline.detector is not None:
            pixels = channels[centre].movedim(0, -1)
            novelty = pipeline.detector(pixels.flatten(0, 1)).view(pixels.shape[:2])
        return request.finish_tile(outputs, novelty, has_result[centre])

    def _apply_estimator(self, channels: np.ndarray) -> np.ndarray:
        windows = view_windows(channels, self.window)
        strip_count = min(windows.size // _ESTIMATOR_BATCH_SIZE + 1, len(windows))
        outputs = [
            self.request.target.apply_estimator(self.estimator, strip.reshape(-1, strip[0, 0].size))
            for strip in np.array_split(windows, strip_count)
        ]
        return np.concatenate(outputs).T.reshape(-1, *windows.shape[:2])


def predict_scene(source: Scene, model: Model, request: OutputRequest) -> da.Array:
    """Return the lazy result ``(layer, y, x)``. A sample of the scene is checked at the call."""
    scene, preprocessor = SceneArrays.from_xarray(source), model.preprocessor
    reader, sample = preprocessor.screen_scene(scene, check=request.check)
    heights = preprocessor.get_heights(scene)
    predictor = _build_predictor(reader, model, request)
    can_check_novelty = request.check and model.detector is not None and not request.needs_novelty
    if can_check_novelty and is_largely_novel(_compute_sample_novelty(predictor, sample)):
        is_small = scene.spectra[0].size <= _NOVELTY_PATCH_COUNT * WIDE_PATCH_SIDE**2
        patch_side = max(scene.spectra.shape[1:]) if is_small else WIDE_PATCH_SIDE
        sample = SceneSample.read(scene.spectra, heights, _NOVELTY_PATCH_COUNT, patch_side)
        warn_if_largely_novel(_compute_sample_novelty(predictor, sample), "scene")

    arrays = reader.list_arrays(scene, heights)
    values_per_pixel = len(scene.spectra) + sum(preprocessor.input_sizes) + request.layer_count
    side, concurrency = choose_tile_size(
        predictor.session.device, values_per_pixel, scene.spectra[0].size, TILE_SIDE
    )
    return map_tiles(
        _predict_tile,
        arrays,
        predictor,
        tiles=plan_halo_tiles(arrays[0], side, predictor.halo, concurrency),
        leading=(request.layer_count,),
        dtype=request.dtype,
        halo=predictor.halo,
        edge=model.edge,
        pass_window=True,
    )


def _build_predictor(reader: ChannelReader, model: Model, request: OutputRequest) -> TilePredictor:
    if isinstance(model.network, SceneStudent):
        # The reduction is linear, so only its few channels are ever computed.
        weights = model.network.reduction.weight.detach().numpy() @ reader.spectra.matrix
        reader = replace(reader, spectra=replace(reader.spectra, weights=weights))
    pipeline = ScenePipeline(reader.build_projection(), model.module, model.detector)
    device = "cpu" if model.module is None else request.device
    session = InferenceSession.from_network(
        pipeline, device, request.precision, ScenePipeline.prepare
    )
    return TilePredictor(reader, session, model.estimator, request, model.window, model.edge)


def _compute_sample_novelty(predictor: TilePredictor, sample: SceneSample) -> np.ndarray:
    """Return the novelty at the centres of the patches, where their context is complete."""
    # The requested device may exist only on a cluster's workers.
    predictor = replace(
        predictor,
        request=OutputRequest(predictor.request.target, "novelty"),
        session=InferenceSession.from_network(predictor.session.network, "cpu"),
    )
    halo = predictor.halo
    arrays = [array for array in (sample.spectra, sample.heights) if array is not None]
    padded = [np.pad(array, [(0, 0), (halo, halo), (halo, halo)], "reflect") for array in arrays]
    novelty = predictor(padded, (slice(None), slice(None)))[0]
    if sample.is_whole_scene:
        return novelty
    patches = novelty.reshape(len(novelty), -1, sample.patch_width)
    top, left = (min(halo, size // 3) for size in patches.shape[::2])
    return patches[top : len(patches) - top, :, left : sample.patch_width - left]


def _predict_tile(
    tiles: list[np.ndarray], predictor: TilePredictor, *, window: TileWindow
) -> np.ndarray:
    return predictor(tiles, predictor.reader.find_interior(window, predictor.halo))
