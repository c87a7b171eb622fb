"""Distinguishing values in other units, or bands in another order, from a new kind of ground.

A sample is rejected if another gain, offset or band order makes it match the training spectra at
least twice as well, or if it differs from them by a factor of 30. The distance is a low quantile
over the pixels, so lakes, shadows and clouds do not affect it.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ..core.errors import Argument, GeohsiError
from ..core.threads import limit_blas_threads

EXAMPLE_COUNT = 512  # training spectra that a model stores

_DISTANCE_QUANTILE = 0.1
# Distances are log(1 + relative difference from the nearest example).
_DISTANCE_TOLERANCE, _MAX_MATCH_DISTANCE, _MAX_DISTANCE = 0.04, 0.25, np.log(30)
_MIN_BAND_COUNT = 10  # with fewer bands, an offset can make any spectrum resemble another


def describe_mismatch(spectra: np.ndarray, examples: np.ndarray) -> str | None:
    """Compare two samples ``(band, pixel)``. Return the end of "The values are ...", or None."""
    spectra, examples = draw_examples(spectra).astype(float), draw_examples(examples).astype(float)
    if spectra.size == 0 or examples.size == 0:
        return None
    distance = _compute_distance(spectra, examples)
    if distance < 2 * _DISTANCE_TOLERANCE:
        return None
    corrected_distances = {
        description: _compute_distance(corrected, examples)
        for description, corrected in _generate_corrections(spectra, examples)
    }
    best = min(corrected_distances.values())
    if best < _MAX_MATCH_DISTANCE and distance > 2 * (best + _DISTANCE_TOLERANCE):
        # The corrections are in order of simplicity.
        limit = best + _DISTANCE_TOLERANCE
        return next(text for text, value in corrected_distances.items() if value < limit)
    return next(iter(corrected_distances)) if distance > _MAX_DISTANCE else None


def check_same_scale(samples: Mapping[int, np.ndarray], noun: str) -> None:
    """Raise an error for a sample that matches neither the first nor any that matches the first.

    `samples` holds spectra ``(band, pixel)`` by source index, and `noun` names a source.
    """
    pending = dict(samples)
    first = min(samples)
    accepted = [pending.pop(first)]
    while pending:
        examples = draw_examples(np.hstack(accepted))
        mismatches = {i: describe_mismatch(sample, examples) for i, sample in pending.items()}
        if all(mismatches.values()):
            index = min(mismatches)
            raise GeohsiError(
                f"Compared with {noun} {first + 1}, the values of {noun} {index + 1} are "
                f"{mismatches[index]}. Correct them, or pass ",
                Argument("check", False),
                " to train on them as they are.",
            )
        accepted += [pending.pop(index) for index, text in mismatches.items() if text is None]


def draw_examples(spectra: np.ndarray, count: int = EXAMPLE_COUNT) -> np.ndarray:
    """Return a seeded sample of the complete, non-zero spectra of ``(band, pixel)``."""
    indexes = np.flatnonzero(np.isfinite(spectra).all(axis=0) & spectra.any(axis=0))
    return spectra[:, np.random.default_rng(0).permutation(indexes)[:count]]


def _generate_corrections(
    spectra: np.ndarray, examples: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the description of each possible mismatch, and the spectra corrected for it."""
    ratio = np.abs(examples).mean() / np.abs(spectra).mean()
    for gain in sorted({ratio, 10 ** np.round(np.log10(ratio))} - {1}) or [1]:
        yield f"on another scale, and would match as about {gain:.3g} * value", spectra * gain

    mean, expected = spectra.mean(axis=1), examples.mean(axis=1)
    if len(spectra) < _MIN_BAND_COUNT or mean.std() == 0 or expected.std() == 0:
        return
    if _is_correlated(mean, expected):
        gain = expected.std() / mean.std()
        offset = expected.mean() - gain * mean.mean()
        formula = f"{gain:.3g} * value {offset:+.3g}"
        yield f"on another scale, and would match as about {formula}", spectra * gain + offset
    yield "in another order of bands, and would match if reversed", spectra[::-1]
    if _is_correlated(mean[::-1], expected):
        yield "in reversed order of bands, and on another scale", spectra[::-1] * ratio
    # Swapping two detectors is a circular shift.
    shift = np.fft.irfft(np.fft.rfft(expected) * np.fft.rfft(mean).conj(), len(mean)).argmax()
    if _is_correlated(np.roll(mean, shift), expected):
        yield "in another order of bands", np.roll(spectra, shift, axis=0)
    # Shuffling raises the total variation of the mean spectrum.
    if np.abs(np.diff(mean)).sum() > 2 * np.abs(np.diff(expected)).sum():
        yield "in another order of bands", spectra[mean.argsort()[expected.argsort().argsort()]]


def _is_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.corrcoef(first, second)[0, 1] > 0.95)


def _compute_distance(spectra: np.ndarray, examples: np.ndarray) -> float:
    norms, example_norms = np.square(spectra).sum(axis=0)[:, None], np.square(examples).sum(axis=0)
    with limit_blas_threads():
        squared_distances = norms + example_norms - 2 * spectra.T @ examples
    relative = squared_distances / np.minimum(norms, example_norms).clip(1e-300)
    return float(np.log1p(np.sqrt(np.quantile(relative.min(axis=1).clip(0), _DISTANCE_QUANTILE))))
