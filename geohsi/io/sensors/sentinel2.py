"""Sentinel-2 Level 2A: SAFE products, and the radiometric offset in any catalogue's copy.

From processing baseline 04.00 on, a stored 1000 is a reflectance of 0. The date does not tell
whether an image has this offset: old images were reprocessed, and Earth Search removes it.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...core.errors import Argument, GeohsiError, GeohsiWarning, wrap_read_errors
from ..acquisition import Acquisition
from ..band_files import BandFile, Product, build_acquisitions, find_first_file
from ..files import File
from ..options import ReadOptions
from ..readers import register_reader
from ..sensor_table import SENTINEL2

# The STAC properties that hold the baseline, and those that say that the offset was removed.
BASELINE_PROPERTIES = (
    "s2:processing_baseline",
    "sentinel:processing_baseline",
    "processing:version",
)
OFFSET_REMOVED_PROPERTIES = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")

OFFSET = -0.1
_QUANTIFICATION_VALUE = 10_000
_FIRST_OFFSET_BASELINE = 4
_FIRST_OFFSET_DATE = np.datetime64("2022-01-25")
_USER_BASELINE = 99  # Sen2Cor writes 99.99 when a user runs it
# With the offset, this digital number would be a reflectance of -0.03.
_MIN_NUMBER_WITH_OFFSET = 700
_MAX_FRACTION_BELOW_MIN = 0.01

_PRODUCT_NAME = re.compile(r"S2\w_MSIL2A_\d{8}T\d{6}_N(?P<baseline>\d{4})_[^/]*", re.IGNORECASE)
_IMAGE_NAME = re.compile(
    r"(?P<id>T\w{5}_(?P<date>\d{8})T\d{6})_(?P<layer>\w{3})_(?P<metres>[126]0)m\.(jp2|tiff?)$",
    re.IGNORECASE,
)
_METADATA_NAME = "MTD_MSIL2A.xml"
# The path from each file that can stand for a product to the product's metadata.
_METADATA_PATHS = {
    "mtd_msil2a.xml": _METADATA_NAME,
    "manifest.safe": _METADATA_NAME,
    "inspire.xml": _METADATA_NAME,
    "mtd_tl.xml": f"../../{_METADATA_NAME}",
}
# In the order of the metadata's `band_id`.
_BAND_IDS = (*(f"B0{number}" for number in range(1, 9)), "B8A", "B09", "B10", "B11", "B12")


def get_baseline_offset(baseline: float | None) -> float | None:
    """Return the offset in ESA's products of `baseline`, or None if that does not determine it."""
    if baseline is None or not baseline < _USER_BASELINE:
        return None
    return OFFSET if baseline >= _FIRST_OFFSET_BASELINE else 0.0


def parse_baseline(text: str) -> float | None:
    """Return the processing baseline in a path or id that contains a product's name."""
    match = _PRODUCT_NAME.search(text)
    return int(match["baseline"]) / 100 if match else None


def is_too_dark_for_offset(digital_numbers: np.ndarray) -> bool:
    """Return whether a sample of a visible band proves that the offset has been removed.

    Earth Search has removed it from some items that say otherwise.
    """
    valid = digital_numbers[digital_numbers > 0]
    dark_count = np.count_nonzero(valid < _MIN_NUMBER_WITH_OFFSET)
    return bool(dark_count > _MAX_FRACTION_BELOW_MIN * valid.size)


def check_unknown_offset(dates: np.ndarray, options: ReadOptions, source: str, advice: str) -> None:
    """Require `options` to calibrate digital numbers whose metadata does not give the offset.

    A `scale` without an `offset` means no offset. That is suspect for `dates` since the offset was
    introduced, and ambiguous if they lie on both sides of that day.
    """
    if options.offset is not None:
        return
    is_recent = dates >= _FIRST_OFFSET_DATE
    message = (
        f"The Sentinel-2 offset of {source} is unknown: from processing baseline 04.00 on, ESA has "
        f"added 0.1 to reflectance, and some catalogues remove it. {advice} Or pass ",
        Argument("offset", OFFSET),
        " if all dates have the offset, or ",
        Argument("offset", 0),
        " if none has.",
    )
    if options.scale is None or (is_recent.any() and not is_recent.all()):
        raise GeohsiError(*message)
    if is_recent.all():
        warnings.warn(GeohsiWarning(*message), stacklevel=2)


