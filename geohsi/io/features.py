"""Reading features from a vector file, a GeoDataFrame or a CSV."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyproj import CRS

from ..core.errors import Argument, GeohsiError, wrap_read_errors
from .files import File
from .formats.csv_table import get_point_coordinates, read_csv_features
from .formats.summary_rows import find_summary_rows
from .formats.vector import read_vector

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".psv")


@dataclass(frozen=True)
class FeatureTable:
    """The features of one source, in their own CRS.

    Attributes
    ----------
    features
        The attributes and geometries. The index of a CSV holds line numbers.
    name
        What messages call the source.
    is_csv
        Whether the attributes are untyped text, in which ``NA`` may mean a missing value.
    default_decimal
        The decimal mark to assume where a column of text fits both.
    """

    features: "GeoDataFrame"
    name: str
    is_csv: bool = False
    default_decimal: str | None = None

    @cached_property
    def attributes(self) -> pd.DataFrame:
        """All columns but the geometry, indexed by line number or by row number from 1."""
        attributes = pd.DataFrame(self.features.drop(columns=self.features.geometry.name))
        if self.is_csv:
            return attributes
        return attributes.set_axis(pd.RangeIndex(1, len(attributes) + 1, name="row"))

    def drop_summary_rows(self) -> "FeatureTable":
        """Return the table without summary rows, which a converted spreadsheet of points keeps."""
        if self.is_csv:  # already dropped, before the coordinates were checked
            return self
        if not self.features.geom_type.dropna().eq("Point").all():
            return self
        points = get_point_coordinates(self.features.geometry)
        is_summary = find_summary_rows(self.attributes, points, self.name)
        return FeatureTable(self.features[~is_summary], self.name)


@dataclass(frozen=True)
class FeatureReader:
    """Reads features with the options of `open_labels` that have the same names."""

    layer: str | None = None
    crs: Any = None
    coordinates: Sequence[str] | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"

    def read_text(self, source: Any) -> str | None:
        """Return the contents of `source` if it is a text file, and otherwise None."""
        if not isinstance(source, str | os.PathLike):
            return None
        file = File.from_path(source)
        if file.suffix not in TEXT_SUFFIXES:
            return None
        with file.open() as stream, wrap_read_errors(file, LookupError):
            try:
                return io.TextIOWrapper(io.BytesIO(stream.read()), self.encoding).read()
            except UnicodeError as error:
                raise GeohsiError(
                    f"{file} is not {self.encoding.removesuffix('-sig')} text. Save it as UTF-8, "
                    "or pass ",
                    Argument("encoding"),
                    ", such as 'cp1252' or 'utf-16'.",
                ) from error

    def read_table(self, source: Any, text: str | None, *, keep_keys: bool = False) -> FeatureTable:
        """Read the features of one source.

        Parameters
        ----------
        source
            A path, a URL or a GeoDataFrame.
        text
            The contents of `source`, if it is a text file.
        keep_keys
            Keep a vector file's primary key as the index, and a CSV's x and y as attributes.
        """
        with wrap_read_errors(f"The CRS {self.crs!r}", RuntimeError):
            crs = CRS.from_user_input(self.crs) if self.crs else None
        if text is None:
            features, name = read_vector(source, self.layer, key_as_index=keep_keys)
            if crs:
                features = features.set_crs(crs, allow_override=True)
            return FeatureTable(features, name)
        name = str(File.from_path(source))
        features = read_csv_features(
            text,
            name,
            coordinates=self.coordinates,
            decimal=self.decimal,
            crs=crs,
            keep_coordinates=keep_keys,
        )
        default_decimal = features.attrs.pop("decimal")
        return FeatureTable(features, name, is_csv=True, default_decimal=default_decimal)
