"""Simulated input files: a scene like Houston 2013, and a small PlanetScope delivery."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from scipy.ndimage import gaussian_filter, maximum_filter, minimum_filter

from ..core.atomic import PathLike
from ..core.legend import Legend
from ..grid import Grid
from .houston import CLASSES

_FILE_PREFIX = "simulated_"
_HOUSTON_SHAPE = (349, 1905)
_HOUSTON_TRAIN_COUNT, _HOUSTON_TEST_COUNT = 2832, 12197
_MIN_LABELS_PER_CLASS = 8
_WAVELENGTH_RANGE_NM = (380, 1050)
# Classes of the same material differ only in height.
_CLASS_MATERIALS = np.array([0, 1, 2, 0, 3, 4, 5, 6, 7, 7, 8, 6, 9, 10, 11])
_MATERIAL_COUNT = _CLASS_MATERIALS.max() + 1
_CLASS_HEIGHTS_METRES = np.array([0, 0, 0, 11, 0, 0, 6, 16, 0, 8, 0, 0, 0, 0, 0])

# Blue, green, red and near infrared, of shape (band, 1, 1).
_SOIL_REFLECTANCE = np.reshape([0.08, 0.11, 0.14, 0.22], (4, 1, 1))
_LEAF_REFLECTANCE = np.reshape([0.025, 0.06, 0.03, 0.46], (4, 1, 1))
_HAZE_SPECTRUM = np.reshape([1, 0.8, 0.7, 0.3], (4, 1, 1))
_CLOUD_REFLECTANCE = 0.6
# The day of green-up, the day of senescence and the minimum vegetation cover.
_PHENOLOGIES = np.array(
    [
        [125, 290, 0.25],  # forest
        [95, 320, 0.5],  # meadow
        [85, 190, 0.0],  # winter crop
        [180, 262, 0.0],  # summer crop
    ]
)
_FIRST_DATE, _PERIOD_DAYS = np.datetime64("2023-01-01"), 731
_UDM2_CLEAR_BAND, _UDM2_CLOUD_BAND, _UDM2_CONFIDENCE_BAND = 0, 5, 6


def simulate_houston(
    directory: PathLike,
    *,
    shape: tuple[int, int] = _HOUSTON_SHAPE,
    n_bands: int = 144,
    seed: int = 0,
) -> None:
    """Write a simulated scene, LiDAR and labels in the layout that `open_houston` reads.

    They exercise the whole workflow at a real size. Accuracy on them says nothing about real data.

    Parameters
    ----------
    directory
        The output directory, which is created if necessary.
    shape
        Rows and columns. At the default there are 2,832 training and 12,197 test pixels.
    n_bands
        Number of bands, from 380 to 1,050 nm.
    seed
        The random seed.
    """
    rng, directory = np.random.default_rng(seed), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    grid = Grid(shape, Affine(2.5, 0, 270795, 0, -2.5, 3290640), "EPSG:26915")
    parcel_side = int(np.clip(np.sqrt(shape[0] * shape[1]) / 8, 5, 36))
    classes = _simulate_parcels(shape, parcel_side, len(CLASSES), rng)

    wavelengths = np.linspace(*_WAVELENGTH_RANGE_NM, n_bands)
    spectra = _simulate_spectra(classes, wavelengths, rng)
    band_names = [f"{wavelength:.1f} nm" for wavelength in wavelengths]
    _write_geotiff(directory / f"{_FILE_PREFIX}CASI.tif", spectra, grid, band_names)

    terrain = 12 + _simulate_random_field(shape, 60, rng)
    height_factors = 1 + 0.1 * _simulate_random_field(shape, 2, rng)
    surface = terrain + _CLASS_HEIGHTS_METRES[classes] * height_factors
    surface += 0.2 * _simulate_random_field(shape, 0, rng)
    _write_geotiff(directory / f"{_FILE_PREFIX}LiDAR.tif", surface[None].astype(np.float32), grid)

    train_pixels, test_pixels = _sample_label_pixels(classes, rng)
    _write_envi_rois(directory / f"{_FILE_PREFIX}Samples_TR.txt", train_pixels, shape)
    _write_envi_rois(directory / f"{_FILE_PREFIX}Samples_VA.txt", test_pixels, shape)


def simulate_delivery(
    directory: PathLike, *, shape: tuple[int, int] = (40, 56), n_days: int = 150, seed: int = 0
) -> None:
    """Write simulated 4-band surface reflectance and UDM2 masks, with Planet's file names.

    The parcels have four phenologies, under daily haze and clouds. Errors measured on them say
    nothing about real data.

    Parameters
    ----------
    directory
        The output directory, which is created if necessary.
    shape
        Rows and columns.
    n_days
        Number of days with a scene, drawn from 2023 and 2024.
    seed
        The random seed.
    """
    rng, directory = np.random.default_rng(seed), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    grid = Grid(shape, Affine(3, 0, 600_000, 0, -3, 4_700_000), "EPSG:32618")
    classes = _simulate_parcels(shape, 14, len(_PHENOLOGIES), rng)
    texture = 1 + 0.4 * gaussian_filter(rng.standard_normal(shape), 2)
    for day in np.sort(rng.choice(_PERIOD_DAYS, n_days, replace=False)).tolist():
        cover = _compute_vegetation_cover(day % 365)[classes]
        reflectance = _SOIL_REFLECTANCE + (_LEAF_REFLECTANCE - _SOIL_REFLECTANCE) * cover
        reflectance = reflectance * texture * rng.normal(1, 0.03)
        haze = _HAZE_SPECTRUM * rng.exponential(0.008)
        reflectance += haze + rng.normal(0, 0.002, reflectance.shape)
        cloud_field = gaussian_filter(rng.standard_normal(shape), 8)
        is_cloud = cloud_field / cloud_field.std() > rng.normal(1, 2)
        reflectance[:, is_cloud] = _CLOUD_REFLECTANCE

        udm2 = np.zeros((8, *shape), np.uint8)
        udm2[_UDM2_CLEAR_BAND] = ~is_cloud
        udm2[_UDM2_CLOUD_BAND] = is_cloud
        udm2[_UDM2_CONFIDENCE_BAND] = 95
        date = str(_FIRST_DATE + np.timedelta64(day, "D")).replace("-", "")
        stem = f"{date}_150000_00_0000_3B"
        image = (reflectance * 10_000).clip(1).astype(np.uint16)
        _write_geotiff(directory / f"{stem}_AnalyticMS_SR_clip.tif", image, grid)
        _write_geotiff(directory / f"{stem}_udm2_clip.tif", udm2, grid)


def _simulate_parcels(
    shape: tuple[int, int], side: int, class_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return 0-based class indexes, in rows of rectangular parcels about `side` pixels wide."""

    def partition_axis(length: int) -> np.ndarray:
        run_lengths = rng.integers(side // 2 + 1, side * 3 // 2, length)
        return np.arange(length).repeat(run_lengths)[:length]

    height, width = shape
    parcel_rows = partition_axis(height)
    ids_by_row = [row * width + partition_axis(width) for row in range(parcel_rows.max() + 1)]
    parcel_ids = np.stack(ids_by_row)[parcel_rows]
    unique_ids, parcel_indexes = np.unique(parcel_ids, return_inverse=True)
    parcel_classes = rng.permutation(len(unique_ids)) % class_count
    return parcel_classes[parcel_indexes.reshape(shape)]


def _simulate_random_field(
    shape: tuple[int, ...], sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """Return white noise after a Gaussian filter of `sigma` pixels, scaled to unit variance."""
    field = gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
    return field / field.std()


def _simulate_spectra(
    classes: np.ndarray, wavelengths: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return uint16 ``(band, y, x)``: smooth material spectra, with varying gain and noise."""
    shape, band_count = classes.shape, len(wavelengths)
    basis_centres = np.linspace(*_WAVELENGTH_RANGE_NM, 9)
    distances = (wavelengths[:, None] - basis_centres) / 70
    basis = np.exp(-(distances**2))
    coefficients = rng.uniform(900, 2400, (len(basis_centres), 1))
    coefficients = coefficients + rng.normal(0, 260, (len(basis_centres), _MATERIAL_COUNT))
    material_spectra = (basis @ coefficients).astype(np.float32)

    illumination = 1 + 0.08 * _simulate_random_field(shape, 25, rng)
    illumination += 0.04 * _simulate_random_field(shape, 1, rng)
    spectral_variation = _simulate_random_field(shape, 4, rng)
    materials = _CLASS_MATERIALS[classes]
    spectra = np.empty((band_count, *shape), np.uint16)
    for band, material_values in enumerate(material_spectra):
        variation_weight = 0.03 * np.sin(band / band_count * 7)
        gain = illumination + variation_weight * spectral_variation
        noise = 120 * rng.standard_normal(shape, np.float32)
        spectra[band] = (material_values[materials] * gain + noise).clip(1)
    return spectra


def _sample_label_pixels(
    classes: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each class's training and test pixels ``(n, 2)``, at Houston's label density."""
    is_interior = minimum_filter(classes, 3) == maximum_filter(classes, 3)
    area_ratio = classes.size / (_HOUSTON_SHAPE[0] * _HOUSTON_SHAPE[1])

    def count_labels(houston_count: int, class_index: int) -> int:
        # Adding the index distributes the remainder of the division over the classes.
        count = (round(houston_count * area_ratio) + class_index) // len(CLASSES)
        return max(count, _MIN_LABELS_PER_CLASS)

    train_pixels, test_pixels = [], []
    for class_index in range(len(CLASSES)):
        train_count = count_labels(_HOUSTON_TRAIN_COUNT, class_index)
        test_count = count_labels(_HOUSTON_TEST_COUNT, class_index)
        pixels = rng.permutation(np.argwhere(is_interior & (classes == class_index)))
        train_pixels.append(pixels[:train_count])
        test_pixels.append(pixels[train_count : train_count + test_count])
    return train_pixels, test_pixels


def _compute_vegetation_cover(day_of_year: int) -> np.ndarray:
    """Return the cover fraction of each of `_PHENOLOGIES`, from a double logistic curve."""
    green_up_day, senescence_day, min_cover = _PHENOLOGIES.T
    rise = np.tanh((day_of_year - green_up_day) / 18)
    fall = np.tanh((day_of_year - senescence_day) / 18)
    return min_cover + (1 - min_cover) * ((rise - fall) / 2)


def _write_geotiff(
    path: Path, pixels: np.ndarray, grid: Grid, band_names: Sequence[str] = ()
) -> None:
    """Write an uncompressed, striped GeoTIFF, which is the layout that sensor software produces."""
    band_count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, grid.crs, grid.transform, pixels.dtype
    ) as file:
        file.write(pixels)
        for index, name in enumerate(band_names, 1):
            file.set_band_description(index, name)


def _write_envi_rois(path: Path, class_pixels: list[np.ndarray], shape: tuple[int, int]) -> None:
    lines = ["; ENVI Output of ROIs (simulated)", f"; File Dimension: {shape[1]} x {shape[0]}"]
    colors = Legend.from_codes(range(len(CLASSES))).colors
    for name, color, pixels in zip(CLASSES, colors, class_pixels, strict=True):
        red, green, blue = bytes.fromhex(color[1:])
        lines += [";", f"; ROI name: {name}", f"; ROI rgb value: {{{red}, {green}, {blue}}}"]
        lines += [f"; ROI npts: {len(pixels)}", ";   ID     X     Y"]
        for point_id, (row, column) in enumerate(pixels, 1):
            lines.append(f"{point_id:6d}{column + 1:6d}{row + 1:6d}")
    path.write_text("\n".join(lines) + "\n")