@register_reader(
    rf"S2\w_MSIL2A_\d{{8}}T|{_IMAGE_NAME.pattern}|/(MTD_MSIL2A\.xml|MTD_TL\.xml|manifest\.safe)$"
)
def read_sentinel2(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each product. A metadata file stands for all of its product.

    Images with neither metadata nor a SAFE directory are left to be read as plain rasters.
    """
    files_by_product = defaultdict(list)
    for file in files:
        files_by_product[_get_product_key(file)].append(file)

    products, uncalibrated_dates = [], []
    seen_images = set(_filter_images(files))
    for product_files in files_by_product.values():
        images = _filter_images(product_files)
        if not images:
            images = _find_images(product_files)
            if not images or seen_images.intersection(images):
                continue
            seen_images.update(images)
            product_files += images
        product = _describe_product(images, product_files)
        if product is None:
            uncalibrated_dates.append(_parse_date(images[0]))
        elif product.band_files:
            products.append(product)

    if uncalibrated_dates and options.scale:
        advice = f"Keep each product's {_METADATA_NAME} beside its images."
        check_unknown_offset(np.array(uncalibrated_dates), options, "the images", advice)
    products.sort(key=lambda product: product.name.partition("_")[2])
    return build_acquisitions(products, options)


def _get_product_key(file: File) -> str:
    """Return the SAFE directory of `file`, or else its tile and time, or else its directory."""
    product_names = list(_PRODUCT_NAME.finditer(file.directory))
    if product_names:
        return file.directory[: product_names[-1].end()]
    image_name = _IMAGE_NAME.search(file.name)
    return image_name["id"] if image_name else file.directory


def _filter_images(files: Sequence[File]) -> list[File]:
    return [file for file in files if _IMAGE_NAME.search(file.name)]


def _find_images(metadata_files: Sequence[File]) -> list[File]:
    """Return the images of the product that `metadata_files` belong to."""
    for file in metadata_files:
        # The images of an archive are among the named files already.
        if file.member or file.name.lower() not in _METADATA_PATHS:
            continue
        metadata_file = file.resolve_sibling(_METADATA_PATHS[file.name.lower()])
        if not metadata_file.is_remote:
            directory = Path(metadata_file.directory)
            paths = sorted([*directory.glob("GRANULE/*/IMG_DATA/*/*"), *directory.glob("R?0m/*")])
            return _filter_images([*map(File.from_path, paths), *metadata_file.list_siblings()])
        # A server's directories cannot be listed.
        with wrap_read_errors(metadata_file, ElementTree.ParseError):
            root = ElementTree.fromstring(metadata_file.read_bytes())
        return [
            metadata_file.resolve_sibling(f"{path.text}.jp2") for path in root.iter("IMAGE_FILE")
        ]
    return []


def _parse_image_name(image: File) -> re.Match[str]:
    match = _IMAGE_NAME.search(image.name)
    assert match is not None
    return match


def _parse_date(image: File) -> np.datetime64:
    digits = _parse_image_name(image)["date"]
    with wrap_read_errors(image):
        return np.datetime64(f"{digits[:4]}-{digits[4:6]}-{digits[6:]}")


def _describe_product(images: Sequence[File], files: Sequence[File]) -> Product | None:
    """Return the product with each band at its finest resolution, or None if it is uncalibrated."""
    finest_first = sorted(images, key=lambda image: _parse_image_name(image)["metres"])
    image_by_layer: dict[str, File] = {}
    for image in finest_first:
        image_by_layer.setdefault(_parse_image_name(image)["layer"].upper(), image)

    finest = finest_first[0]
    metadata_paths = [f"../../../../{_METADATA_NAME}", _METADATA_NAME, f"../{_METADATA_NAME}"]
    metadata_file = find_first_file(finest, metadata_paths)
    if metadata_file:
        scale, offsets = _read_calibration(metadata_file)
    elif (offset := get_baseline_offset(parse_baseline(finest.directory))) is not None:
        scale, offsets = 1 / _QUANTIFICATION_VALUE, dict.fromkeys(_BAND_IDS, offset)
    else:
        return None

    band_files = [
        BandFile(band, image_by_layer[band_id], scale=scale, offset=offsets[band_id])
        for band in SENTINEL2.bands
        if (band_id := band.aliases[0]) in image_by_layer
    ]
    name = _parse_image_name(finest)
    mask_name = f"{finest.name[: name.end('id')]}_SCL_20m{finest.suffix}"
    mask_file = image_by_layer.get("SCL") or find_first_file(
        finest, [f"../R20m/{mask_name}", mask_name]
    )
    return Product(
        name["id"], _parse_date(finest), SENTINEL2, band_files, mask_file, files, metadata_file
    )


def _read_calibration(metadata_file: File) -> tuple[float, dict[str, float]]:
    """Return the scale, and the offset in reflectance of each band id."""
    with wrap_read_errors(metadata_file, ElementTree.ParseError, LookupError, ArithmeticError):
        root = ElementTree.fromstring(metadata_file.read_bytes())
        scale = 1 / float(root.findtext(".//{*}BOA_QUANTIFICATION_VALUE") or _QUANTIFICATION_VALUE)
        baseline = float(root.findtext(".//{*}PROCESSING_BASELINE") or 0)
        offsets = dict.fromkeys(_BAND_IDS, get_baseline_offset(baseline) or 0.0)
        for element in root.iterfind(".//{*}BOA_ADD_OFFSET"):
            offsets[_BAND_IDS[int(element.attrib["band_id"])]] = scale * float(element.text or "")
    return scale, offsets
