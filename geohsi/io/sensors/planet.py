"""PlanetScope deliveries: images, their UDM2 masks and their metadata."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import numpy as np

from ...core.errors import Argument, GeohsiError, GeohsiWarning, format_list, wrap_read_errors
from ...core.fingerprint import compute_fingerprint
from ..acquisition import Acquisition, Mask
from ..files import File
from ..formats.gdal import read_gdal
from ..options import ReadOptions
from ..raster import Raster
from ..readers import register_reader
from ..sensor_table import PLANETSCOPE

_BAND_NAMES_BY_COUNT = {
    4: ("blue", "green", "red", "nir"),
    8: tuple(band.name for band in PLANETSCOPE.bands),
}

_SCENE_ID = r"(\d{8}_\d{6}(?:_\d+)?_[0-9a-f]{4})_(?:3b_|(?=metadata))"
_TILE_ID = r"(\d+_\d{6,7}_\d{4}-\d\d-\d\d_[0-9a-f]{4})_"
_COMPOSITE_ID = r"(\d{4}-\d\d-\d\d_(?:[^/]*_)?composite)"
# A basemap's name has its date. It is the name of the quads' directory, or starts their names.
_QUAD_ID = r"([^/]*\d{4}(?:[-_]\d\d|q\d)[^/]*_mosaic[/_](?:l\d+-\d+e-\d+n|\d+-\d+))"
_PATH = re.compile(rf"/(?:{_SCENE_ID}|{_TILE_ID}|{_COMPOSITE_ID}|{_QUAD_ID})(?P<suffix>[^/]*)$")
_TILE_NUMBERS = re.compile(r"^\d+_\d{6,7}_(?=\d{4}-)")
_DATE = re.compile(r"(?<!\d)(20\d\d)(?:q(\d)|[-_]?(\d\d)(?:-?(\d\d))?)(?!\d)")
_SURFACE_REFLECTANCE_ORDER = re.compile(r"analytic(ms)?(_[48]b)?_sr", re.IGNORECASE)
_UDM2_CONFIDENCE_BAND, _UDM2_LEGACY_BAND = 7, 8


@dataclass(frozen=True)
class _Asset:
    """A file of a delivery, with its `scene_id` and the `suffix` that follows it, in lower case."""

    file: File
    scene_id: str
    suffix: str

    @property
    def role(self) -> str | None:
        """One of image, udm2, udm, provenance, xml and json, or None for any other file."""
        if self.file.suffix in (".xml", ".json"):
            is_metadata = "metadata" in self.suffix and ".aux." not in self.suffix
            return self.file.suffix[1:] if is_metadata else None
        if self.file.suffix not in (".tif", ".tiff"):
            return None
        if "udm" in self.suffix:
            return "udm2" if "udm2" in self.suffix else "udm"
        if self.is_basemap:
            return "provenance" if "provenance" in self.suffix else "image"
        is_analytic = re.match(r"analyticms|bgrn_(sr|analytic)", self.suffix)
        return "image" if self.is_composite or is_analytic else None

    @property
    def is_basemap(self) -> bool:
        return "_mosaic" in self.scene_id

    @property
    def is_composite(self) -> bool:
        return "composite" in self.scene_id

    @property
    def is_surface_reflectance(self) -> bool:
        return self.is_composite or self.is_basemap or "_sr" in self.suffix

    def parse_date(self) -> np.datetime64:
        """Return the date in the scene id. For a basemap, that is the first day of its period."""
        with wrap_read_errors(f"The date of {self.file}", IndexError):
            year, quarter, month, day = _DATE.findall(_TILE_NUMBERS.sub("", self.scene_id))[0]
            month_number = int(month) if month else 3 * int(quarter) - 2
            return np.datetime64(f"{year}-{month_number:02}-{day or '01'}")


class _AssetIndex:
    """The files of a delivery, by scene id and role."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files: dict[tuple[str, str | None], list[File]] = defaultdict(list)
        for asset in _parse_assets(files):
            self._files[asset.scene_id, asset.role].append(asset.file)

    def list_files(self, image: _Asset, *roles: str) -> list[File]:
        """Return the files of the scene of `image` that have one of `roles`."""
        return [file for role in roles for file in self._files[image.scene_id, role]]

    def find_file(self, image: _Asset, role: str) -> File | None:
        """Return one such file. Orders may clip a scene differently, so the image's own wins."""
        files = self.list_files(image, role)
        return max(files, key=lambda file: file.directory == image.file.directory, default=None)


