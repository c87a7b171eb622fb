"""Writing points to a GeoPackage in which an analyst labels them."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.atomic import PathLike
from ..core.errors import GeohsiError, format_list
from ..io.writers.tables import create_geopackage

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

# The points are numbered rings, which leave their pixel visible. The form completes a label from
# those already typed, and hides the strata so that the map cannot influence a validation label.
_SYMBOL = """<symbol name="{name}" type="marker"><layer class="SimpleMarker"><Option type="Map">
  <Option name="name" type="QString" value="circle"/>
  <Option name="size" type="QString" value="4"/>
  <Option name="color" type="QString" value="0,0,0,0"/>
  <Option name="outline_color" type="QString" value="{color}"/>
  <Option name="outline_width" type="QString" value="0.7"/>
</Option></layer></symbol>"""
_QGIS_STYLE = f"""<qgis version="3.34" styleCategories="Symbology|Labeling|Fields|Forms"
  labelsEnabled="1">
<renderer-v2 type="RuleRenderer">
  <rules key="root">
    <rule key="unlabelled" symbol="0" label="Unlabelled"
      filter="coalesce(trim(&quot;label&quot;), '') = ''"/>
    <rule key="labelled" symbol="1" label="Labelled" filter="ELSE"/>
  </rules>
  <symbols>
    {_SYMBOL.format(name=0, color="255,0,200,255")}
    {_SYMBOL.format(name=1, color="0,220,255,255")}
  </symbols>
</renderer-v2>
<labeling type="simple"><settings>
  <text-style isExpression="1" fieldName="concat($id, ' ', &quot;label&quot;)" fontSize="9">
    <text-buffer bufferDraw="1" bufferSize="0.8" bufferColor="255,255,255,255"/>
  </text-style>
  <placement placement="0" dist="2.5"/>
</settings></labeling>
<fieldConfiguration>
  <field name="label"><editWidget type="UniqueValues"><config><Option type="Map">
    <Option name="Editable" type="bool" value="true"/>
  </Option></config></editWidget></field>
  <field name="stratum"><editWidget type="Hidden"/></field>
  <field name="stratum_area_fraction"><editWidget type="Hidden"/></field>
</fieldConfiguration>
</qgis>"""


def write_points(points: "GeoDataFrame", path: PathLike, *, overwrite: bool = False) -> None:
    """Write points as a GeoPackage to label in QGIS, atomically.

    QGIS draws each point as a numbered ring, whose colour changes once its ``label`` is filled in.
    `open_labels` reads the file again, and skips the points that have no label.

    Parameters
    ----------
    points
        From `suggest_labels`, `sample_validation_points` or `find_label_errors`, or any other
        GeoDataFrame of points. All columns are written, and ``label`` is text.
    path
        The file to write, ending in ``.gpkg``. Its layer is named after it.
    overwrite
        Whether to replace an existing file, with any labels that were typed into it.
    """
    import geopandas

    if not isinstance(points, geopandas.GeoDataFrame):
        raise GeohsiError(f"points must be a GeoDataFrame, not {type(points).__name__}.")
    if other_types := set(points.geom_type.dropna()) - {"Point"}:
        raise GeohsiError(f"points must have Point geometries, not {format_list(other_types)}.")
    features = points.reset_index(drop=True)
    labels = features.get("label", pd.Series(None, features.index, object))
    features["label"] = labels.convert_dtypes().astype("string")
    if _is_in_pixel_coordinates(features):
        # QGIS draws an image without georeferencing below the x axis.
        features.geometry = features.geometry.scale(1, -1, origin=(0, 0))
    with create_geopackage(path, overwrite=overwrite) as layer:
        layer.append(features, "Point")
        _write_default_style(layer.path)


def _is_in_pixel_coordinates(points: "GeoDataFrame") -> bool:
    """Return whether the points lie at the centres of their ``row`` and ``column``."""
    if points.crs or not {"row", "column"} <= set(points.columns):
        return False
    centres = points[["column", "row"]].apply(pd.to_numeric, errors="coerce") + 0.5
    return np.array_equal(points.geometry.get_coordinates(), centres)


def _write_default_style(path: Path) -> None:
    """Add the table from which QGIS loads the style of a GeoPackage's layer."""
    import pyogrio

    info = pyogrio.read_info(path)
    style = {
        "f_table_catalog": "",
        "f_table_schema": "",
        "f_table_name": info["layer_name"],
        "f_geometry_column": info["geometry_name"],
        "styleName": "geohsi",
        "styleQML": _QGIS_STYLE,
        "styleSLD": "",
        "useAsDefault": True,
        "description": "Points to label",
        "owner": "",
        "ui": "",
        "update_time": pd.Timestamp.now("UTC"),
    }
    pyogrio.write_dataframe(pd.DataFrame([style]), path, layer="layer_styles")
