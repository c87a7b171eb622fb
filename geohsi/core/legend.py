"""The classes of a label array or map: their codes, names and colours."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from .colors import assign_colors
from .errors import Argument, GeohsiError, GeohsiWarning, build_argument_error, format_list

MAX_CLASS_COUNT = 1000
_MAX_CODE = 2**32 - 2  # the largest uint32 is reserved for nodata
_MAX_SNAPSHOT_BYTES = 2**25
_HEX_COLOR = re.compile(r"#[0-9a-fA-F]{6}")
_ATTRS_BY_COORDINATE = {
    "label": "class_codes",
    "class_name": "class_names",
    "class_color": "class_colors",
}
_BAND_SYNONYMS = {
    "coastalblue": "coastal",
    "rededge1": "rededge",
    "swir1": "swir16",
    "swir2": "swir22",
}

Colors = Mapping[Any, Any] | Sequence[Any] | None


@dataclass(frozen=True)
class Legend:
    """The classes of a label array, a map or a model.

    Attributes
    ----------
    codes
        The class codes, in increasing order.
    names
        The name of each class, or None if no class has one.
    colors
        The colour of each class, as ``#rrggbb``.
    """

    codes: tuple[int, ...]
    names: tuple[str, ...] | None
    colors: tuple[str, ...]

    @classmethod
    def from_codes(
        cls,
        codes: Iterable[Any],
        names: Mapping[int, str] | None = None,
        colors: Mapping[int, str] | None = None,
    ) -> Self:
        """Return the legend of `codes`. `names` and `colors` are by code, and may be incomplete."""
        sorted_codes = tuple(sorted({int(code) for code in codes}))
        names_by_code = {code: (names or {}).get(code) for code in sorted_codes}
        colors_by_code = assign_colors(names_by_code, colors or {})
        all_names = None
        if any(names_by_code.values()):
            all_names = tuple(name or str(code) for code, name in names_by_code.items())
        return cls(sorted_codes, all_names, tuple(colors_by_code[code] for code in sorted_codes))

    @classmethod
    def from_attrs(cls, attrs: Mapping[Any, Any]) -> Self:
        """Return the legend in an array's attrs, which is empty if they have none."""
        codes = [int(code) for code in attrs.get("class_codes", ())]
        validate_class_codes(np.array(codes, np.float64), "The list of classes")
        names = dict(zip(codes, map(str, attrs.get("class_names", ())), strict=False))
        colors = zip(codes, map(str, attrs.get("class_colors", ())), strict=False)
        valid_colors = {code: color for code, color in colors if _HEX_COLOR.fullmatch(color)}
        return cls.from_codes(codes, names, valid_colors)

    @classmethod
    def from_coords(cls, array: xr.DataArray) -> Self:
        """Return the legend in the coordinates along an array's ``label`` dimension."""
        attrs = {
            _ATTRS_BY_COORDINATE[str(name)]: coordinate.to_numpy().tolist()
            for name, coordinate in array.coords.items()
            if name in _ATTRS_BY_COORDINATE and coordinate.dims == ("label",)
        }
        return cls.from_attrs(attrs)

    @property
    def display_names(self) -> tuple[str, ...]:
        """The display name of each class: its name, or else its code."""
        return self.names or tuple(map(str, self.codes))

    @property
    def display_names_by_code(self) -> dict[int, str]:
        """A new dictionary from codes to display names."""
        return dict(zip(self.codes, self.display_names, strict=True))

    @property
    def colors_by_code(self) -> dict[int, str]:
        """A new dictionary from codes to colours."""
        return dict(zip(self.codes, self.colors, strict=True))

    @property
    def dtype(self) -> np.dtype:
        """The smallest unsigned integer type that holds the codes and nodata."""
        max_code = max(self.codes, default=0)
        return np.min_scalar_type(max_code + 1 if 0 in self.codes else max_code)

    @property
    def nodata(self) -> int:
        """The code of unlabelled pixels: 0, or the maximum of `dtype` if 0 is a class."""
        return int(np.iinfo(self.dtype).max) if 0 in self.codes else 0

    def select_codes(self, codes: Iterable[Any]) -> Self:
        """Return the legend of exactly `codes`, with this legend's names and colours."""
        return self.from_codes(
            codes, self.display_names_by_code if self.names else None, self.colors_by_code
        )

    def with_colors(self, colors: Colors, *, allow_missing: bool = False) -> Self:
        """Return the legend with the user's colours.

        Parameters
        ----------
        colors
            matplotlib colours, as a mapping from names or codes, or a list with one for each class.
        allow_missing
            The legend may lack some of the classes in `colors`, as that of one plot does.
        """
        if colors is None:
            return self
        from matplotlib.colors import is_color_like, to_hex

        if not isinstance(colors, Mapping):
            is_list = isinstance(colors, Sized) and not isinstance(colors, str)
            if not is_list or len(colors) < len(self.codes):
                expected = (
                    f"a mapping of classes to colours, or a list of {len(self.codes)} colours"
                )
                raise build_argument_error("colors", expected, colors)
            colors = dict(zip(self.codes, colors, strict=False))

        names, colors_by_code, unknown_keys = (
            ClassNameIndex(self.display_names_by_code),
            self.colors_by_code,
            [],
        )
        for key, color in colors.items():
            if not is_color_like(color):
                raise build_argument_error("colors", "colours such as navy or #1f6fd0", color)
            code = key if key in colors_by_code else names.get_code(key)
            if code in colors_by_code:
                colors_by_code[code] = to_hex(color)
            elif isinstance(key, str) or not allow_missing:
                unknown_keys.append(key)
        if unknown_keys:
            argument = Argument("colors", subject=True)
            classes = format_list(self.display_names, 30)
            message = f" names {format_list(unknown_keys)}, but the classes are {classes}."
            if not allow_missing and len(unknown_keys) == len(colors):
                raise GeohsiError(argument, message)
            warnings.warn(GeohsiWarning(argument, message), stacklevel=3)
        return replace(self, colors=tuple(colors_by_code.values()))

    def to_attrs(self) -> dict[str, Any]:
        """Return the legend as the attrs of an array of codes."""
        names = {"class_names": list(self.names)} if self.names else {}
        return {"class_codes": list(self.codes), **names, "class_colors": list(self.colors)}

    def to_coords(self) -> dict[str, Any]:
        """Return the legend as coordinates along a ``label`` dimension.

        Attrs would survive a reduction over that dimension, whose result is not a class map.
        """
        names = {"class_name": ("label", list(self.names))} if self.names else {}
        return {"label": list(self.codes), **names, "class_color": ("label", list(self.colors))}

    def build_array(
        self, codes: Any, dims: Iterable[Any], coords: Mapping[Any, Any]
    ) -> xr.DataArray:
        """Return `codes`, which must have this legend's dtype and nodata, as a DataArray."""
        attrs = self.to_attrs() | {"nodata": self.nodata}
        array = xr.DataArray(codes, coords, tuple(dims), name="classes", attrs=attrs)
        array.attrs["class_codes"] = _TrackedClassCodes(self.codes, _take_snapshot(array))
        array.encoding["dtype"] = self.dtype  # see `is_derived`
        return array

    def encode_values(self, values: Any) -> Any:
        """Cast `values` to this legend's dtype, with nodata for NaN. A Dask array stays lazy."""
        if isinstance(values, da.Array):
            return values.map_blocks(
                self.encode_values, meta=np.empty((0,) * values.ndim, self.dtype)
            )
        codes = np.nan_to_num(values, nan=self.nodata)
        is_known = np.isin(codes, (*self.codes, self.nodata))
        if not is_known.all():
            raise GeohsiError(
                f"The map holds {format_list(np.unique(codes[~is_known]))}, but its legend has the "
                f"codes {format_list(self.codes, 20)}. Name all of its classes with "
                "geohsi.with_legend."
            )
        return codes.astype(self.dtype)


