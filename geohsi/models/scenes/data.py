"""Labelled scenes as training data: their statistics, and the pixels around their labels."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import dask
import numpy as np
import torch
from dask.delayed import Delayed
from torch import Tensor

from ...core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ...grid import Grid
from ...grid.chunks import plan_halo_tiles
from ...grid.tiling import TileWindow, build_gather_tasks, compute_tile_tasks, select_pixels
from ...labels.samples import LabelledPixels
from ...networks.context import CONTEXT_LEVELS, compute_context, get_context_radius
from ...runtime.inference import InferenceSession
from ...spectral.band_matching import MIN_PRESENT_FRACTION, BandSet
from ...spectral.projection import Projection
from ...spectral.scene import Scene, SceneArrays
from ...spectral.statistics import Moments, compute_difference_moments, compute_moments
from ...spectral.terrain import choose_ground_windows, subtract_ground
from ..options import FitPlan
from ..scale_check import EXAMPLE_COUNT, check_same_scale, draw_examples
from ..training_set import Inputs, WindowBank, check_trainable
from .channels import ChannelReader
from .pooling import align_bands, restrict_bands
from .preprocessor import ScenePreprocessor
from .projections import fit_lidar_projection, fit_spectral_projection
from .screening import describe_partial_bands

Region = tuple[slice, ...]

_TILE_SIDE = 256
_MAX_SCENE_SIZE, _REGION_COUNT = 2**30, 128  # values; a larger scene is sampled in square regions
_MAX_MOMENT_PIXELS, _NOISE_PIXEL_COUNT = 2**18, 2**16
_SAMPLE_PIXEL_COUNT = 2**14  # of all scenes together
_MIN_COMPLETE_FRACTION = 0.1  # of the pixels, which must have every band that is used
_MAX_LDA_LABELS = 2**13
_MAX_UNPATCHED_PIXELS, _PATCH_COUNT, _PATCH_SIDE = 2**18, 40, 32  # for unlabelled pixels


@dataclass(frozen=True)
class _SceneSurvey:
    """What one pass over a scene gives. Before it is computed, its fields are lazy."""

    spectra: Moments
    differences: Moments
    heights: Moments | None
    label_bits: list[np.ndarray]  # for spectra and LiDAR: which bands each label has, packed
    sample: np.ndarray  # (band, pixel)


@dataclass(frozen=True)
class SceneData:
    """Labelled scenes in the bands of the first, and their statistics.

    Attributes
    ----------
    scenes
        The scenes that have labels, by index. Others may be test data, and must not shape a model.
    labels, map_positions
        See `TrainingData`.
    spectra, differences, heights
        The moments of the spectra, of the differences between neighbours, and of the LiDAR.
    template
        A preprocessor with all that does not depend on the recipe; or the pretrained model's.
    readers
        With a pretrained model, the reader of its channels from each scene.
    """

    scenes: dict[int, SceneArrays]
    labels: LabelledPixels
    map_positions: np.ndarray
    spectra: Moments
    differences: Moments
    heights: Moments | None
    template: ScenePreprocessor
    readers: dict[int, ChannelReader]
    device: Any

    @classmethod
    def read(cls, sources: Sequence[Scene], labels: LabelledPixels, plan: FitPlan) -> Self:
        """Read each labelled scene once."""
        options, pretrained = plan.options, plan.options.pretrained
        arrays = [SceneArrays.from_xarray(source) for source in sources]
        scenes = {index: arrays[index] for index in np.unique(labels.scene_indexes).tolist()}
        first = min(scenes)
        readers = {}
        if pretrained is None:
            uses_lidar = plan.recipe.lidar is not None and scenes[first].lidar is not None
        else:
            uses_lidar = pretrained.preprocessor.lidar is not None
            for index, scene in scenes.items():
                readers[index], _ = pretrained.preprocessor.screen_scene(scene, check=options.check)
        aligned = align_bands(scenes, needs_lidar=plan.recipe.lidar is not None and not pretrained)
        aligned = restrict_bands(aligned, options.bands)
        regions = {
            i: _choose_regions(scene, labels.select_scene(i)) for i, scene in aligned.items()
        }

        ground_windows: tuple[int, ...] = ()
        if pretrained is not None:
            ground_windows = pretrained.preprocessor.ground_windows
        elif uses_lidar:
            lidars = [s.lidar[r] for i, s in aligned.items() for r in regions[i]]  # type: ignore[index]
            is_raw = options.surface is None and plan.recipe.lidar == "raw"
            grid = Grid.from_xarray(sources[first])
            ground_windows = choose_ground_windows(
                lidars, grid, False if is_raw else options.surface
            )

        surveys, positions = _survey_scenes(aligned, regions, labels, ground_windows)
        good_band = _drop_sparse_bands(surveys, aligned[first].good_band)
        if not np.array_equal(good_band, aligned[first].good_band):
            aligned = {
                index: replace(scene, good_band=good_band) for index, scene in aligned.items()
            }
            surveys, positions = _survey_scenes(aligned, regions, labels, ground_windows)

        spectra = _merge_moments(surveys, "spectra").drop_constant_bands("the scene")
        _check_band_counts(surveys, spectra)
        heights = _check_heights(_merge_moments(surveys, "heights")) if uses_lidar else None
        samples = {index: survey.sample[spectra.bands] for index, survey in surveys.items()}
        if options.check:
            check_same_scale(samples, "scene")
        sample = np.hstack(list(samples.values()))
        has_data = np.isfinite(sample).any(axis=0)
        has_gap = ~np.isfinite(sample[:, has_data])
        template = ScenePreprocessor(
            BandSet.from_scene(aligned[first]),
            Projection.fit_standardization(spectra),
            None if heights is None else Projection.fit_standardization(heights),
            None if heights is None else np.stack([heights.minimum, heights.maximum]),
            () if heights is None else ground_windows,
            draw_examples(sample),
            has_gap.any(axis=1),
            window=1,
            edge="zero",
        )
        if pretrained is None:
            _warn_of_partial_bands(has_gap, spectra.bands)
        else:
            template = pretrained.preprocessor
        is_usable = np.concatenate(
            [_find_usable_labels(s, spectra, heights) for s in surveys.values()]
        )
        return cls(
            scenes if pretrained else aligned,
            check_trainable(labels, is_usable, pretrained),
            positions[has_data & (positions[:, 0] >= 0)],
            spectra,
            _merge_moments(surveys, "differences"),
            heights,
            template,
            readers,
            options.device,
        )

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.labels))

    def fit_preprocessor(self, indexes: np.ndarray, plan: FitPlan) -> ScenePreprocessor:
        if plan.options.pretrained is not None:
            return self.template

        def read_components(projection: Projection) -> tuple[np.ndarray, np.ndarray]:
            labels = self.labels[indexes]
            labels = labels[
                labels.sample_indexes(_MAX_LDA_LABELS, np.random.default_rng(plan.options.seed))
            ]
            preprocessor = replace(self.template, spectra=projection, lidar=None)
            return self._read_windows(preprocessor, labels)[:].flatten(1).numpy(), labels.strata

        return replace(
            self.template,
            spectra=fit_spectral_projection(plan, self.spectra, self.differences, read_components),
            lidar=None if self.heights is None else fit_lidar_projection(plan.recipe, self.heights),
            window=plan.spec.window,
            edge=plan.recipe.edge,
        )

    def read_inputs(self, preprocessor: Any, indexes: np.ndarray, plan: FitPlan) -> Inputs:
        labels = self.labels[indexes]
        if plan.spec.is_ensemble:
            return self._read_context(
                preprocessor, labels.scene_indexes, labels.rows, labels.columns
            )
        return self._read_windows(preprocessor, labels)

    def sample_unlabelled(self, preprocessor: Any, count: int, seed: int) -> Tensor:
        """In large scenes the pixels lie in patches, because each needs its neighbourhood."""
        rng = np.random.default_rng(seed)
        anchors = self.map_positions
        if len(anchors) == 0:
            anchors = np.c_[self.labels.scene_indexes, self.labels.rows, self.labels.columns]
        shapes = {index: scene.spectra.shape[1:] for index, scene in self.scenes.items()}
        if sum(height * width for height, width in shapes.values()) > _MAX_UNPATCHED_PIXELS:
            anchors = rng.permutation(anchors)[:_PATCH_COUNT]
        positions = rng.choice(anchors, count)
        positions[:, 1:] += rng.integers(-_PATCH_SIDE // 2, _PATCH_SIDE // 2, (count, 2))
        positions[:, 1:] %= [shapes[index] for index in positions[:, 0].tolist()]
        context = self._read_context(preprocessor, *np.unique(positions, axis=0).T)
        return context[context[:, 0].any(dim=1)]

    def read_map_pixels(self, preprocessor: ScenePreprocessor) -> Tensor:
        """Return the input channels ``(pixel, channel)`` at `map_positions`."""
        codes = np.ones(len(self.map_positions), int)
        positions = self.map_positions[np.argsort(self.map_positions[:, 0], kind="stable")]
        scene_indexes, rows, columns = positions.T
        pixels = LabelledPixels(scene_indexes, rows, columns, codes, self.labels.legend)
        return self._read_windows(replace(preprocessor, window=1), pixels)[:].flatten(1)

    def read_baseline_features(self) -> tuple[np.ndarray, str]:
        preprocessor = replace(self.template, window=1)
        features = self._read_windows(preprocessor, self.labels)[:].flatten(1).numpy()
        return features, f"single pixels of {preprocessor}"

    def _read_windows(self, preprocessor: ScenePreprocessor, labels: LabelledPixels) -> WindowBank:
        positions = labels.scene_indexes, labels.rows, labels.columns
        halo, edge = preprocessor.window // 2, preprocessor.edge
        banks, order = self._gather(_cut_windows, preprocessor, *positions, halo=halo, edge=edge)
        return WindowBank.concatenate(banks).reorder(order)

    def _read_context(self, preprocessor: ScenePreprocessor, *positions: np.ndarray) -> Tensor:
        halo = get_context_radius(CONTEXT_LEVELS[-1])
        parts, order = self._gather(_cut_context, preprocessor, *positions, halo=halo, edge="zero")
        return torch.from_numpy(np.concatenate(parts)[order])

    def _gather(
        self,
        function: Callable[..., Any],
        preprocessor: ScenePreprocessor,
        *positions: np.ndarray,
        halo: int,
        edge: str,
    ) -> tuple[list[Any], np.ndarray]:
        """Call `function` on the tiles that hold the pixels. Also return the pixels' order."""
        scene_indexes, rows, columns = positions
        tasks, pixel_indexes = [], []
        for index in np.unique(scene_indexes).tolist():
            scene, selected = self.scenes[index], np.flatnonzero(scene_indexes == index)
            reader = self.readers.get(index) or ChannelReader.from_scene(
                scene, preprocessor.spectra, preprocessor.lidar, preprocessor.examples
            )
            arrays = reader.list_arrays(scene, preprocessor.get_heights(scene))
            session = InferenceSession.from_network(reader.build_projection(), self.device)
            scene_tasks, order = build_gather_tasks(
                partial(_run_on_tile, function, reader, session, halo, edge),
                arrays,
                rows[selected],
                columns[selected],
                tiles=plan_halo_tiles(arrays[0], _TILE_SIDE, halo) if halo else scene.tiles,
                halo=halo,
                edge=edge,
                pass_window=True,
            )
            tasks += scene_tasks
            pixel_indexes.append(selected[np.argsort(order)])
        return compute_tile_tasks(tasks), np.argsort(np.concatenate(pixel_indexes))


