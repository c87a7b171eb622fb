"""Linear projections of spectra: PCA, minimum noise fraction (MNF) and LDA."""

from dataclasses import dataclass, replace
from typing import Self

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import GeohsiError, check_integer
from ..grid import get_spatial_coords
from ..grid.tiling import map_tiles
from .scene import Scene, SceneArrays
from .statistics import BATCH_SIZE, Moments, compute_moments

_RANK_TOLERANCE = 1e-13  # relative to the largest variance; float32 rounding lies below it
_NOISE_FLOOR = 0.01  # relative to the median noise variance
_LDA_RIDGE = 0.1  # in noise variances
_LDA_TOTAL_WEIGHT = 0.002  # of the total covariance, added to the between-class covariance
_LDA_EMPHASIS = 0.4  # a component's standard deviation follows its eigenvalue to this power


@dataclass(frozen=True, eq=False)
class Projection:
    """``channels = weights @ (spectrum[bands] - mean)``. 1-D `weights` scale each band."""

    bands: np.ndarray
    mean: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit_pca(cls, moments: Moments, component_count: int) -> Self:
        """Return whitened principal components, with scikit-learn's signs."""
        variances, vectors = np.linalg.eigh(moments.covariance)
        variances, axes = variances[::-1][:component_count], vectors.T[::-1][:component_count]
        is_significant = variances > _RANK_TOLERANCE * variances[0]
        scales = is_significant * _get_signs(axes) / np.sqrt(np.where(is_significant, variances, 1))
        return cls(moments.bands, moments.mean, axes * scales[:, None])

    @classmethod
    def fit_mnf(cls, moments: Moments, differences: Moments, component_count: int | None) -> Self:
        """Return components in order of signal-to-noise ratio, with a noise variance of 1.

        The noise is estimated from the `differences` between neighbouring pixels (Green et al.
        1988, IEEE TGRS 26). With too few of those, this is PCA of the standardised bands.
        """
        std = np.sqrt(np.diag(moments.covariance))
        total = noise = moments.covariance / np.outer(std, std)
        is_shared = np.isin(differences.bands, moments.bands)
        if is_shared.sum() == len(std) and differences.count > 2 * len(std):
            noise = differences.select_bands(is_shared).covariance / 2 / np.outer(std, std)
        # The floor ranks strong single-pixel features above weak noise, which is equally rough.
        variances, axes = np.linalg.eigh(noise)
        axes /= np.sqrt(variances.clip(0) + max(_NOISE_FLOOR * np.median(variances), 1e-6))
        axes = (axes @ np.linalg.eigh(axes.T @ total @ axes)[1]).T[::-1][:component_count]
        return cls(moments.bands, moments.mean, axes * _get_signs(axes)[:, None] / std)

    @classmethod
    def fit_standardization(cls, moments: Moments) -> Self:
        """Return the scaling of each band to mean 0 and variance 1."""
        return cls(moments.bands, moments.mean, np.diag(moments.covariance) ** -0.5)

    def fit_lda(
        self, moments: Moments, components: np.ndarray, classes: np.ndarray, component_count: int
    ) -> Self:
        """Return the LDA axes among these MNF components, and then the axes of highest variance.

        Parameters
        ----------
        moments
            The statistics of the scene.
        components, classes
            The projections ``(label, component)`` of some labelled pixels, and their class indexes.
        component_count
            The number of axes to return.
        """
        from scipy.linalg import eigh

        class_sizes = np.bincount(classes)
        means = np.stack([components[classes == i].mean(axis=0) for i in range(len(class_sizes))])
        residuals = components.astype(np.float64) - means[classes]
        ridge = _LDA_RIDGE + len(self) / len(classes)
        within = residuals.T @ residuals / len(classes) + ridge * np.eye(len(self))
        between = np.cov(means.T, aweights=np.sqrt(class_sizes), bias=True)
        total = self.weights @ moments.covariance @ self.weights.T

        eigenvalues, eigenvectors = eigh(between + _LDA_TOTAL_WEIGHT * total, within)
        axes = eigenvectors.T[::-1][:component_count]
        target_std = eigenvalues[::-1][:component_count].clip(0) ** _LDA_EMPHASIS
        target_std /= np.sqrt(np.mean(target_std**2))
        std = np.sqrt(np.einsum("ij,jk,ik->i", axes, total, axes).clip(1e-12))
        return replace(self, weights=axes * (target_std / std)[:, None] @ self.weights)

    def is_valid(self, band_count: int) -> bool:
        """Return whether arrays from a file form a projection of `band_count` bands."""
        has_matching_shapes = self.bands.shape == self.mean.shape == self.weights.shape[-1:]
        if not has_matching_shapes or self.weights.ndim > 2 or self.weights.size == 0:
            return False
        if self.bands.dtype.kind != "i" or self.bands.min() < 0 or self.bands.max() >= band_count:
            return False
        return bool(np.isfinite(self.weights + self.mean).all())

    @property
    def matrix(self) -> np.ndarray:
        """The weights as ``(channel, band)``."""
        return self.weights if self.weights.ndim == 2 else np.diag(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        """Map ``(band, ...)`` to float32 ``(channel, ...)``; NaN where a pixel lacks a band."""
        pixels = spectra.reshape(len(spectra), -1)
        channels = np.empty((len(self), pixels.shape[1]), np.float32)
        matrix = self.matrix
        for start in range(0, pixels.shape[1], BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            centred = pixels[self.bands, batch] - self.mean[:, None]
            with np.errstate(invalid="ignore", over="ignore"):
                is_complete = np.isfinite(centred.sum(axis=0))
                channels[:, batch] = np.where(is_complete, matrix @ centred, np.nan)
        return channels.reshape(-1, *spectra.shape[1:])


def pca(scene: Scene, n: int) -> xr.DataArray:
    """Compute the first whitened principal components of a scene.

    The fit reads the scene once, at the call, and ignores bad, empty and constant bands.

    Parameters
    ----------
    n
        The number of components.

    Returns
    -------
    xarray.DataArray
        Lazy float32 ``(component, y, x)``, NaN where a pixel lacks a band. The coordinate
        ``explained`` holds each component's fraction of the variance.
    """
    n, arrays = check_integer("The number of components", n), SceneArrays.from_xarray(scene)
    moments = compute_moments(arrays.spectra, arrays.good_band).compute()
    moments = moments.drop_constant_bands("the scene")
    check_component_count(n, moments)
    variances = np.linalg.eigvalsh(moments.covariance)[::-1]
    components = project_scene(arrays, Projection.fit_pca(moments, n))
    coords = get_spatial_coords(scene) | {
        "component": np.arange(n),
        "explained": ("component", variances[:n] / variances.sum()),
    }
    return xr.DataArray(components, coords, ("component", "y", "x"), name="components")


def project_scene(arrays: SceneArrays, projection: Projection) -> da.Array:
    """Return the lazy channels ``(channel, y, x)`` of a scene."""
    leading = (len(projection),)
    return map_tiles(_project_tile, arrays.spectra, projection, tiles=arrays.tiles, leading=leading)


def check_component_count(component_count: int, moments: Moments) -> None:
    """Raise an error if there are fewer usable bands than `component_count`."""
    if component_count > len(moments.bands):
        raise GeohsiError(
            f"{component_count} components cannot come from {len(moments.bands)} usable bands."
        )


def _project_tile(tile: np.ndarray, projection: Projection) -> np.ndarray:
    return projection(tile)


def _get_signs(axes: np.ndarray) -> np.ndarray:
    """Return the sign of the largest element of each row."""
    return np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])
