"""Landsat Collection 2 Level 2: surface reflectance, calibrated by its MTL file."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...core.errors import wrap_read_errors
from ..acquisition import Acquisition
from ..band_files import BandFile, Product, build_acquisitions, find_first_file, keep_shared_bands
from ..files import File
from ..options import ReadOptions
from ..readers import register_reader
from ..sensor_table import LANDSAT_OLI, LANDSAT_TM

_PRODUCT_ID = r"L[COTE]0[4-9]_L2S[PR]_\d{6}_\d{8}_\d{8}_02_(?:T1|T2|RT)"
_FILE_NAME = re.compile(rf"(?P<id>{_PRODUCT_ID})_(?P<suffix>.+)", re.IGNORECASE)
# An MTL file lists the factors of Level 1 under the same keys, in another group.
_LEVEL2_GROUP = re.compile(
    r"(LEVEL2_SURFACE_REFLECTANCE_PARAMETERS)(?P<body>.*?)(\1|LEVEL\d|$)", re.DOTALL
)


@register_reader(rf"/{_PRODUCT_ID}_[^/]+$")
def read_landsat(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each product. A metadata file stands for all of its product."""
    products = []
    for key, files_by_suffix in _group_by_product(files).items():
        if not any(suffix.endswith("TIF") for suffix in files_by_suffix):
            metadata_file = next(iter(files_by_suffix.values()))
            files_by_suffix |= _group_by_product(metadata_file.list_siblings()).get(key, {})
        product = _describe_product(key[0], files_by_suffix)
        if product.band_files:
            products.append(product)
    return build_acquisitions(products if options.bands else keep_shared_bands(products), options)


def _group_by_product(files: Sequence[File]) -> dict[tuple[str, str], dict[str, File]]:
    """Map each product id and directory to its files, by what follows the id in upper case."""
    products: dict[tuple[str, str], dict[str, File]] = defaultdict(dict)
    for file in files:
        if match := _FILE_NAME.fullmatch(file.name):
            products[match["id"], file.directory][match["suffix"].upper()] = file
    return dict(sorted(products.items()))


def _describe_product(product_id: str, files_by_suffix: dict[str, File]) -> Product:
    def find_file(*suffixes: str) -> File | None:
        for suffix in suffixes:
            if suffix.upper() in files_by_suffix:
                return files_by_suffix[suffix.upper()]
        any_file = next(iter(files_by_suffix.values()))
        return find_first_file(any_file, [f"{product_id}_{suffix}" for suffix in suffixes])

    metadata_file = find_file("MTL.txt", "MTL.xml", "MTL.json")
    metadata = metadata_file.read_bytes().decode(errors="replace") if metadata_file else ""
    sensor = LANDSAT_OLI if product_id[3] in "89" else LANDSAT_TM
    band_files = []
    with wrap_read_errors(metadata_file or product_id):
        for band in sensor.bands:
            if file := files_by_suffix.get(f"{band.aliases[0]}.TIF"):
                number = band.aliases[0].removeprefix("SR_B")
                scale = _parse_factor(metadata, f"REFLECTANCE_MULT_BAND_{number}")
                offset = _parse_factor(metadata, f"REFLECTANCE_ADD_BAND_{number}")
                band_files.append(BandFile(band, file, scale=scale, offset=offset))
        date = np.datetime64(f"{product_id[17:21]}-{product_id[21:23]}-{product_id[23:25]}")
    return Product(
        product_id,
        date,
        sensor,
        band_files,
        mask_file=find_file("QA_PIXEL.TIF", "QA_PIXEL.tif"),
        files=list(files_by_suffix.values()),
        metadata_file=metadata_file,
    )


def _parse_factor(metadata: str, key: str) -> float | None:
    """Return the Level 2 value of `key` in an MTL file of any form: text, XML or JSON."""
    group = _LEVEL2_GROUP.search(metadata)
    match = re.search(rf"{key}[\s=:\">]+([-+.\deE]+)", group["body"]) if group else None
    return float(match[1]) if match else None
