"""EnMAP L2A: a spectral image, the metadata that describes its bands, and its quality layers."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from ...core.errors import GeohsiError, GeohsiWarning, format_list, wrap_read_errors
from ...core.fingerprint import compute_fingerprint
from ..acquisition import Acquisition, Mask, mask_stored_values
from ..band_files import find_first_file
from ..files import File
from ..formats.detection import read_raster
from ..options import ReadOptions
from ..raster import Raster
from ..readers import register_reader
from ..sensor_table import MaskRule

_PATH = re.compile(r"(?P<id>.*)-(?P<layer>\w+?)(_COG)?(\.\w+)+", re.IGNORECASE)
_IMAGE_SUFFIXES = (".tif", ".tiff", ".jp2", ".bsq", ".bil", ".bip")
_USUAL_IMAGE_ENDINGS = (".TIF", "_COG.TIF", "_COG.TIFF", "_COG.tiff", ".JP2")
_CLOUD_LAYERS = ("QL_QUALITY_CLOUD", "QL_QUALITY_CLOUDSHADOW", "QL_QUALITY_CIRRUS")
_DEFAULT_BACKGROUND = -32768


@register_reader(r"enmap[^/]*-(spectral_image|metadata)[^/]*$", series=False)
def read_enmap(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each product. Bands of the two detectors overlap in wavelength."""
    file_by_directory = {file.directory: file for file in files}
    listings = {directory: file.list_siblings() for directory, file in file_by_directory.items()}
    nearby_files = [*files, *(file for listing in listings.values() for file in listing)]
    for file in files:
        if not listings[file.directory]:
            nearby_files += _find_files_by_name(file)

    layers_by_product: dict[str, dict[File, str]] = defaultdict(dict)
    for file in nearby_files:
        match = _PATH.fullmatch(str(file))
        if match and not file.name.lower().endswith(".aux.xml"):
            layers_by_product[match["id"]][file] = match["layer"].upper()

    acquisitions = []
    for layer_by_file in layers_by_product.values():
        metadata_file = _find_layer(layer_by_file, "METADATA", [".xml"])
        if metadata_file and not layer_by_file.keys().isdisjoint(files):
            acquisitions.append(_read_product(metadata_file, layer_by_file))
    return acquisitions


def _find_files_by_name(file: File) -> list[File]:
    """Return the other files of a product on a server, whose directories cannot be listed."""
    product_id = file.name.rpartition("-")[0]
    endings_by_layer: dict[str, Sequence[str]] = {"METADATA": (".XML", ".xml")}
    endings_by_layer |= dict.fromkeys(("SPECTRAL_IMAGE", *_CLOUD_LAYERS), _USUAL_IMAGE_ENDINGS)
    files = []
    for layer, endings in endings_by_layer.items():
        if found := find_first_file(file, [f"{product_id}-{layer}{end}" for end in endings]):
            files.append(found)
    return files


def _find_layer(
    layer_by_file: dict[File, str], layer: str, suffixes: Sequence[str] = _IMAGE_SUFFIXES
) -> File | None:
    for file, file_layer in layer_by_file.items():
        if file_layer == layer and file.suffix in suffixes:
            return file
    return None


def _read_product(metadata_file: File, layer_by_file: dict[File, str]) -> Acquisition:
    with wrap_read_errors(metadata_file, ElementTree.ParseError, LookupError):
        metadata = ElementTree.fromstring(metadata_file.read_bytes())
    if level := re.search("L0|L1[BC]", metadata.findtext("base/level") or metadata_file.name):
        raise GeohsiError(
            f"{metadata_file} describes an EnMAP {level[0]} product, which is not reflectance. "
            "Order L2A; or, to read an image's stored values, move it away from this file."
        )
    image = _find_layer(layer_by_file, "SPECTRAL_IMAGE")
    if image is None:
        raise GeohsiError(f"{metadata_file} has no SPECTRAL_IMAGE beside it.")
    if _is_empty(image):
        raise GeohsiError(f"{image} is empty (0 bytes). Download the product again.")
    raster = _apply_metadata(read_raster((image, str(image)), None, (3,)), metadata, metadata_file)

    masks, missing_layers = [], []
    for layer in _CLOUD_LAYERS:
        file = _find_layer(layer_by_file, layer)
        if file is None or _is_empty(file):
            missing_layers.append(layer)
        else:
            masks.append(Mask(file, MaskRule(layer, clear_values=(0,))))
    if missing_layers:
        warnings.warn(
            f"{image.name} lacks {format_list(missing_layers)}, so the pixels that those layers "
            "flag count as clear.",
            GeohsiWarning,
            stacklevel=2,
        )
    return Acquisition([raster], masks=masks, files=list(layer_by_file), requires_all_bands=False)


def _is_empty(file: File) -> bool:
    with file.open() as stream:
        return not stream.read(1)


def _apply_metadata(raster: Raster, metadata: ElementTree.Element, metadata_file: File) -> Raster:
    """Return `raster` with the wavelengths, calibration, bad bands and nodata of `metadata`."""

    def parse_numbers(path: str) -> np.ndarray:
        with wrap_read_errors(metadata_file):
            elements = metadata.iterfind(f".//{path}")
            return np.array([float(element.text or "nan") for element in elements])

    def parse_band_values(tag: str) -> np.ndarray:
        values = parse_numbers(f"bandCharacterisation/bandID/{tag}")
        finite_count = np.isfinite(values).sum()
        if len(values) != raster.band_count or finite_count != raster.band_count:
            raise GeohsiError(
                f"{metadata_file} has {finite_count} values of {tag} for {raster.band_count} bands."
            )
        return values

    good_band = np.ones(raster.band_count, bool) if raster.good_band is None else raster.good_band
    has_variance = parse_numbers("bandStatistics/bandID/stdDeviation") > 0
    if len(has_variance) == raster.band_count and has_variance.any():
        good_band = good_band & has_variance

    stated_backgrounds = parse_numbers("backgroundValue")
    background = stated_backgrounds[0] if len(stated_backgrounds) else _DEFAULT_BACKGROUND
    file_nodata = [] if raster.nodata is None else np.ravel(raster.nodata).tolist()
    if other_nodata := sorted({_DEFAULT_BACKGROUND, *file_nodata} - {background}):
        raster = mask_stored_values(raster, other_nodata)

    widths = parse_numbers("bandCharacterisation/bandID/FWHMOfBand")
    origin = raster.fingerprint
    if origin:
        part = f"{origin.part}/{metadata_file.name}"
        origin = compute_fingerprint(*origin.paths, *metadata_file.fingerprint_paths, part=part)
    return replace(
        raster,
        wavelength=parse_band_values("wavelengthCenterOfBand"),
        fwhm=widths if len(widths) == raster.band_count else None,
        gain=parse_band_values("GainOfBand"),
        offset=parse_band_values("OffsetOfBand"),
        nodata=background,
        band_names=None,
        good_band=good_band,
        fingerprint=origin,
    )
