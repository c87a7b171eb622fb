"""Products whose bands lie in several files beside a cloud mask, such as Landsat or a STAC item."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.fingerprint import compute_fingerprint
from ..core.legend import normalize_band_name
from .acquisition import Acquisition, Mask, mask_stored_values
from .files import File
from .formats.gdal import read_gdal
from .options import ReadOptions
from .raster import Raster
from .sensor_table import Band, MaskRule, Sensor


@dataclass(frozen=True)
class BandFile:
    """Where a band is stored, and how it is calibrated.

    Attributes
    ----------
    band
        The band.
    file, index
        Its file, and its index from 0 among that file's bands.
    scale, offset, nodata
        What the product's metadata states. For None the sensor's value applies, or else the file's.
    """

    band: Band
    file: File
    index: int = 0
    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None


@dataclass(frozen=True)
class Product:
    """The files of one acquisition, before any is opened.

    Attributes
    ----------
    name
        Its name in messages.
    date
        The UTC date.
    sensor
        Its sensor, if that is known.
    band_files
        The bands that it has, in the order of results.
    mask_file
        Its cloud mask, if that exists.
    files
        All its files. They are not reported as unread.
    metadata_file
        The file that its calibration was read from.
    mask_rule
        The rule for `mask_file`, if it is not the sensor's.
    floats_are_reflectance
        Whether the distributor may deliver it as calibrated floats under the same file names.
    """

    name: str
    date: np.datetime64
    sensor: Sensor | None
    band_files: Sequence[BandFile]
    mask_file: File | None = None
    files: Sequence[File] = ()
    metadata_file: File | None = None
    mask_rule: MaskRule | None = None
    floats_are_reflectance: bool = False

    def get_mask_rule(self) -> MaskRule | None:
        """Return the rule of the cloud mask that the product should have."""
        if self.mask_rule or not self.sensor:
            return self.mask_rule
        return self.sensor.mask


def build_acquisitions(products: Sequence[Product], options: ReadOptions) -> list[Acquisition]:
    """Open the headers of `products`, and return an acquisition for each.

    Unless `options.bands` is given, each must have all the bands that its sensor's other products
    have. Those without a cloud mask come last, so that a mosaic prefers the masked ones.
    """
    if not products:
        return []
    options.reject_arguments("min_confidence", source="imagery that is not Planet's")
    names_by_sensor: dict[Sensor | None, set[str]] = defaultdict(set)
    for product in products:
        names_by_sensor[product.sensor].update(entry.band.name for entry in product.band_files)

    acquisitions = []
    for product in products:
        product_options = options
        if not options.bands and product.sensor and product.sensor.bands:
            names = names_by_sensor[product.sensor]
            bands = [band.name for band in product.sensor.bands if band.name in names]
            product_options = replace(options, bands=bands)
        acquisitions.append(_build_acquisition(product, product_options))

    unmasked = [p.name for p in products if p.get_mask_rule() and not p.mask_file]
    if unmasked:
        warnings.warn(
            f"{len(unmasked)} of {len(products)} products lack their cloud mask, so their clouds "
            f"count as clear: {format_list(unmasked, 3)}",
            GeohsiWarning,
            stacklevel=2,
        )
    return sorted(acquisitions, key=lambda acquisition: not acquisition.masks)


def keep_shared_bands(products: Sequence[Product]) -> list[Product]:
    """Return `products` with only the bands that all their sensors measure."""
    sensors = {product.sensor for product in products if product.sensor}
    names_of_sensors = [{band.name for band in sensor.bands} for sensor in sensors]
    restricted = []
    for product in products:
        band_files = [
            entry
            for entry in product.band_files
            if all(entry.band.name in names for names in names_of_sensors)
        ]
        restricted.append(replace(product, band_files=band_files or product.band_files))
    return restricted


def find_first_file(neighbour: File, relative_paths: Iterable[str]) -> File | None:
    """Return the first of `relative_paths` that exists, from the directory of `neighbour`."""
    for relative_path in relative_paths:
        file = neighbour.resolve_sibling(relative_path)
        if file.exists():
            return file
    return None


def _build_acquisition(product: Product, options: ReadOptions) -> Acquisition:
    bands = [entry.band for entry in product.band_files]
    indices = options.select_bands(
        [band.name for band in bands], [band.aliases for band in bands], product.name
    )
    selected = [(name, product.band_files[index]) for name, index in indices.items()]
    rasters = []
    # Consecutive bands of one file make one raster, so that the file is decoded once.
    for _, pairs in groupby(selected, key=lambda pair: pair[1].file):
        rasters.append(options.calibrate_raster(_read_raster(product, dict(pairs), options)))
    # A hyperspectral scene may have empty bands, which must not erase the others.
    is_multispectral = product.sensor is not None and bool(product.sensor.bands)
    return Acquisition(
        rasters,
        product.date,
        _build_masks(product, options),
        product.files,
        requires_all_bands=options.is_series or is_multispectral,
    )


def _read_raster(product: Product, band_files: dict[str, BandFile], options: ReadOptions) -> Raster:
    """Return the raster of `band_files`, which are named by their keys and share one file."""
    entries = list(band_files.values())
    file, sensor = entries[0].file, product.sensor
    # Parsing a file's tags is slow, and adds nothing to a known sensor's entry in the table.
    raster = read_gdal(file, read_metadata=sensor is None or sensor.scale is None)
    for entry in entries:
        if entry.index >= raster.band_count:
            raise GeohsiError(
                f"{file} has {raster.band_count} band(s), and lacks {entry.band.name}."
            )
    raster = raster.select_bands([entry.index for entry in entries], band_files)

    scale = _merge_values(entries, "scale", sensor, raster.gain)
    offset = _merge_values(entries, "offset", sensor, raster.offset)
    if raster.pixels.dtype.kind == "f" and product.floats_are_reflectance:
        scale, offset = raster.gain, raster.offset
    elif raster.pixels.dtype.kind == "f" and np.any(scale != raster.gain) and not options.scale:
        raise GeohsiError(
            f"{file} holds floats, but its product is stored as integers, so it may have been "
            "calibrated already. Pass ",
            Argument("scale", 1),
            " and ",
            Argument("offset", 0),
            " if it has been, or else the product's scale and offset.",
        )
    nodata = _merge_values(entries, "nodata", sensor, raster.nodata)
    raster = replace(raster, gain=scale, offset=offset, nodata=nodata)

    wavelengths = [entry.band.wavelength for entry in entries]
    if None not in wavelengths:
        raster = replace(raster, wavelength=np.array(wavelengths, float))
    if sensor and sensor.saturated is not None:
        raster = mask_stored_values(raster, [sensor.saturated])
    if raster.fingerprint and product.metadata_file:
        paths = [*file.fingerprint_paths, *product.metadata_file.fingerprint_paths]
        raster = replace(raster, fingerprint=compute_fingerprint(*paths, part=file.name))
    return raster


def _merge_values(
    entries: Sequence[BandFile], attribute: str, sensor: Sensor | None, file_values: object
) -> np.ndarray | float | None:
    """Return each band's scale, offset or nodata: its own, else the sensor's, else the file's."""
    values = []
    fallbacks = np.broadcast_to(np.array(file_values), len(entries))
    for entry, file_value in zip(entries, fallbacks, strict=True):
        value = getattr(entry, attribute)
        if value is None and sensor:
            value = getattr(sensor, attribute)
        values.append(file_value if value is None else value)
    if len(set(values)) == 1:
        return values[0]
    return np.array(values, float)


def _build_masks(product: Product, options: ReadOptions) -> list[Mask]:
    rule = product.get_mask_rule()
    if options.mask_rule:
        is_same_mask = rule and normalize_band_name(options.mask_rule.name) in normalize_band_name(
            rule.name
        )
        if not (is_same_mask and product.mask_file):
            raise GeohsiError(f"{product.name} has no mask called {options.cloud}.")
        rule = options.mask_rule
    if not (rule and product.mask_file):
        return []
    return [Mask(product.mask_file, rule, options.buffer)]
