"""Images with a date in their names: one for each date, or one for each date and band."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.legend import normalize_band_name
from .acquisition import Acquisition, Mask
from .files import File
from .formats.gdal import read_gdal
from .options import BandNames, ReadOptions
from .raster import Raster

IMAGE_SUFFIXES = (".tif", ".tiff", ".jp2")

_YEAR = r"(?<!\d)((?:19|20)\d\d)"
_SEPARATED_MONTH_AND_DAY = r"([-_. ])(\d\d?)\2(\d\d?)"
_COMPACT_MONTH_AND_DAY = r"(\d\d)(\d\d)(?:\d{4}|\d{6})?"  # perhaps with the time of day
_PATTERN_BY_DATE_FORMAT = {
    "%Y%m%d": re.compile(rf"{_YEAR}(?:{_SEPARATED_MONTH_AND_DAY}|{_COMPACT_MONTH_AND_DAY})(?!\d)"),
    "%Y%j": re.compile(_YEAR + r"(\d{3})(?!\d)"),
}
_YEAR_LAST_DATE = re.compile(r"(?<!\d)\d\d?([-_.])\d\d?\1(?:19|20)\d\d(?!\d)")
_MASK_WORD = re.compile(r"[cf]?mask|clouds?|scl|qa|udm2?", re.IGNORECASE)
_BAND_WORD = re.compile(
    r"b(and)?\d+a?|blue|green|red|rededge\d?|nir\d*|swir\d*|[en]d?vi", re.IGNORECASE
)
_NUMBERED_BAND_NAME = re.compile(r"(.*[ _])?(b|band|layer)[ _]?\d+a?")
_RESOLUTION_WORD = re.compile(r"r?\d+m", re.IGNORECASE)


@dataclass(frozen=True)
class _DatedFile:
    """A file, its date, and the words of its path below the directory that all files share."""

    file: File
    date: np.datetime64
    words: tuple[str, ...]

    def contains_token(self, token: str) -> bool:
        """Return whether the path has every word of `token`, in any letter case."""
        return set(_split_words(token.lower())) <= {word.lower() for word in self.words}

    def get_scene_words(self, band_token: str) -> tuple[str, ...]:
        """Return the words that a scene's files share: all but the band and its resolution."""
        band_words = _split_words(band_token.lower())
        words = [word.lower() for word in self.words]
        return tuple(w for w in words if w not in band_words and not _RESOLUTION_WORD.fullmatch(w))


# A date and the words of a scene. Its value maps each band's token to that band's file.
_Scenes = dict[tuple[np.datetime64, tuple[str, ...]], dict[str, _DatedFile]]