class _TrackedClassCodes(list[int]):
    """The attribute "class_codes", with a reference to the array that it was created for.

    Only attrs pass through xarray's arithmetic. As a list, this one is saved like any other.
    """

    def __init__(self, codes: Iterable[int], original: xr.DataArray | None = None) -> None:
        super().__init__(codes)
        self.original = original

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TrackedClassCodes":
        return _TrackedClassCodes(self, self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _take_snapshot(array: xr.DataArray) -> xr.DataArray:
    """Return the codes without attrs; a copy unless they are large, to reveal in-place changes."""
    codes = array.data
    if isinstance(codes, np.ndarray) and codes.nbytes <= _MAX_SNAPSHOT_BYTES:
        codes = codes.copy()
    return array.drop_attrs(deep=False).copy(deep=False, data=codes)


def get_original_codes(array: xr.DataArray) -> xr.DataArray | None:
    """Return the codes that the array's legend was created for, if that was in this process."""
    return getattr(array.attrs.get("class_codes"), "original", None)


def is_derived(array: xr.DataArray) -> bool:
    """Return whether the array has a legend only because it was computed from an array with one.

    xarray keeps attrs through arithmetic and masking, but drops the encoding. The encoding survives
    only operations that preserve values, such as slicing and loading, and file readers set it.
    """
    return "class_codes" in array.attrs and "dtype" not in array.encoding


def drop_inherited_legend(array: xr.DataArray) -> xr.DataArray:
    """Return the array without a legend and nodata that it inherited through a computation."""
    if not is_derived(array):
        return array
    stale_keys = set(_ATTRS_BY_COORDINATE.values())
    nodata = array.attrs.get("nodata", 0)
    is_representable = np.can_cast(np.min_scalar_type(nodata), array.dtype)
    if nodata == Legend.from_attrs(array.attrs).nodata or not is_representable:
        stale_keys.add("nodata")
    attrs = {key: value for key, value in array.attrs.items() if key not in stale_keys}
    return array.drop_attrs(deep=False).assign_attrs(attrs)


def get_label_mask(labels: xr.DataArray) -> np.ndarray:
    """Return the mask of the pixels that have a class."""
    return has_class(labels.to_numpy(), get_label_nodata(labels))


def has_class(values: np.ndarray, nodata: float) -> np.ndarray:
    """Return the mask of the `values` that are finite and not `nodata`."""
    if values.dtype.kind == "f":
        return np.isfinite(values) & (values != nodata)
    return values != nodata


def get_label_nodata(labels: xr.DataArray) -> float:
    """Return the declared nodata of `labels`. The default is 0, or NaN if 0 is a class."""
    nodata = labels.rio.nodata
    if nodata is None or np.isnan(nodata):
        return np.nan if 0 in labels.attrs.get("class_codes", ()) else 0
    return nodata


def validate_class_codes(values: np.ndarray, name: str) -> np.ndarray:
    """Return the sorted distinct `values` as int64, after checking that they are valid codes.

    `name` is what error messages call their source.
    """
    codes = np.unique(values)
    if len(non_integers := codes[codes != codes.round()]):
        raise GeohsiError(
            f"{name} holds continuous values ({format_list(non_integers, 3)}), not class codes."
        )
    if len(codes) > MAX_CLASS_COUNT:
        raise GeohsiError(
            f"{name} has {len(codes):,} distinct values; the limit is {MAX_CLASS_COUNT:,} classes."
        )
    if len(out_of_range := codes[(codes < 0) | (codes > _MAX_CODE)].astype(np.int64)):
        raise GeohsiError(
            f"{name} holds the code {out_of_range[0]}; codes must be from 0 to {_MAX_CODE:,}. "
            "If it marks unlabelled pixels, open the labels with ",
            Argument("unlabelled", [0, int(out_of_range[0])]),
            ".",
        )
    return codes.astype(np.int64)


class ClassNameIndex:
    """A lookup from class names to codes that ignores case and spacing.

    Parameters
    ----------
    names
        A mapping from codes to names, or names that are numbered from 1.

    Attributes
    ----------
    names_by_code : dict
        The names as they were given, by code.
    """

    def __init__(self, names: Mapping[int, Any] | Iterable[Any] = ()) -> None:
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names, 1)
        self.names_by_code = {code: str(name) for code, name in pairs}
        self._codes = {
            normalize_class_name(title): code for code, title in self.names_by_code.items()
        }

    @classmethod
    def from_spellings(cls, spellings: Iterable[str]) -> Self:
        """Number the distinct non-empty names in sorted order, each under its first spelling."""
        names: dict[str, str] = {}
        for spelling in sorted(filter(None, spellings)):
            names.setdefault(normalize_class_name(spelling), spelling)
        return cls(names.values())

    def __contains__(self, name: Any) -> bool:
        return normalize_class_name(name) in self._codes

    def get_code(self, name: Any, default: int = -1) -> int:
        """Return the code of `name`, or `default`."""
        return self._codes.get(normalize_class_name(name), default)

    def find_missing(self, names: Iterable[Any]) -> list[Any]:
        """Return those of `names` that have no code."""
        return [name for name in names if name not in self]

    def add_name(self, name: str, code: int = 1) -> int:
        """Return the code of `name`. A new name gets `code`, or a higher one if that is used."""
        if name not in self:
            if code in self.names_by_code:
                code = max(self.names_by_code) + 1
            self.names_by_code[code] = name
            self._codes[normalize_class_name(name)] = code
        return self.get_code(name)


def normalize_class_name(name: str) -> str:
    """Normalise a class name's case, whitespace and underscores, for comparison."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


def normalize_band_name(name: str) -> str:
    """Normalise a band name's case, punctuation, leading zero and synonyms, for comparison."""
    key = re.sub(r"[\W_]", "", normalize_class_name(name))
    key = re.sub(r"(?<=b)0(?=\d)", "", key)
    return _BAND_SYNONYMS.get(key, key)


def format_hex_color(red: int, green: int, blue: int) -> str:
    """Format channels from 0 to 255 as ``#rrggbb``."""
    return f"#{red:02x}{green:02x}{blue:02x}"
