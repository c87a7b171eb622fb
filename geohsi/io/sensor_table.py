"""The bands, cloud masks and calibration of each sensor, for files, STAC items and cubes alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.legend import normalize_band_name
from .sensors import import_sensor_modules

# A catalogue may list one layer several times, as in `B04_20m`, `red-jp2` and `SR_B4.TIF`.
_VARIANT_SUFFIX = re.compile(r"(?:[ _-](?P<metres>\d+)m)?(?:[._-](?:tiff?|jp2))?$", re.IGNORECASE)
_CLOUD_WORDS = r"clouds?(?!_optimi|_free)|cloudmask|cmask|clm"
_QUALITY_WORDS = rf"{_CLOUD_WORDS}|[a-z]*mask|qa|quality|scl|udm2?"
_AUXILIARY_WORDS = "|".join(
    [
        _QUALITY_WORDS,
        r"cld|snw|snow|cdist",
        r"aot|wvp",
        r"oa|angles?|azimuth|zenith|[sv][az]a",
        r"pan|panchromatic|cirrus|lwir\d*|[tud]rad|atran|emis|emsd",
        r"tci|visual|thumbnail|preview|overview|browse|hillshade",
    ]
)


@dataclass(frozen=True)
class Band:
    """A spectral band.

    Attributes
    ----------
    name
        The name that it has in results, which is the same across sensors.
    wavelength
        Its centre in nanometres, if known.
    aliases
        Its other names. The first is the one in the product's file names.
    """

    name: str
    wavelength: float | None = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class MaskRule:
    """The name of a cloud mask, and which of its values are clear.

    Attributes
    ----------
    name, aliases
        What its files, STAC assets and variables are called.
    clear_values
        The codes of clear pixels, for a mask of classes.
    cloud_bits
        The bits of which a clear pixel has none set, for a mask of bit flags.
    role
        The STAC role that identifies its asset under any name.
    """

    name: str
    clear_values: tuple[int, ...] = ()
    cloud_bits: int = 0
    aliases: tuple[str, ...] = ()
    role: str | None = None

    def matches(self, name: str) -> bool:
        """Return whether the name of a file, asset or variable ends in a name of this mask."""
        words = f"_{_join_words(name)}"
        return any(words.endswith(f"_{_join_words(own)}") for own in (self.name, *self.aliases))

    def is_clear(self, codes: np.ndarray) -> np.ndarray:
        """Return a boolean array of the shape of `codes`. NaN is never clear."""
        if self.clear_values:
            return np.isin(codes, self.clear_values)
        flags = np.nan_to_num(codes, nan=self.cloud_bits).astype(np.int32)
        return (flags & self.cloud_bits) == 0


@dataclass(frozen=True)
class Sensor:
    """A surface reflectance product of one sensor.

    Attributes
    ----------
    name
        Its name in messages.
    pattern
        A regular expression that identifies a STAC item or a cube. It is searched for, in any
        letter case, in each id, collection, platform, property name and layer name.
    bands
        Its reflectance bands, in the order of results. Empty if `pattern` does not determine them.
    mask
        Its cloud mask.
    scale, offset
        Reflectance is ``stored * scale + offset``. None if that varies between products.
    nodata, saturated
        The stored values that are no measurement.
    """

    name: str
    pattern: str | None
    bands: tuple[Band, ...] = ()
    mask: MaskRule | None = None
    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None
    saturated: float | None = None

    def find_band(self, name: str) -> Band | None:
        """Return the band that has `name` as its name or alias, at any resolution."""
        return self._band_by_key.get(normalize_band_name(strip_variant(name)))

    @cached_property
    def _band_by_key(self) -> dict[str, Band]:
        return {
            normalize_band_name(name): band
            for band in self.bands
            for name in (band.name, *band.aliases)
        }


# Vegetation, bare ground, water and unclassified. Snow is not clear in any mask.
_SCL = MaskRule("SCL", clear_values=(4, 5, 6, 7))
# Fill, dilated cloud, cirrus, cloud, shadow and snow.
_QA_PIXEL = MaskRule("QA_PIXEL", cloud_bits=0b111111)
# Cirrus, cloud, adjacent to cloud, shadow and snow.
_HLS_FMASK = MaskRule("Fmask", cloud_bits=0b11111)
# Land and water.
_DEA_FMASK = MaskRule("oa_fmask", clear_values=(1, 5), aliases=("fmask",))
_UDM2 = MaskRule("udm2", clear_values=(1,))
_WYVERN_MASK = MaskRule("data_mask", clear_values=(1,), aliases=("qa_clear_mask",), role="clear")

SENTINEL2 = Sensor(
    "Sentinel-2",
    r"^s2[a-d]?[_:]|^sentinel[_-]?2|^(scl|b8a)(_\d0m)?$|boa_offset_applied$",
    bands=(
        Band("coastal", 443, ("B01",)),
        Band("blue", 490, ("B02",)),
        Band("green", 560, ("B03",)),
        Band("red", 665, ("B04",)),
        Band("rededge1", 705, ("B05", "rededge071")),
        Band("rededge2", 740, ("B06", "rededge075")),
        Band("rededge3", 783, ("B07", "rededge078")),
        Band("nir", 842, ("B08",)),
        Band("nir08", 865, ("B8A",)),
        Band("nir09", 945, ("B09",)),
        Band("swir16", 1610, ("B11",)),
        Band("swir22", 2190, ("B12",)),
    ),
    mask=_SCL,
    scale=1e-4,
    nodata=0,
    saturated=65535,
)
LANDSAT_OLI = Sensor(
    "Landsat 8-9",
    r"^l[co]0[89]_l2s[pr]_",
    bands=(
        Band("coastal", 443, ("SR_B1", "B1")),
        Band("blue", 482, ("SR_B2", "B2")),
        Band("green", 561, ("SR_B3", "B3")),
        Band("red", 655, ("SR_B4", "B4")),
        Band("nir", 865, ("SR_B5", "B5", "nir08")),
        Band("swir16", 1609, ("SR_B6", "B6")),
        Band("swir22", 2201, ("SR_B7", "B7")),
    ),
    mask=_QA_PIXEL,
    scale=2.75e-5,
    offset=-0.2,
    nodata=0,
)
LANDSAT_TM = Sensor(
    "Landsat 4-7",
    r"^l[te]0[457]_l2s[pr]_",
    bands=(
        Band("blue", 485, ("SR_B1", "B1")),
        Band("green", 560, ("SR_B2", "B2")),
        Band("red", 660, ("SR_B3", "B3")),
        Band("nir", 835, ("SR_B4", "B4", "nir08")),
        Band("swir16", 1650, ("SR_B5", "B5")),
        Band("swir22", 2215, ("SR_B7", "B7")),
    ),
    mask=_QA_PIXEL,
    scale=2.75e-5,
    offset=-0.2,
    nodata=0,
)

# HLS adjusts the bands that both satellites have to Landsat's.
_HLS_VISIBLE = (
    Band("coastal", 443, ("B01",)),
    Band("blue", 482, ("B02",)),
    Band("green", 561, ("B03",)),
    Band("red", 655, ("B04",)),
)
HLS_L30 = Sensor(
    "HLS L30",
    r"^hls2?[._-]?l30",
    bands=(
        *_HLS_VISIBLE,
        Band("nir", 865, ("B05", "nir08")),
        Band("swir16", 1609, ("B06",)),
        Band("swir22", 2201, ("B07",)),
    ),
    mask=_HLS_FMASK,
    scale=1e-4,
    offset=0,
    nodata=-9999,
)
HLS_S30 = Sensor(
    "HLS S30",
    r"^hls2?[._-]?s30",
    bands=(
        *_HLS_VISIBLE,
        Band("rededge1", 705, ("B05",)),
        Band("rededge2", 740, ("B06",)),
        Band("rededge3", 783, ("B07",)),
        Band("nir_broad", 842, ("B08",)),
        Band("nir", 865, ("B8A", "nir08")),
        Band("swir16", 1609, ("B11",)),
        Band("swir22", 2201, ("B12",)),
    ),
    mask=_HLS_FMASK,
    scale=1e-4,
    offset=0,
    nodata=-9999,
)
_HLS = Sensor("HLS", r"^fmask$", mask=_HLS_FMASK, scale=1e-4, offset=0, nodata=-9999)

_DEA_SENTINEL2 = Sensor(
    "Digital Earth Australia's Sentinel-2",
    r"^ga_s2[a-z]*_(ard|nbart)|^nbart_(red_edge_\d|nir_[12]|swir_3)$",
    bands=(
        Band("coastal", 443, ("nbart_coastal_aerosol",)),
        Band("blue", 490, ("nbart_blue",)),
        Band("green", 560, ("nbart_green",)),
        Band("red", 665, ("nbart_red",)),
        Band("rededge1", 705, ("nbart_red_edge_1",)),
        Band("rededge2", 740, ("nbart_red_edge_2",)),
        Band("rededge3", 783, ("nbart_red_edge_3",)),
        Band("nir", 842, ("nbart_nir_1",)),
        Band("nir08", 865, ("nbart_nir_2",)),
        Band("swir16", 1610, ("nbart_swir_2",)),
        Band("swir22", 2190, ("nbart_swir_3",)),
    ),
    mask=_DEA_FMASK,
    scale=1e-4,
    offset=0,
    nodata=-999,
)
_DEA_LANDSAT = Sensor(
    "Digital Earth Australia's Landsat",
    r"^ga_ls\d[a-z]_(ard|nbart)|^nbart_(nir|swir_1)$",
    bands=(
        Band("coastal", 443, ("nbart_coastal_aerosol",)),
        Band("blue", 482, ("nbart_blue",)),
        Band("green", 561, ("nbart_green",)),
        Band("red", 655, ("nbart_red",)),
        Band("nir", 865, ("nbart_nir",)),
        Band("swir16", 1609, ("nbart_swir_1",)),
        Band("swir22", 2201, ("nbart_swir_2",)),
    ),
    mask=_DEA_FMASK,
    scale=1e-4,
    offset=0,
    nodata=-999,
)
_DEA = Sensor(
    "Digital Earth Australia",
    r"^nbart?_|^oa_fmask$",
    mask=_DEA_FMASK,
    scale=1e-4,
    offset=0,
    nodata=-999,
)

# Only the file name tells Planet's reflectance from its radiance, so no pattern identifies it.
PLANETSCOPE = Sensor(
    "PlanetScope",
    None,
    bands=(
        Band("coastal_blue"),
        Band("blue"),
        Band("green_i"),
        Band("green"),
        Band("yellow"),
        Band("red"),
        Band("red_edge"),
        Band("nir"),
    ),
    mask=_UDM2,
    scale=1e-4,
    offset=0,
    nodata=0,
)
_WYVERN = Sensor("Wyvern", r"^(wyvern|dragonette)", mask=_WYVERN_MASK)

# The first match wins, so derived products precede the sensors that they are derived from.
_SENSORS = [
    _DEA_SENTINEL2,
    _DEA_LANDSAT,
    _DEA,
    HLS_L30,
    HLS_S30,
    _HLS,
    LANDSAT_OLI,
    LANDSAT_TM,
    SENTINEL2,
    PLANETSCOPE,
    _WYVERN,
]


def register_sensor(sensor: Sensor) -> None:
    """Add a sensor to the table. It takes precedence over the earlier ones."""
    _SENSORS.insert(0, sensor)


def list_sensors() -> list[Sensor]:
    """Return all sensors in order of precedence."""
    import_sensor_modules()
    return _SENSORS


def identify_sensor(identifiers: Iterable[str]) -> Sensor | None:
    """Return the first sensor whose pattern is found in any of `identifiers`."""
    lines = "\n".join(identifiers)
    for sensor in list_sensors():
        if sensor.pattern and re.search(sensor.pattern, lines, re.IGNORECASE | re.MULTILINE):
            return sensor
    return None


def list_mask_rules(sensor: Sensor | None) -> list[MaskRule]:
    """Return the masks to look for: that of `sensor`, and then those of all other sensors."""
    sensors = [sensor, *list_sensors()] if sensor else list_sensors()
    return list(dict.fromkeys(candidate.mask for candidate in sensors if candidate.mask))


def is_reflectance_name(name: str) -> bool:
    """Return whether any sensor has a band of this name."""
    return any(sensor.find_band(name) for sensor in list_sensors())


def is_cloud_name(name: str) -> bool:
    """Return whether a layer's name says that it marks clouds."""
    return _contains_word(name, _CLOUD_WORDS)


def is_quality_name(name: str) -> bool:
    """Return whether a layer's name says that it marks clouds or other unusable pixels."""
    return _contains_word(name, _QUALITY_WORDS)


def is_auxiliary_name(name: str) -> bool:
    """Return whether a layer's name says that it is not surface reflectance."""
    return _contains_word(name, _AUXILIARY_WORDS)


def strip_variant(name: str) -> str:
    """Return a layer's name without its resolution and file format."""
    return _VARIANT_SUFFIX.sub("", name)


def parse_resolution(name: str) -> int | None:
    """Return the pixel size in metres that a layer's name ends in."""
    suffix = _VARIANT_SUFFIX.search(name)
    return int(suffix["metres"]) if suffix and suffix["metres"] else None


def _join_words(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", strip_variant(name).lower()))


def _contains_word(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|_)({words})(_|$)", _join_words(name)))