def _run_on_tile(
    function: Callable[..., Any],
    reader: ChannelReader,
    session: InferenceSession,
    halo: int,
    edge: str,
    tiles: list[np.ndarray],
    rows: np.ndarray,
    columns: np.ndarray,
    *,
    window: TileWindow,
) -> Any:
    if halo == 0:  # only the pixels themselves are projected
        tiles = [tile[:, rows, columns, None] for tile in tiles]
        rows, columns = np.arange(len(rows)), np.zeros_like(columns)
    if halo and edge == "zero":
        inputs = reader.prepare_tile(tiles, reader.find_interior(window, halo))
    else:
        inputs = reader.prepare_tile(tiles)
    return function(session, inputs, rows, columns, halo)


def _cut_windows(
    session: InferenceSession, inputs: list[np.ndarray], rows: Any, columns: Any, halo: int
) -> WindowBank:
    channels = session.run(lambda project, *tensors: project(*tensors), *inputs)
    return WindowBank.from_tile(channels, rows, columns, 2 * halo + 1)


def _cut_context(
    session: InferenceSession, inputs: list[np.ndarray], rows: Any, columns: Any, halo: int
) -> np.ndarray:
    def compute(project: Any, rows: Tensor, columns: Tensor, *tensors: Tensor) -> Tensor:
        levels = compute_context(project(*tensors).movedim(0, -1)[None])
        return torch.stack([level[0, rows, columns] for level in levels], dim=1)

    return session.run(compute, rows, columns, *inputs)


