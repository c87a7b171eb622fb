"""The provenance that reports show: input file names, the split, and warnings."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import xarray as xr

from .errors import Message, redact_urls

# A directory name may contain spaces, but does not end in one or continue past a file suffix.
_DIRECTORY = r"(?:(?!\.[a-z]\w+[:,]? )[^/\n])*[^/\s:]/"
_PATH_PREFIX = re.compile(rf"""(?<![^\s'"(])(?:\w+:)?/+(?:{_DIRECTORY})*(?=\S)""")


@dataclass(frozen=True)
class Provenance:
    """Text that is shared with third parties, so it contains no directory, host or token.

    Attributes
    ----------
    inputs
        The names of the files that were read.
    split
        How `split_labels` divided the labels, if it did.
    warnings
        The warnings that geohsi gave.
    """

    inputs: tuple[str, ...] = ()
    split: str | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_sources(cls, *sources: Any) -> Self:
        """Merge the provenance of paths, URLs, xarray objects and lists. Ignore other objects."""
        parts = []
        for source in sources:
            if isinstance(source, Provenance):
                parts.append(source)
            elif isinstance(source, list | tuple):
                parts.append(cls.from_sources(*source))
            elif isinstance(source, str | os.PathLike):
                path = redact_urls(os.fspath(source)).rstrip("/\\")
                parts.append(cls((re.split(r"[/\\]", path)[-1],)))
            elif isinstance(source, xr.DataArray | xr.Dataset):
                fields = source.encoding | {"warnings": source.attrs.get("warnings")}
                parts.append(cls.from_dict(fields))
        return cls(
            _drop_duplicates(name for part in parts for name in part.inputs),
            " ".join(_drop_duplicates(part.split for part in parts if part.split)) or None,
            _drop_duplicates(text for part in parts for text in part.warnings),
        )

    @classmethod
    def from_dict(cls, fields: Mapping[Any, Any]) -> Self:
        """Invert `dataclasses.asdict`. Fields of the wrong type are treated as empty."""

        def get_strings(key: str) -> tuple[str, ...]:
            values = fields.get(key)
            return tuple(map(str, values)) if isinstance(values, list | tuple) else ()

        split = fields.get("split")
        return cls(
            get_strings("inputs"),
            split if isinstance(split, str) else None,
            get_strings("warnings"),
        )

    def with_warnings(self, warnings: Iterable[Message | str]) -> Self:
        """Return a copy that also has `warnings`."""
        return replace(
            self, warnings=_drop_duplicates([*self.warnings, *map(_sanitize_warning, warnings)])
        )

    def attach_to[Xarray: (xr.DataArray, xr.Dataset)](self, array: Xarray) -> Xarray:
        """Return `array` with this provenance. Only the warnings survive arithmetic and writing."""
        array = array.assign_attrs({"warnings": list(self.warnings)} if self.warnings else {})
        array.encoding = array.encoding | {"inputs": self.inputs, "split": self.split}
        return array


def _drop_duplicates(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))


def _sanitize_warning(warning: Message | str) -> str:
    """Remove directories, and any sentence after the first that refers to an argument."""
    marker = "\0"
    text = Message(warning).format_with(lambda argument: f"{marker}{argument}")
    first, *others = re.split(r"(?<=\.) ", text)
    sentences = [first, *(sentence for sentence in others if marker not in sentence)]
    return _PATH_PREFIX.sub("", " ".join(sentences).replace(marker, ""))
