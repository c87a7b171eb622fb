"""Training one model from labelled data, by whichever method its network needs."""

import copy
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from dask.base import tokenize
from torch import Tensor, nn

from ..labels.grouping import Sites
from ..labels.points import get_location_names
from ..labels.samples import LabelledPixels
from ..networks.student import NoveltyDetector
from ..runtime.training import seed_torch, train_network
from .distillation import UNLABELLED_COUNT, distill_ensemble
from .ensemble import LANDMARK_COUNT, Ensemble, fit_ensemble
from .estimators import fit_estimator
from .fine_tuning import (
    FINE_TUNING_RATE_FACTOR,
    add_stored_labels,
    extend_labels,
    resize_output_layer,
)
from .folds import Folds, build_folds
from .held_out import HeldOut
from .modalities import MODALITIES, Source, TrainingData
from .model import CUSTOM_NETWORK, Model, Preprocessor
from .novelty import fit_novelty_detector, widen_detector
from .options import FitPlan
from .scenes.data import SceneData
from .targets import Target, create_target
from .training_set import Inputs, TrainingSet, draw_labels

_MAX_ENSEMBLE_LABELS, _MAX_ENSEMBLE_SCORES = 2**14, 2**21  # labels, and labels times classes
_MAX_DETECTOR_LABELS = 4096
_MAX_STORED_VALUES = 2**21  # of the training inputs that a model keeps
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Trainer:
    """Labelled data and a plan, from which models are trained on all or some of the labels.

    Attributes
    ----------
    data, plan
        What to train on, and what to train.
    site_labels, site_positions
        `data.labels` and `data.map_positions`, with overlapping sources merged into sites.
    has_pseudo_labels
        Whether the pretrained model supplied some of the labels.
    """

    data: TrainingData
    plan: FitPlan
    site_labels: LabelledPixels
    site_positions: np.ndarray
    has_pseudo_labels: bool = False

    @classmethod
    def from_sources(
        cls,
        sources: Sequence[Source],
        label_arrays: Sequence[Any],
        plan: FitPlan,
        *,
        allow_pseudo_labels: bool = True,
    ) -> Self:
        """Locate the labels on their sources, and read the sources' statistics."""
        labels = LabelledPixels.from_scenes(label_arrays, sources)
        label_count = len(labels)
        if plan.options.pretrained is not None:
            labels = extend_labels(
                labels, sources, plan.options.pretrained, plan.options, allow_pseudo_labels
            )
        data = MODALITIES[plan.spec.modality].read_training_data(sources, labels, plan)

        sites = Sites.from_scenes(sources, labels)
        site_ids = compute_site_ids(sites, sources)
        site_labels = sites.to_site_coordinates(data.labels)
        site_labels = replace(site_labels, scene_indexes=site_ids[site_labels.scene_indexes])
        site_labels = group_colocated_samples(site_labels, data.labels, sources)
        positions = data.map_positions
        source_indexes = positions[:, 0]
        is_reference = sites.reference_scenes[source_indexes] == source_indexes
        positions = np.column_stack([site_ids[source_indexes], positions[:, 1:]])
        return cls(data, plan, site_labels, positions[is_reference], len(labels) > label_count)

    def train(self, indexes: np.ndarray) -> Model:
        """Train a model on the labels at `indexes` of `data.labels`."""
        options = self.plan.options
        rng = np.random.default_rng(options.seed)
        preprocessor, samples = self.read_training_set(indexes, rng)
        target = create_target(samples.labels)
        methods: dict[str, Callable[..., Model]] = {
            "closed_form": self._fit_discriminant,
            "distillation": self._fit_student,
            "gradient_descent": self._fit_network,
            "estimator": self._fit_estimator,
        }
        with seed_torch(options.seed, options.torch_device):
            model = methods[self.plan.spec.method](preprocessor, samples, target)
            detector = model.detector or self._fit_detector(model, samples, rng)
        class_sizes = samples.class_sizes.round().astype(int).tolist()
        return replace(
            model,
            detector=detector,
            held_out=None if self.has_pseudo_labels else model.held_out,
            training_set=samples.subsample(_MAX_STORED_VALUES // samples.inputs[:1].numel(), rng),
            label_counts=dict(zip(model.legend.codes, class_sizes, strict=True))
            if model.legend
            else {},
        )

    def read_training_set(
        self, indexes: np.ndarray, rng: np.random.Generator
    ) -> tuple[Any, TrainingSet]:
        """Return the preprocessor, and the inputs of the labels and of a pretrained model's."""
        preprocessor = self.data.fit_preprocessor(indexes, self.plan)
        labels, max_count = self.site_labels[indexes], len(indexes)
        if self.plan.spec.name == CUSTOM_NETWORK and self.plan.options.pretrained is None:
            # Only a trial call shows whether the user's module takes the LiDAR.
            with seed_torch(self.plan.options.seed, torch.device("cpu")):
                _, preprocessor = preprocessor.build_module(
                    self.plan.spec,
                    self.plan.recipe,
                    create_target(labels),
                    self.plan.options.layout,
                )
        if self.plan.spec.is_ensemble:
            max_count = min(_MAX_ENSEMBLE_LABELS, _MAX_ENSEMBLE_SCORES // len(labels.legend.codes))
        drawn, weights = draw_labels(labels, max_count, rng, self.data.weights[indexes])
        inputs = self.data.read_inputs(preprocessor, indexes[drawn], self.plan)
        samples = TrainingSet(inputs, labels[drawn], weights)
        if self.plan.options.pretrained is not None:
            # A stored label must neither contradict a corrected one, nor leak a held-out one.
            relabelled = [inputs]
            if len(others := np.setdiff1d(np.arange(len(self.site_labels)), indexes)):
                relabelled.append(self.data.read_inputs(preprocessor, others, self.plan))
            samples = add_stored_labels(samples, self.plan.options.pretrained, relabelled, rng)
        return preprocessor, samples

    def predict_labels(self, model: Model, indexes: np.ndarray) -> np.ndarray:
        """Return the probabilities or values ``(label, output)`` of a trained model at labels."""
        assert model.target is not None
        inputs = self.data.read_inputs(model.preprocessor, indexes, self.plan)
        if model.estimator is not None:
            features = _compute_estimator_features(model.preprocessor, model.module, inputs)
            return model.target.apply_estimator(model.estimator, features)
        network = model.network.score_pixels if self.plan.spec.is_ensemble else model.module
        return model.target.activate(_apply_in_batches(network, inputs), dim=1).numpy()

    def fit_ensemble(
        self, preprocessor: Preprocessor, samples: TrainingSet, target: Target, *, is_teacher: bool
    ) -> tuple[Ensemble, Folds]:
        """Fit and cross-validate the members. Call it inside `seed_torch`."""
        options = self.plan.options
        rng = np.random.default_rng(options.seed)
        folds = build_folds(samples.labels, samples.weights, self.site_positions, rng)
        class_weights = target.compute_class_weights(options.class_weight, samples.class_sizes)
        network = preprocessor.build_discriminant(
            target.output_count, min(LANDMARK_COUNT, len(samples))
        )
        if not is_teacher:
            # The ridge members' wide kernels pay in a teacher, but double the time of a map.
            for name in [n for n, one in network.members.items() if one.spec.solver == "ridge"]:
                del network.members[name]
        # The closed-form solutions need float64, which MPS lacks.
        device = "cpu" if options.torch_device.type == "mps" else options.torch_device
        ensemble = fit_ensemble(
            network.to(device).eval(),
            samples,
            target,
            folds,
            class_weights,
            is_teacher=is_teacher,
            seed=options.seed,
        )
        return ensemble, folds

    def _fit_discriminant(self, preprocessor: Any, samples: TrainingSet, target: Target) -> Model:
        ensemble, folds = self.fit_ensemble(preprocessor, samples, target, is_teacher=False)
        held_out = _score_held_out(ensemble, ensemble.held_out_outputs, samples, folds)
        module, preprocessor = preprocessor.wrap_network(ensemble.discriminant.cpu())
        return Model(preprocessor, module.eval(), target, self.plan.spec.name, held_out=held_out)

    def _fit_student(self, preprocessor: Any, samples: TrainingSet, target: Target) -> Model:
        options, spec = self.plan.options, self.plan.spec
        ensemble, folds = self.fit_ensemble(preprocessor, samples, target, is_teacher=True)
        module, preprocessor = preprocessor.build_module(spec, self.plan.recipe, target, None)
        student, device = module.network, ensemble.held_out_outputs.device
        unlabelled = self.data.sample_unlabelled(preprocessor, UNLABELLED_COUNT, options.seed)
        history, errors = distill_ensemble(
            ensemble,
            student.to(device),
            samples.inputs[:].to(device),
            unlabelled.to(device),
            options,
            augment=options.augment is not False,
        )
        outputs = target.add_distillation_errors(ensemble.held_out_outputs, errors)
        held_out = _score_held_out(ensemble, outputs, samples, folds)
        features = _apply_in_batches(student.extract_features, samples.inputs)
        with torch.no_grad():
            pixel_values = ensemble.discriminant.cpu().split_pixel_values(samples.inputs[:])
        student.detector = fit_novelty_detector(
            features,
            samples.labels,
            folds,
            subsets=student.list_detector_features(),
            pixel_values=pixel_values,
            logits=ensemble.held_out_outputs.cpu(),
        )
        if not held_out.has_estimate and len(unlabelled):
            # Such labels cannot show how much a class varies, so their scene is the reference.
            features = _apply_in_batches(student.extract_features, unlabelled)
            widen_detector(student.detector, _apply_in_batches(student.detector, features))
        return Model(
            preprocessor,
            module.eval(),
            target,
            spec.name,
            history=history,
            held_out=held_out,
            detector=student.detector,
        )

    def _fit_network(self, preprocessor: Any, samples: TrainingSet, target: Target) -> Model:
        options, spec, recipe = self.plan.options, self.plan.spec, self.plan.recipe
        schedule, pretrained = recipe.schedule, options.pretrained
        if pretrained is None:
            module, preprocessor = preprocessor.build_module(spec, recipe, target, options.layout)
        else:
            module = copy.deepcopy(self.plan.encoder or pretrained.module)
            module = resize_output_layer(module, samples.inputs[:3], pretrained, target)
            if pretrained.target is not None:
                rate = FINE_TUNING_RATE_FACTOR * schedule.learning_rate
                schedule = replace(schedule, learning_rate=rate)

        # The weights also restore the sizes of classes that were subsampled.
        weights = target.compute_class_weights(options.class_weight, samples.class_sizes)
        weights = weights * samples.class_sizes / np.bincount(samples.labels.class_indexes)
        device, encoded = options.torch_device, target.encode(samples.labels)
        loss_function = target.build_loss(encoded, weights, recipe.label_smoothing, device)
        inputs, targets = samples.inputs.to(device), torch.from_numpy(encoded).to(device)
        augment = recipe.augment if options.augment is None else options.augment

        def compute_loss(batch: Tensor) -> Tensor:
            batch_inputs = preprocessor.augment(inputs[batch], recipe) if augment else inputs[batch]
            return loss_function(module(batch_inputs), targets[batch])

        name = None if spec.name == CUSTOM_NETWORK else spec.name
        set_conv3d_layout(module.to(device), channels_last=bool(name) and device.type != "mps")
        title = f"Training {spec.title}"
        history = train_network(module, compute_loss, len(samples), schedule, options, title=title)
        set_conv3d_layout(module, channels_last=False)
        return Model(preprocessor, module, target, name, self.plan.recipe_name, history=history)

    def _fit_estimator(self, preprocessor: Any, samples: TrainingSet, target: Target) -> Model:
        options, model = self.plan.options, Model(preprocessor, None, target)
        if self.plan.encoder is not None and options.pretrained is not None:
            encoder, pretrained = copy.deepcopy(self.plan.encoder), options.pretrained
            encoder.head = None
            model = Model(preprocessor, encoder, target, "bert", pretrained.recipe)
        estimator = fit_estimator(
            self.plan.spec.build(target),
            _compute_estimator_features(preprocessor, model.module, samples.inputs),
            samples.labels,
            target,
            class_weight=options.class_weight,
            seed=options.seed,
        )
        return replace(model, estimator=estimator)

    def _fit_detector(
        self, model: Model, samples: TrainingSet, rng: np.random.Generator
    ) -> NoveltyDetector:
        indexes, weights = draw_labels(samples.labels, _MAX_DETECTOR_LABELS, rng, samples.weights)
        labels = samples.labels[indexes]
        features = _apply_in_batches(
            lambda inputs: model.preprocessor.extract_pixel_features(model.module, inputs),
            samples.inputs,
            indexes,
        )
        folds = build_folds(labels, weights, self.site_positions, rng)
        detector = fit_novelty_detector(features, labels, folds)
        is_supervised = self.plan.recipe.channels.endswith("lda")
        if isinstance(self.data, SceneData) and is_supervised and len(self.data.map_positions):
            # LDA was fitted to these labels, so they lie closer together than other pixels do.
            pixels = self.data.read_map_pixels(model.preprocessor)
            widen_detector(detector, _apply_in_batches(detector, pixels))
        return detector


def set_conv3d_layout(module: nn.Module, *, channels_last: bool) -> None:
    """Set the memory format of 3-D convolutions, which train up to twice as fast channels-last.

    Strided ones are skipped: on AVX-512, oneDNN then gives wrong gradients or corrupts memory.
    """
    memory_format = torch.channels_last_3d if channels_last else torch.contiguous_format
    for layer in module.modules():
        if isinstance(layer, nn.Conv3d) and max(layer.stride) == 1:
            layer.weight.data = layer.weight.data.to(memory_format=memory_format)


@torch.no_grad()
def _apply_in_batches(
    function: Callable[[Tensor], Tensor], inputs: Inputs, indexes: np.ndarray | None = None
) -> Tensor:
    all_indexes = torch.arange(len(inputs)) if indexes is None else torch.from_numpy(indexes)
    return torch.cat([function(inputs[batch]) for batch in all_indexes.split(_BATCH_SIZE)])


def _compute_estimator_features(preprocessor: Any, module: Any, inputs: Inputs) -> np.ndarray:
    def extract_features(batch: Tensor) -> Tensor:
        return preprocessor.extract_estimator_features(module, batch)

    return _apply_in_batches(extract_features, inputs).numpy()


def compute_site_ids(sites: Sites, sources: Sequence[Source]) -> np.ndarray:
    """Return an identifier for each source that follows from its grid, as a later fit's will."""
    occurrences: Counter[str] = Counter()
    identifiers = []
    for grid, source in zip(sites.grids, sources, strict=True):
        token = tokenize(grid or dict(source.sizes))
        occurrences[token] += 1
        identifiers.append(zlib.crc32(f"{token} {occurrences[token]}".encode()))
    return np.array(identifiers, np.int64)


def _score_held_out(
    ensemble: Ensemble, outputs: Tensor, samples: TrainingSet, folds: Folds
) -> HeldOut:
    """Score held-out logits or standardised values ``(label, output)``."""
    target, labels = ensemble.target, samples.labels
    predictions = target.decode(target.activate(outputs, dim=1).cpu().numpy())
    return HeldOut.from_predictions(
        labels, predictions, samples.weights, folds, ~labels.is_suggested, ensemble.mixture_weights
    )


def group_colocated_samples(
    site_labels: LabelledPixels, labels: LabelledPixels, sources: Sequence[Source]
) -> LabelledPixels:
    """Give the samples of a table that share a location, as several years do, the same row."""
    rows = site_labels.rows.copy()
    for index, source in enumerate(sources):
        if (locations := get_sample_locations(source)) is not None:
            is_in_source = labels.scene_indexes == index
            location_ids = np.unique(locations, axis=0, return_inverse=True)[1]
            rows[is_in_source] = location_ids[labels.rows[is_in_source]]
    return replace(site_labels, rows=rows)


def get_sample_locations(source: Source) -> np.ndarray | None:
    """Return the coordinates ``(sample, 2)`` of a table's samples, if it has any."""
    if names := get_location_names(source):
        return np.column_stack([source[name].to_numpy() for name in names])
    return None
