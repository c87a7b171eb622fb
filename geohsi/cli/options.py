"""The options that several commands share, and the parsers of their values."""

import csv
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from .command import format_flag


def parse_list(text: str) -> list[Any] | dict[Any, Any]:
    """Parse ``a,b`` as a list and ``a=1,b=2`` as a mapping. Double quotes escape commas."""
    items = next(csv.reader([text], skipinitialspace=True), [])
    pair_count = sum("=" in item for item in items)
    if not items or 0 < pair_count < len(items):
        raise BadParameter(f"expected a list (a,b) or a mapping (a=1,b=2), got {text!r}.")
    if not pair_count:
        return [_parse_item(item) for item in items]
    pairs = (item.split("=", 1) for item in items)
    return {_parse_item(key): _parse_item(value) for key, value in pairs}


def parse_integers(text: str) -> list[int]:
    """Parse ``0,-1`` as a list, and ``none`` as an empty list."""
    if text.lower() == "none":
        return []
    try:
        return [int(item) for item in text.split(",")]
    except ValueError:
        raise BadParameter(f"expected integers, such as 0,4, or none, got {text!r}.") from None


def parse_numbers_or_path(text: str) -> list[float] | str:
    """Parse ``450,550.5`` as a list, and return any other text as a path."""
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        return text


def parse_names(text: str) -> str | list[str]:
    """Parse ``a,b`` as a list, and return a single name as it is."""
    names = [name.strip() for name in text.split(",")]
    return names if len(names) > 1 else names[0]


def parse_fraction_or_count(text: str) -> float:
    """Parse digits as an int, and any other number as a float."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise BadParameter(f"expected a fraction, such as 0.7, or a count, got {text!r}.") from None


def parse_component_count(text: str) -> int | str:
    """Parse a count, ``auto`` or ``all``."""
    value = _parse_item(text.lower())
    if isinstance(value, str) and value not in ("auto", "all"):
        raise BadParameter(f"expected a count, auto or all, got {text!r}.")
    return value


def parse_number_mapping(text: str) -> dict[Any, float]:
    """Parse ``a=3,b=0.5`` as a mapping to floats."""
    items = parse_list(text)
    if isinstance(items, dict):
        with suppress(ValueError):
            return {name: float(value) for name, value in items.items()}
    raise BadParameter(f"expected names with numbers, such as a=3,b=0.5, got {text!r}.")


def parse_class_weights(text: str) -> str | dict[Any, float]:
    """Parse ``balanced``, or ``water=3,road=0.5`` as a mapping."""
    return "balanced" if text.lower() == "balanced" else parse_number_mapping(text)


def list_given_flags(group: Any, names: Iterable[str] | None = None) -> list[str]:
    """Return the flags of an option group's fields, or of `names`, that differ from the default."""
    defaults = {field.name: field.default for field in fields(group)}
    return [
        format_flag(name) for name in names or defaults if getattr(group, name) != defaults[name]
    ]


def omit_unset(**arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that are not None, so that the API's defaults apply to the rest."""
    return {name: value for name, value in arguments.items() if value is not None}


def _parse_item(text: str) -> int | str:
    item = text.strip()
    return int(item) if item.isdecimal() else item


Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE", help="The imagery: files, a directory, a store, a glob or a URL."),
]
LabelledSources = Annotated[
    list[str], Argument(metavar="SOURCE", help="One or more scenes, or one or more series.")
]
Html = Annotated[
    Path | None, Option(metavar="FILE", help="Write the report, with plots, as one HTML file.")
]
Sheet = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write a page of chips and spectra."),
]
ModelPath = Annotated[str, Option("--model", metavar="FILE", help="The model to apply.")]
Device = Annotated[
    str | None, Option(metavar="NAME", help="By default, the first available of cuda, mps and cpu.")
]
Check = Annotated[bool, Option(help="Reject imagery on another scale or in another band order.")]
Colors = Annotated[
    Any, Option(parser=parse_list, metavar="LIST", help="Class colours: water=navy,road=#808080.")
]
Decimal = Annotated[str | None, Option(metavar="MARK", help="A CSV's decimal mark.")]
Encoding = Annotated[str, Option(metavar="NAME", help="A CSV's encoding.")]
Epochs = Annotated[
    int | None, Option(metavar="N", help="Passes over the data. By default, the recipe's.")
]
Indices = Annotated[
    Any,
    Option(parser=parse_list, metavar="LIST", help="Use these indices as the bands: NDVI,NBR."),
]
MaxNovelty = Annotated[
    float | None,
    Option(metavar="X", help="Leave pixels of higher novelty as nodata. 1 is the usual limit."),
]
PixelMask = Annotated[
    str | None,
    Option(metavar="FILE", help="Leave nodata in these polygons, or where a raster is not 0."),
]
Surface = Annotated[
    bool | None, Option(help="Subtract the local ground from the LiDAR. By default, detected.")
]
Seed = Annotated[int, Option(metavar="N", help="The random seed.")]


@dataclass(frozen=True)
class InferenceOptions:
    """The arguments that every application of a model takes."""

    check: Check = True
    device: Device = None
    precision: Annotated[
        Literal["float32", "tf32", "float16", "bfloat16"],
        Option(help="All but float32 trade exactness for speed."),
    ] = "float32"