def read_dated_files(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each scene among `files`, in order of date and name."""
    dated_files = _parse_paths([file for file in files if file.suffix in IMAGE_SUFFIXES])
    if not dated_files:
        return []
    options.reject_arguments("min_confidence", source="imagery that is not Planet's")
    files_by_date = defaultdict(list)
    for dated_file in dated_files:
        files_by_date[dated_file.date].append(dated_file)
    images, masks_by_date = _separate_masks(dated_files, options)
    token_by_band = _find_band_tokens(images, options.bands)

    acquisitions: list[Acquisition] = []
    for (date, words), scene in sorted(_group_by_scene(images, token_by_band).items()):
        image = next(iter(scene.values()))
        if token_by_band:
            rasters = _read_band_files(scene, token_by_band)
        else:
            rasters = [_read_multiband_file(image, options.bands)]
            names = list(rasters[0].band_names or ())
            expected_names = acquisitions[0].band_names if acquisitions else names
            if sorted(names) != sorted(expected_names):
                raise GeohsiError(
                    f"{image.file} has the bands {format_list(names)}, not "
                    f"{format_list(expected_names)}."
                )
        masks = _build_masks(image, masks_by_date[date], options)
        # The scene's other bands were not requested, so they are not reported as unread.
        scene_files = [
            other.file
            for other in files_by_date[date]
            if other in masks_by_date[date] or other.contains_token(" ".join(words))
        ]
        rasters = [options.calibrate_raster(raster) for raster in rasters]
        acquisitions.append(Acquisition(rasters, date, masks, scene_files))
    return acquisitions


def find_file_date(file: File) -> np.datetime64 | None:
    """Return the first date in the name of `file`, or else in that of its directory."""
    date = parse_date(file.name, file)
    if date is not None:
        return date
    return parse_date(file.directory.rpartition("/")[2], file)


def parse_date(text: str, source: object) -> np.datetime64 | None:
    """Return the first date in `text` that starts with its year. An error names `source`."""
    for date_format, pattern in _PATTERN_BY_DATE_FORMAT.items():
        for match in pattern.finditer(text):
            numbers = [group.zfill(2) for group in match.groups() if group and group.isdecimal()]
            try:
                return np.datetime64(datetime.strptime("".join(numbers), date_format).date())
            except ValueError:
                continue
    if ambiguous := _YEAR_LAST_DATE.search(text):
        raise GeohsiError(
            f"{source}: a date such as {ambiguous[0]} may start with the day or the month. "
            "Rename the files with the year first (YYYY-MM-DD)."
        )
    return None


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", text))


def _parse_paths(files: Sequence[File]) -> list[_DatedFile]:
    """Return those of `files` that have a date."""
    date_by_file = {file: date for file in files if (date := find_file_date(file)) is not None}
    if not date_by_file:
        return []
    prefix_length = len(os.path.commonpath([file.directory for file in date_by_file]))
    return [
        _DatedFile(file, date, _split_words(str(file)[prefix_length:].rpartition(".")[0]))
        for file, date in date_by_file.items()
    ]


def _separate_masks(
    dated_files: Sequence[_DatedFile], options: ReadOptions
) -> tuple[list[_DatedFile], dict[np.datetime64, list[_DatedFile]]]:
    """Return the images, and the cloud masks by date."""
    images, masks_by_date = [], defaultdict(list)
    for dated_file in dated_files:
        if options.cloud and dated_file.contains_token(options.cloud):
            masks_by_date[dated_file.date].append(dated_file)
        elif options.bands is None and any(map(_MASK_WORD.fullmatch, dated_file.words)):
            raise GeohsiError(
                f"{dated_file.file} looks like a cloud mask. Pass ",
                Argument("cloud"),
                " with that part of its name and ",
                Argument("clear"),
                " with its clear values, or name the bands to read with ",
                Argument("bands"),
                ".",
            )
        else:
            images.append(dated_file)
    if options.cloud and not (masks_by_date and images):
        raise GeohsiError(
            Argument("cloud", options.cloud), " must be in the masks' names, and only theirs."
        )
    return images, masks_by_date


def _find_band_tokens(images: Sequence[_DatedFile], bands: BandNames) -> dict[str, str]:
    """Map each band to the part of a path that identifies it. Empty if one file holds all bands."""
    if isinstance(bands, Mapping):
        token_by_band = {name: token for name, token in bands.items() if isinstance(token, str)}
        if 0 < len(token_by_band) < len(bands):
            raise GeohsiError(
                Argument("bands", subject=True),
                " must give all bands a part of a file name, or all a number.",
            )
        return token_by_band
    if read_gdal(images[0].file).band_count > 1:
        return {}
    if bands is not None and all(any(i.contains_token(name) for i in images) for name in bands):
        return {name: name for name in bands}

    # The bands are the words in which the files of the date with the most files differ.
    word_sets_by_date = defaultdict(list)
    for image in images:
        words = {word for word in image.words if not _RESOLUTION_WORD.fullmatch(word)}
        word_sets_by_date[image.date].append(words)
    word_sets = max(word_sets_by_date.values(), key=len)
    differing_words = set.union(*word_sets) - set.intersection(*word_sets)
    tokens = sorted(differing_words, key=lambda word: (len(word), word))
    if tokens and (bands is not None or not all(map(_BAND_WORD.fullmatch, tokens))):
        raise GeohsiError(
            f"The files of one date differ by {format_list(tokens)}. Say which is which band, as "
            "in ",
            Argument("bands", {"red": tokens[0]}),
            ".",
        )
    return {token: token for token in tokens}


def _group_by_scene(images: Sequence[_DatedFile], token_by_band: dict[str, str]) -> _Scenes:
    tokens = list(token_by_band.values()) or [""]
    scenes: _Scenes = defaultdict(dict)
    for image in images:
        for token in filter(image.contains_token, tokens):
            other = scenes[image.date, image.get_scene_words(token)].setdefault(token, image)
            if other is not image and other.words == image.words:
                raise GeohsiError(f"{other.file} and {image.file} have the same name. Rename one.")
    if not scenes:
        raise GeohsiError(f"No file has {format_list(tokens)} in its name: {images[0].file}")
    return scenes


def _read_band_files(scene: dict[str, _DatedFile], token_by_band: dict[str, str]) -> list[Raster]:
    if missing := [token for token in token_by_band.values() if token not in scene]:
        image = next(iter(scene.values()))
        raise GeohsiError(
            f"{image.file} has no file beside it for the band {format_list(missing)}."
        )
    return [
        read_gdal(scene[token].file).select_bands([0], [name])
        for name, token in token_by_band.items()
    ]


def _read_multiband_file(image: _DatedFile, bands: BandNames) -> Raster:
    """Return the requested bands of a file that holds all bands of its date, under their names."""
    file, raster = image.file, read_gdal(image.file)
    if bands is None:
        numbered_names = tuple(f"band{index + 1}" for index in range(raster.band_count))
        return replace(raster, band_names=raster.band_names or numbered_names)
    if isinstance(bands, Mapping):
        numbers = list(bands.values())
        if not all(
            isinstance(number, int) and 1 <= number <= raster.band_count for number in numbers
        ):
            raise GeohsiError(
                f"{file} has bands 1 to {raster.band_count}, not {format_list(numbers)}."
            )
        return raster.select_bands([int(number) - 1 for number in numbers], bands)

    requested = [name.lower() for name in bands]
    if raster.band_names and set(requested) <= set(raster.band_names):
        return raster.select_bands([raster.band_names.index(name) for name in requested], bands)
    if len(bands) != raster.band_count:
        raise GeohsiError(
            f"{file} has {raster.band_count} bands, but ",
            Argument("bands"),
            f" names {len(bands)}.",
        )
    band_words = [word.lower() for word in image.words if _BAND_WORD.fullmatch(word)]
    if raster.band_names:
        _check_renaming(raster.band_names, requested, file)
    elif raster.band_count == 1 and band_words:
        _check_renaming(band_words[-1:], requested, file)
    return replace(raster, band_names=tuple(bands))


def _check_renaming(names: Sequence[str], requested: Sequence[str], file: File) -> None:
    """Check that a list only names bands that the file numbers. Any other change may be a typo."""
    renamed = {old: new for old, new in zip(names, requested, strict=True) if old != new}
    is_other_band = any(
        _BAND_WORD.fullmatch(old) and _BAND_WORD.fullmatch(new)
        for old, new in renamed.items()
        if not _NUMBERED_BAND_NAME.fullmatch(old) and not _NUMBERED_BAND_NAME.fullmatch(new)
        if normalize_band_name(old) != normalize_band_name(new)
    )
    if is_other_band or set(renamed.values()) & set(names):
        missing = [name for name in requested if name not in names]
        raise GeohsiError(
            f"{file} has no band {format_list(missing)}. It has: {format_list(names, 20)}."
        )
    suspect = {old: new for old, new in renamed.items() if not _NUMBERED_BAND_NAME.fullmatch(old)}
    if suspect:
        message = GeohsiWarning(
            f"The files have no band {format_list(suspect.values())}, so {format_list(suspect)} "
            "is read under that name. To rename bands, give ",
            Argument("bands"),
            " a mapping.",
        )
        warnings.warn(message, stacklevel=2)


def _build_masks(
    image: _DatedFile, masks: Sequence[_DatedFile], options: ReadOptions
) -> list[Mask]:
    """Return the one of `masks` that shares the most words with `image`, if `cloud` is given."""
    if options.mask_rule is None:
        return []
    if not masks:
        raise GeohsiError(f"{image.file} has no cloud mask of the same date.")
    closest = max(masks, key=lambda mask: len(set(mask.words) & set(image.words)))
    return [Mask(closest.file, options.mask_rule, options.buffer)]
