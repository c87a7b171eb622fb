"""NASA's Harmonized Landsat and Sentinel-2, version 2, as the archive and AppEEARS name it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from ...core.errors import wrap_read_errors
from ..acquisition import Acquisition
from ..band_files import BandFile, Product, build_acquisitions, find_first_file, keep_shared_bands
from ..files import File
from ..options import ReadOptions
from ..readers import register_reader
from ..sensor_table import HLS_L30, HLS_S30

# Such as HLS.S30.T33TWK.2024152T100031.v2.0.B04.tif, or the same ending in .cmr.xml.
_ARCHIVE_NAME = re.compile(
    r"HLS\.(?P<sensor>[LS]30)\.T\w{5}\.(?P<time>\d{7}T\d{6})\.v2\.\d\.(?P<layer>\w+)(\.\w+)*",
    re.IGNORECASE,
)
# Such as HLSS30.020_B04_doy2024152_aid0001_33N.tif, or the same with _20240531T000000_.
_APPEEARS_NAME = re.compile(
    r"HLS(?P<sensor>[LS]30)\.02\d_(?P<layer>\w+?)_(?P<time>doy\d{7,}|\d{8}(T\d{6})?)_aid\w+\.tiff?",
    re.IGNORECASE,
)
_SENSORS = {"L30": HLS_L30, "S30": HLS_S30}


@register_reader(r"/HLS\.?[LS]30\.[^/]+$")
def read_hls(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each granule. A metadata file stands for all of its granule."""
    products = []
    for granule_files in _group_by_granule(files).values():
        if not any(file.suffix in (".tif", ".tiff") for file in granule_files):
            granules_nearby = _group_by_granule(granule_files[0].list_siblings())
            granule_files = granules_nearby.get(_get_granule_key(granule_files[0]), granule_files)
        product = _describe_product(granule_files)
        if product.band_files:
            products.append(product)
    return build_acquisitions(products if options.bands else keep_shared_bands(products), options)


def _parse_name(file: File) -> re.Match[str] | None:
    return _ARCHIVE_NAME.fullmatch(file.name) or _APPEEARS_NAME.fullmatch(file.name)


def _get_granule_key(file: File) -> tuple[str, str]:
    """Return the granule's id, which is the file's name without its layer, and its directory."""
    match = _parse_name(file)
    assert match is not None
    granule_id = file.name[: match.start("layer") - 1]
    if match.re is _APPEEARS_NAME:
        granule_id += file.name[match.end("layer") :].rpartition(".")[0]
    return granule_id, file.directory


def _group_by_granule(files: Sequence[File]) -> dict[tuple[str, str], list[File]]:
    granules = defaultdict(list)
    for file in files:
        if _parse_name(file):
            granules[_get_granule_key(file)].append(file)
    return dict(sorted(granules.items()))


def _describe_product(files: Sequence[File]) -> Product:
    matches = {file: match for file in files if (match := _parse_name(file))}
    images = {
        match["layer"].upper(): file
        for file, match in matches.items()
        if file.suffix in (".tif", ".tiff")
    }
    file = next(iter(images.values()), files[0])
    match = matches[file]
    sensor = _SENSORS[match["sensor"].upper()]
    granule_id, _ = _get_granule_key(file)
    mask_name = f"{file.name[: match.start('layer')]}Fmask{file.name[match.end('layer') :]}"
    with wrap_read_errors(granule_id):
        date = _parse_date(match["time"])
    return Product(
        granule_id,
        date,
        sensor,
        [
            BandFile(band, images[band.aliases[0]])
            for band in sensor.bands
            if band.aliases[0] in images
        ],
        mask_file=images.get("FMASK") or find_first_file(file, [mask_name]),
        files=files,
        floats_are_reflectance=match.re is _APPEEARS_NAME,
    )


def _parse_date(time: str) -> np.datetime64:
    """Parse a year with either a month and day or a day of the year, and ignore the time of day."""
    digits = time.upper().partition("T")[0]
    if len(digits) == 8:
        return np.datetime64(datetime.strptime(digits, "%Y%m%d").date())
    return np.datetime64(datetime.strptime(digits.removeprefix("DOY")[:7], "%Y%j").date())