@register_reader(_PATH.pattern, scenes=False)
def read_planet(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return the images in order of time, with their shared bands. Unmasked ones come last."""
    images = _list_images(files)
    nearby_files = _list_neighbours([image.file for image in images]) + list(files)
    index = _AssetIndex(list(dict.fromkeys(nearby_files)))
    # A date and "composite" in its name do not make a file Planet's.
    images = [
        image
        for image in images
        if not image.is_composite or "_strip" in image.scene_id or index.find_file(image, "udm2")
    ]
    if not images:
        return []
    options.reject_arguments("cloud", "offset", source="a Planet delivery")

    rasters = [_read_raster(image) for image in images]
    shared_names = _BAND_NAMES_BY_COUNT[min(raster.band_count for raster in rasters)]
    selected = options.select_bands(shared_names)
    if not options.scale:
        _check_composites([image.file for image in images if image.is_composite], nearby_files)
    _check_single_level(images)

    acquisitions = []
    for image, raster in zip(images, rasters, strict=True):
        names = _BAND_NAMES_BY_COUNT[raster.band_count]
        raster = _calibrate_raster(raster, image, index.find_file(image, "xml"), options)
        raster = raster.select_bands(
            [names.index(shared_names[i]) for i in selected.values()], selected
        )
        masks = _build_masks(index.find_file(image, "udm2"), options)
        scene_files = [image.file, *index.list_files(image, "udm2", "udm", "provenance")]
        # A metadata file that was named instead of its image has been read too.
        scene_files += index.list_files(image, "xml", "json")
        acquisitions.append(Acquisition([raster], image.parse_date(), masks, scene_files))

    unmasked = [
        image.file.name
        for image in images
        if not image.is_basemap and not index.find_file(image, "udm2")
    ]
    if unmasked:
        warnings.warn(
            f"{len(unmasked)} of {len(images)} scenes have no UDM2 mask, so their clouds count as "
            f"clear wherever no masked scene of that day is clear: {format_list(unmasked, 3)}",
            GeohsiWarning,
            stacklevel=2,
        )
    return sorted(acquisitions, key=lambda acquisition: not acquisition.masks)


def _parse_assets(files: Sequence[File]) -> list[_Asset]:
    assets = []
    for file in files:
        if match := _PATH.search(str(file).lower()):
            scene_id = next(group for group in match.groups() if group)
            assets.append(_Asset(file, scene_id, match["suffix"]))
    return assets


def _list_neighbours(files: Sequence[File]) -> list[File]:
    """Return all files in the directories of `files`, and list each directory once."""
    file_by_directory = {file.directory: file for file in files}
    return [neighbour for file in file_by_directory.values() for neighbour in file.list_siblings()]


def _list_images(files: Sequence[File]) -> list[_Asset]:
    """Return the images among `files`, or if there is none, those that their metadata describes."""
    assets = _parse_assets(files)
    images = [asset for asset in assets if asset.role == "image"]
    if not images:
        metadata = [asset for asset in assets if asset.role in ("xml", "json")]
        scene_ids = {asset.scene_id for asset in metadata}
        nearby = _parse_assets(_list_neighbours([asset.file for asset in metadata]))
        images = [a for a in nearby if a.role == "image" and a.scene_id in scene_ids]
    return sorted(images, key=lambda image: (image.scene_id, "harmonized" not in image.suffix))


def _read_raster(image: _Asset) -> Raster:
    raster = read_gdal(image.file, read_metadata=image.is_basemap)
    if image.is_basemap and raster.pixels.dtype == np.uint8:
        raise GeohsiError(f"{image.file} is a visual basemap, which holds no reflectance.")
    if image.is_basemap and raster.band_count - 1 in _BAND_NAMES_BY_COUNT:  # the last band is alpha
        raster = raster.select_bands(range(raster.band_count - 1))
    if raster.band_count not in _BAND_NAMES_BY_COUNT:
        raise GeohsiError(f"{image.file} has {raster.band_count} bands; expected Planet's 4 or 8.")
    return raster


def _check_single_level(images: Sequence[_Asset]) -> None:
    """Raise an error if `images` mix surface reflectance with top-of-atmosphere values."""
    surface = [image.file for image in images if image.is_surface_reflectance]
    radiance = [image.file for image in images if not image.is_surface_reflectance]
    if surface and radiance:
        raise GeohsiError(
            f"The delivery mixes radiance ({radiance[0]}, {len(radiance)} in all) with surface "
            f"reflectance ({surface[0]}). Open one kind, with a glob such as '**/*_SR*.tif'."
        )


def _check_composites(composites: Sequence[File], nearby_files: Sequence[File]) -> None:
    """Require each composite's path, manifest or header to say that it is surface reflectance."""
    if not composites:
        return
    manifests = [file.read_bytes() for file in set(nearby_files) if file.name == "manifest.json"]
    for file in composites:
        is_in_manifest = any(b"_sr" in text and file.name.encode() in text for text in manifests)
        if is_in_manifest or _SURFACE_REFLECTANCE_ORDER.search(str(file)):
            continue
        with file.open_dataset() as dataset:
            description = dataset.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
        if "atmospheric_correction" not in description:
            raise GeohsiError(
                f"No metadata says whether {file} is radiance or surface reflectance. If it is "
                "surface reflectance, pass ",
                Argument("scale", PLANETSCOPE.scale),
                ".",
            )


def _calibrate_raster(
    raster: Raster, image: _Asset, xml: File | None, options: ReadOptions
) -> Raster:
    """Return `raster` scaled to reflectance: of the surface, or at the top of the atmosphere."""
    scale = options.scale or PLANETSCOPE.scale
    raster = replace(raster, gain=scale, offset=PLANETSCOPE.offset, nodata=PLANETSCOPE.nodata)
    if options.scale or image.is_surface_reflectance or "_toar" in image.suffix:
        return raster
    if xml is None:
        raise GeohsiError(
            f"{image.file} is radiance, and the metadata XML with its reflectance coefficients is "
            "missing."
        )
    coefficients = _read_reflectance_coefficients(xml, raster.band_count)
    return replace(
        raster,
        gain=coefficients,
        fingerprint=compute_fingerprint(*image.file.fingerprint_paths, *xml.fingerprint_paths),
    )


def _read_reflectance_coefficients(xml: File, band_count: int) -> np.ndarray:
    """Return each band's factor from radiance to reflectance at the top of the atmosphere."""
    coefficients = {}
    with wrap_read_errors(xml, ElementTree.ParseError, LookupError):
        for band in ElementTree.fromstring(xml.read_bytes()).iterfind(".//{*}bandSpecificMetadata"):
            number = int(band.findtext("{*}bandNumber", ""))
            coefficients[number] = float(band.findtext("{*}reflectanceCoefficient", ""))
    numbers = list(range(1, band_count + 1))
    if sorted(coefficients) != numbers:
        raise GeohsiError(
            f"{xml} has {len(coefficients)} reflectance coefficients for {band_count} bands."
        )
    return np.array([coefficients[number] for number in numbers])


def _build_masks(udm2: File | None, options: ReadOptions) -> list[Mask]:
    if udm2 is None:
        return []
    assert PLANETSCOPE.mask is not None
    mask = Mask(
        udm2,
        PLANETSCOPE.mask,
        buffer=options.buffer,
        confidence_band=_UDM2_CONFIDENCE_BAND,
        min_confidence=options.min_confidence,
        fill_band=_UDM2_LEGACY_BAND,
    )
    return [mask]
