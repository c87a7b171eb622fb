"""Spectral unmixing: the fraction of each class of a library in each pixel."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import xarray as xr

from ..core.errors import check_integer, get_option
from ..core.threads import limit_blas_threads
from ..core.values import build_value_array
from ..grid import get_spatial_coords
from ..grid.tiling import map_tiles
from .endmembers import Endmembers, Library
from .mixture_regression import MixtureRegressor, draw_mixtures
from .nnls import NnlsSolver
from .scene import Scene, SceneArrays

_BATCH_SIZE = 8192  # pixels
_HELD_OUT_INTERVAL = 3  # every third spectrum of a class is held out
_HELD_OUT_MIXTURE_COUNT = 1000


def unmix_spectra(
    scene: Scene,
    library: Library,
    *,
    method: Literal["auto", "nnls", "regression"] = "auto",
    check: bool = True,
    seed: int = 0,
) -> xr.Dataset:
    """Estimate the fraction of each class of a spectral library in each pixel.

    The fractions do not depend on a pixel's brightness, so shade needs no spectrum of its own.

    Parameters
    ----------
    scene
        The scene.
    library
        Spectra ``(spectrum, band)`` with a ``label`` each, or a path for `open_library`. A class
        may have several. They are resampled to the scene's bands. Bands that are bad or missing in
        either are left out.
    method
        ``"nnls"`` is non-negative least squares, summed by class and divided by the total.
        ``"regression"`` trains a perceptron on synthetic mixtures of the library. ``"auto"`` takes
        the one with the lower error on mixtures of held-out spectra, or ``"nnls"`` if no class
        has three spectra.
    check
        Refuse a library whose values are over 10 times larger or smaller than the scene's.
    seed
        The seed of the mixtures and of the training.

    Returns
    -------
    xarray.Dataset
        Lazy float32 ``fraction(label, y, x)``, non-negative and adding up to 1, with the class
        names as ``label``; and ``rmse(y, x)``, the root mean square residual in the scene's units.
        For regression that is the residual from the library's 24 leading singular vectors. The
        attrs hold the ``method``, the ``band_count`` that was used and, if the methods were
        compared, ``held_out_rmse_nnls`` and ``held_out_rmse_regression``.
    """
    get_option("method", method, dict.fromkeys(["auto", *_UNMIXER_TYPES]))
    chosen, seed = method.lower(), check_integer("seed", seed, 0)
    arrays = SceneArrays.from_xarray(scene)
    with limit_blas_threads():
        endmembers = Endmembers.from_library(library, scene, arrays, check)
        errors = {}
        if chosen == "auto":
            errors = _compare_methods(endmembers, seed)
            chosen = min(errors, key=errors.__getitem__, default="nnls")
        unmixer = _UNMIXER_TYPES[chosen].fit(endmembers, seed)

    layers = map_tiles(
        _unmix_tile,
        arrays.spectra,
        endmembers,
        unmixer,
        tiles=arrays.tiles,
        leading=(len(endmembers.class_names) + 1,),
    )
    fractions = build_value_array(layers[:-1], ("label", "y", "x"), {}, "fraction")
    residuals = build_value_array(layers[-1], ("y", "x"), {}, "RMSE")
    coords = get_spatial_coords(scene) | {"label": list(endmembers.class_names)}
    attrs = {"method": chosen, "band_count": len(endmembers.bands)}
    attrs |= {f"held_out_rmse_{name}": error for name, error in errors.items()}
    return xr.Dataset({"fraction": fractions.variable, "rmse": residuals.variable}, coords, attrs)


@dataclass(frozen=True, eq=False)
class NnlsUnmixer:
    """Non-negative least squares in the span of the library, where it has the same solution.

    Attributes
    ----------
    basis
        An orthonormal basis ``(component, band)`` of the spectra.
    solver
        Its matrix holds the spectra in that basis.
    memberships
        One-hot ``(class, spectrum)``.
    """

    basis: np.ndarray
    solver: NnlsSolver
    memberships: np.ndarray

    @classmethod
    def fit(cls, endmembers: Endmembers, seed: int) -> Self:
        """Factorise the library. Nothing is random, so `seed` is unused."""
        basis, matrix = np.linalg.qr(endmembers.spectra.T)
        return cls(basis.T, NnlsSolver.from_matrix(matrix), endmembers.memberships)

    def unmix(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return fractions ``(class, pixel)`` and squared residuals for ``(component, pixel)``."""
        weights = self.solver.solve(coordinates.astype(np.float64))
        class_weights = self.memberships @ weights
        residuals = self.solver.matrix @ weights - coordinates
        return class_weights / class_weights.sum(axis=0), np.square(residuals).sum(axis=0)


type Unmixer = NnlsUnmixer | MixtureRegressor

_UNMIXER_TYPES: dict[str, type[Unmixer]] = {"nnls": NnlsUnmixer, "regression": MixtureRegressor}


def _compare_methods(endmembers: Endmembers, seed: int) -> dict[str, float]:
    """Return each method's RMSE on mixtures of held-out spectra, or nothing if there are none."""
    class_sizes = np.bincount(endmembers.class_indexes)
    # One remaining spectrum would not show how its class varies, so small classes stay whole.
    is_in_small_class = class_sizes[endmembers.class_indexes] < _HELD_OUT_INTERVAL
    if is_in_small_class.all():
        return {}
    rng = np.random.default_rng(seed)
    is_held_out = np.zeros(len(endmembers.spectra), bool)
    for is_member in endmembers.memberships.astype(bool):
        members = rng.permutation(np.flatnonzero(is_member))
        is_held_out[members[_HELD_OUT_INTERVAL - 1 :: _HELD_OUT_INTERVAL]] = True
    held_out = endmembers.select_spectra(is_held_out | is_in_small_class)
    identity = np.eye(len(endmembers.bands))
    mixtures, expected = draw_mixtures(held_out, identity, _HELD_OUT_MIXTURE_COUNT, rng)

    errors = {}
    for name, unmixer_type in _UNMIXER_TYPES.items():
        unmixer = unmixer_type.fit(endmembers.select_spectra(~is_held_out), seed)
        with np.errstate(invalid="ignore"):
            actual, _ = unmixer.unmix(unmixer.basis @ mixtures.T)
        squared_errors = np.square(np.nan_to_num(actual) - expected.T)
        errors[name] = float(np.sqrt(squared_errors.mean()))
    return errors


def _unmix_tile(tile: np.ndarray, endmembers: Endmembers, unmixer: Unmixer) -> np.ndarray:
    """Return ``(class + 1, y, x)``: the fractions, and then the residual."""
    basis = np.ascontiguousarray(unmixer.basis, np.float32)
    projections = endmembers.map_pixels(partial(_project_pixels, basis), tile)
    result = np.empty((len(endmembers.class_names) + 1, tile[0].size), np.float32)
    for start in range(0, result.shape[1], _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        with np.errstate(invalid="ignore"):  # a pixel without data or without any signal gets NaN
            result[:-1, batch], result[-1, batch] = unmixer.unmix(projections[:-1, batch])
    # The residuals within the span of the basis and outside it are orthogonal.
    result[-1] = np.sqrt((result[-1] + projections[-1]) / len(endmembers.bands))
    return result.reshape(-1, *tile.shape[1:])


def _project_pixels(basis: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return ``(component + 1, pixel)``: coordinates, and the squared distance from the span."""
    coordinates = basis @ pixels
    # A difference of squared norms would be quicker, but loses small residuals in float32.
    residuals = basis.T @ coordinates
    residuals -= pixels
    return np.vstack([coordinates, np.einsum("bp,bp->p", residuals, residuals)])