def _choose_regions(scene: SceneArrays, labels: LabelledPixels) -> list[Region]:
    """Return the whole scene; or for a very large one, seeded squares, half of them at labels."""
    if scene.spectra.size <= _MAX_SCENE_SIZE:
        return [(slice(None),) * 3]
    rng, side = np.random.default_rng(0), _TILE_SIDE
    labelled = rng.permutation(np.unique([labels.rows // side, labels.columns // side], axis=1).T)
    random = rng.integers(scene.spectra.shape[1:], size=(_REGION_COUNT // 2, 2)) // side
    corners = side * np.unique(np.vstack([labelled[: _REGION_COUNT // 2], random]), axis=0)
    return [np.s_[:, top : top + side, left : left + side] for top, left in corners.tolist()]


def _survey_scenes(
    scenes: dict[int, SceneArrays],
    regions: dict[int, list[Region]],
    labels: LabelledPixels,
    ground_windows: tuple[int, ...],
) -> tuple[dict[int, _SceneSurvey], np.ndarray]:
    """Return each scene's survey, and the positions of their samples (scene -1 for labels)."""
    pixel_count = sum(scenes[i].spectra[region][0].size for i in scenes for region in regions[i])
    sample_size = int(np.clip(_SAMPLE_PIXEL_COUNT / len(scenes), 64, 2 * EXAMPLE_COUNT))
    lazy, positions = [], []
    for index, scene in scenes.items():
        scene_labels, good_band = labels.select_scene(index), scene.good_band
        parts = [scene.spectra[region] for region in regions[index]]
        moment_step = pixel_count // _MAX_MOMENT_PIXELS + 1
        noise_step = pixel_count // _NOISE_PIXEL_COUNT + 1
        spectra = [compute_moments(part, good_band, moment_step) for part in parts]
        differences = [compute_difference_moments(part, good_band, noise_step) for part in parts]
        arrays, heights = [scene.spectra], []
        if ground_windows:
            arrays.append(scene.lidar)
            normalised = subtract_ground(scene.lidar, ground_windows)
            heights = [compute_moments(normalised[region]) for region in regions[index]]
        label_bits = [_pack_finite_flags(array, scene_labels) for array in arrays]
        positions.append(_draw_positions(index, scene, regions[index], scene_labels, sample_size))
        sample = select_pixels(scene.spectra, *positions[-1][:, 1:].T)
        lazy.append((spectra, differences, heights, label_bits, sample))
    surveys = {}
    for index, (*moments, label_bits, sample) in zip(scenes, dask.compute(*lazy), strict=True):
        merged: list[Any] = [reduce(Moments.merge, parts) if parts else None for parts in moments]
        surveys[index] = _SceneSurvey(merged[0], merged[1], merged[2], label_bits, sample)
    return surveys, np.vstack(positions)


def _draw_positions(
    index: int, scene: SceneArrays, regions: list[Region], labels: LabelledPixels, count: int
) -> np.ndarray:
    """Draw mostly uniform pixels, and some labels, which lie on data and on rare ground."""
    rng, shape = np.random.default_rng(0), scene.spectra.shape[1:]
    drawn = labels[labels.sample_indexes(count // 4, rng)]
    bounds = [[s.indices(n)[:2] for s, n in zip(r[1:], shape, strict=True)] for r in regions]
    rows, columns = rng.integers(*rng.choice(np.array(bounds), count - len(drawn)).T)
    uniform = np.c_[np.full(len(rows), index), rows, columns]
    return np.vstack([uniform, np.c_[np.full(len(drawn), -1), drawn.rows, drawn.columns]])


def _pack_finite_flags(array: Any, labels: LabelledPixels) -> Delayed:
    tasks, order = build_gather_tasks(
        _pack_tile_flags, array, labels.rows, labels.columns, tiles=array.chunks[1:]
    )
    return dask.delayed(np.concatenate)(tasks)[order]


def _pack_tile_flags(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.packbits(np.isfinite(tile[:, rows, columns].T), axis=1)


def _merge_moments(surveys: dict[int, _SceneSurvey], name: str) -> Moments:
    return reduce(Moments.merge, [getattr(survey, name) for survey in surveys.values()])


def _drop_sparse_bands(surveys: dict[int, _SceneSurvey], good_band: np.ndarray) -> np.ndarray:
    """Mark the bands of least coverage as bad, until enough pixels have all the others."""
    is_finite = np.isfinite(np.hstack([survey.sample for survey in surveys.values()]))
    has_data = np.isin(np.arange(len(good_band)), _merge_moments(surveys, "spectra").bands)
    is_finite = is_finite[:, is_finite[has_data].any(axis=0)]
    is_kept = has_data.copy()
    for band in np.argsort(is_finite.sum(axis=1)):
        if is_finite[is_kept].all(axis=0).sum() >= _MIN_COMPLETE_FRACTION * is_finite.shape[1]:
            break
        is_kept[band] = False
    if len(dropped := np.flatnonzero(has_data & ~is_kept)):
        message = (
            f"Under {_MIN_COMPLETE_FRACTION:.0%} of the pixels have data in every band, so the "
            f"model does without those of least coverage: band {format_list(dropped + 1)}."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=2)
    return good_band & ~(has_data & ~is_kept)


def _check_band_counts(surveys: dict[int, _SceneSurvey], pooled: Moments) -> None:
    """Raise an error for a scene that has data, but too few bands for any pixel to be used."""
    for index, survey in surveys.items():
        count = np.isfinite(survey.sample[pooled.bands]).any(axis=1).sum()
        if 0 < count < MIN_PRESENT_FRACTION * len(pooled.bands):
            raise GeohsiError(
                f"Scene {index + 1} lacks {len(pooled.bands) - count} of the others' "
                f"{len(pooled.bands)} bands, or has them empty or marked bad. To train without "
                "them, pass that scene as ",
                Argument("bands"),
                ", or select the rest with .isel.",
            )


def _warn_of_partial_bands(has_gap: np.ndarray, bands: np.ndarray) -> None:
    def format_bands(is_selected: np.ndarray, limit: int) -> str:
        return f"band {format_list(bands[is_selected] + 1, limit)}"

    if message := describe_partial_bands(has_gap, format_bands):
        warnings.warn(message, GeohsiWarning, stacklevel=2)


def _find_usable_labels(
    survey: _SceneSurvey, spectra: Moments, heights: Moments | None
) -> np.ndarray:
    """Return which labels have enough of the used bands, and all of the used LiDAR layers."""

    def count_present(bits: np.ndarray, bands: np.ndarray) -> np.ndarray:
        selection = np.packbits(np.isin(np.arange(8 * bits.shape[1]), bands))
        return np.bitwise_count(bits & selection).sum(axis=1)

    band_counts = count_present(survey.label_bits[0], spectra.bands)
    is_usable = band_counts >= MIN_PRESENT_FRACTION * len(spectra.bands)
    if heights is not None:
        is_usable &= count_present(survey.label_bits[1], heights.bands) == len(heights.bands)
    return is_usable


def _check_heights(heights: Moments) -> Moments | None:
    if heights.count and (heights.maximum == heights.minimum).all():
        message = "The LiDAR is constant, so the model does without it."
        warnings.warn(message, GeohsiWarning, stacklevel=2)
        return None
    return heights.drop_constant_bands("the LiDAR")
