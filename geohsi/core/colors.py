"""Default colours of classes.

A colour is a function of the class's name, or else of its code, so it is the same in every legend.
A class gets another colour only if its own is too close to one that is already in the legend.
"""

import colorsys
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from zlib import crc32

import numpy as np

_NAMES_BY_COLOR = {
    "#2f74d0": "water, waterbody, lake, river, pond, sea, ocean, stream, canal, reservoir, flood, "
    "wasser, eau, agua, água",
    "#3fb5ad": "wetland, marsh, swamp, bog, peatland, mangrove, reed",
    "#1f7033": "forest, tree, wood, woodland, canopy, conifer, coniferous, evergreen, broadleaf, "
    "deciduous, wald, foret, forêt, bosque, floresta",
    "#0f4a2c": "evergreen forest, coniferous forest",
    "#62a33a": "deciduous forest, broadleaf forest",
    "#3f5f14": "mixed forest",
    "#7cc64b": "grass, grassland, meadow, pasture, lawn, turf, vegetation, herbaceous, prairie, "
    "rangeland, wiese, pastagem",
    "#4a9a2e": "healthy grass",
    "#c5cf66": "stressed grass, dry grass",
    "#5dcc8c": "synthetic grass, artificial turf",
    "#8f9a3a": "shrub, shrubland, scrub, bush, heath, heathland, savanna, savannah, cerrado",
    "#ecc933": "crop, cropland, agriculture, agricultural, farmland, arable, cultivated",
    "#a8733f": "soil, bare, bareland, barren, dirt, earth, mud, fallow, boden, sol, suelo",
    "#efdcab": "sand, beach, dune, desert",
    "#857663": "rock, stone, gravel, quarry",
    "#d13b2e": "roof, rooftop, building, built, builtup, urban, settlement, house, housing, "
    "residential, developed, dach",
    "#a23b86": "commercial, industrial",
    "#787878": "road, street, asphalt, pavement, paved, impervious, strasse, route",
    "#404048": "highway, motorway, freeway, runway",
    "#c3bfcd": "parking, concrete, sidewalk",
    "#9a92ad": "parking lot 2",
    "#55356e": "railway, rail, railroad",
    "#c9f0f7": "snow, ice, glacier",
    "#e8e8e8": "cloud",
    "#15151a": "shadow",
    "#5c1f14": "burn, burnt, burned",
}
_COLORS_BY_NAME = {
    name: color for color, names in _NAMES_BY_COLOR.items() for name in names.split(", ")
}
_NEGATIONS = {"no", "non", "not"}

# Its length is prime, so that codes such as 10, 20 and 30 get different colours.
_PALETTE = (
    "#2e8b3d #e6c229 #1f6fd0 #d7352b #8e44ad #f28c28 #17becf #8c5a3c #f48fc1 #9bd35a #14375e "
    "#b9b9b9 #7d1538 #a9cdf5 #5f6b1c #ffe0b0 #4a4a4a #c9a7eb #0b6b63 #e600a9 #6ff0b8 #4a14c8 "
    "#fa7268"
)
_PALETTE_SHIFTS = ((0, 0), (0.06, 0.25), (-0.06, -0.25))  # of hue and lightness, for each repeat
_LIGHTNESS_SHIFTS = (0, 0.35, -0.35, 0.65, -0.6)  # for classes whose names give the same colour

_CHANNEL_WEIGHTS = np.array([2.5, 4, 2.5])  # roughly the eye's sensitivity to red, green and blue
_MIN_DISTANCE = 55  # weighted Euclidean distance, with channels from 0 to 255
_MAX_DISTINCT_COLORS = 64  # more cannot be told apart anyway


def assign_colors(names: Mapping[int, str | None], given: Mapping[int, str]) -> dict[int, str]:
    """Return a colour ``#rrggbb`` for each class.

    Parameters
    ----------
    names
        The name of each class, or None, by code.
    given
        Colours by code, which are kept.
    """
    colors = {code: given[code] for code in names if given.get(code)}
    preferences = {
        code: _list_preferences(name or code) for code, name in names.items() if code not in colors
    }
    if not preferences:
        return colors
    used = _to_rgb(list(colors.values())[:_MAX_DISTINCT_COLORS])
    for code in sorted(preferences, key=lambda key: (preferences[key][0], names[key] or "", key)):
        _, candidates = preferences[code]
        distances = np.sqrt((_to_rgb(candidates)[:, None] - used) ** 2 @ _CHANNEL_WEIGHTS)
        distinct = np.flatnonzero((distances >= _MIN_DISTANCE).all(axis=1))
        if len(distinct) and len(colors) < _MAX_DISTINCT_COLORS:
            colors[code] = candidates[distinct[0]]
            used = np.vstack([used, _to_rgb([colors[code]])])
        else:
            colors[code] = f"#{crc32(str(names[code] or code).encode()) >> 8:06x}"
    return colors


@lru_cache(4096)
def _list_preferences(name_or_code: str | int) -> tuple[int, tuple[str, ...]]:
    """Return the class's rank (the lowest chooses first) and its colours in order of preference."""
    if isinstance(name_or_code, int):
        return 2, _rotate_palette(name_or_code - 1)
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name_or_code)  # splits "BareSoil"
    words = re.findall(r"\d+|[^\W\d_]+", spaced.casefold())
    name = " ".join(words)
    palette = _rotate_palette(crc32(name.encode()))
    if _NEGATIONS.intersection(words[:1]):
        return 2, palette
    # The last word is usually the noun, as in "forest road".
    for key in (name, *reversed(words)):
        for singular in (key, key.removesuffix("s"), key.removesuffix("es")):
            if color := _COLORS_BY_NAME.get(singular):
                shades = tuple(_shift_color(color, 0, shift) for shift in _LIGHTNESS_SHIFTS)
                return 0 if key == name else 1, shades + palette
    return 2, palette


def _rotate_palette(start: int) -> tuple[str, ...]:
    """Return the palette and its shifted repeats, rotated to begin at the index `start`."""
    colors = [
        _shift_color(color, *shift) for shift in _PALETTE_SHIFTS for color in _PALETTE.split()
    ]
    start %= len(colors)
    return (*colors[start:], *colors[:start])


@lru_cache(512)
def _shift_color(color: str, hue_shift: float, lightness_shift: float) -> str:
    """Rotate the hue, and move a fraction of the way to white, or to black if it is negative."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*_to_rgb([color])[0] / 255)
    lightness += lightness_shift * (1 - lightness if lightness_shift > 0 else lightness)
    channels = colorsys.hls_to_rgb((hue + hue_shift) % 1, lightness, saturation)
    return f"#{bytes(round(255 * channel) for channel in channels).hex()}"


def _to_rgb(colors: Sequence[str]) -> np.ndarray:
    """Return the channels (n, 3), from 0 to 255, of colours ``#rrggbb``."""
    digits = "".join(color.removeprefix("#") for color in colors)
    return np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(-1, 3).astype(float)
