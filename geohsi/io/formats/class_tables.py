"""Reading class names from a raster's categories or from its attribute table."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import pandas as pd
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError

from ...core.errors import wrap_read_errors
from ..files import File

# Values of GDAL's enumerations GDALRATFieldUsage and GDALRATFieldType.
_GFU_NAME, _GFU_MIN, _GFU_MIN_MAX = "2", "3", "5"
_GFT_STRING = "2"

_XML_ERRORS = (ElementTree.ParseError, LookupError, OverflowError)
_NAME_COLUMN_PATTERNS = ("class.?name", "name|label", "class|cover|desc", "")  # best first
_DRIVERS_WITHOUT_TABLES = {"GTiff", "JP2OpenJPEG", "PNG", "JPEG"}

TextColumns = dict[str, Sequence[str]]  # by column name, in lower case


def read_embedded_class_names(file: rasterio.DatasetReader, source: File) -> dict[int, str]:
    """Return the class names, by code, that are stored in the raster file itself."""
    if file.driver in _DRIVERS_WITHOUT_TABLES:
        return {}
    # rasterio does not expose categories or attribute tables, but a VRT copy lists both.
    with (
        wrap_read_errors(source, CPLE_BaseError, *_XML_ERRORS),
        rasterio.MemoryFile(ext=".vrt") as copy,
    ):
        rasterio.shutil.copy(file, copy.name, driver="VRT")
        return _parse_gdal_xml(copy.read())


def read_sidecar_class_names(raster: File, *, vat: bool) -> dict[int, str]:
    """Return the class names, by code, in a raster's sidecar files.

    GDAL's .aux.xml is read first. If `vat` is true, ESRI's value attribute table is the fallback.
    """
    names = {}
    xml_file = raster.resolve_sibling(f"{raster.name}.aux.xml")
    if xml_file.exists():
        with wrap_read_errors(xml_file, *_XML_ERRORS):
            names = _parse_gdal_xml(xml_file.read_bytes())
    dbf_file = raster.resolve_sibling(f"{raster.name}.vat.dbf")
    if not names and vat and dbf_file.exists():
        with wrap_read_errors(dbf_file, RuntimeError, OverflowError):
            names = _read_value_attribute_table(
                dbf_file, raster.resolve_sibling(f"{raster.name}.vat.cpg")
            )
    return names


def _parse_gdal_xml(contents: bytes) -> dict[int, str]:
    """Return the category names in a VRT or .aux.xml, or else those in its attribute table."""
    root = ElementTree.fromstring(_decode_text(contents))
    categories = enumerate(root.iterfind("*/CategoryNames/Category"))
    names = {code: category.text for code, category in categories if category.text}
    table = root.find("*/GDALRasterAttributeTable")
    if names or table is None:
        return names

    rows = [[cell.text or "" for cell in row] for row in table.iterfind("Row")]
    first_code, code_step = float(table.get("Row0Min", 0)), float(table.get("BinSize", 1))
    codes: Sequence[float | str] = [first_code + code_step * index for index in range(len(rows))]
    text_columns: TextColumns = {}
    for index, field in enumerate(table.iterfind("FieldDefn")):
        column, usage = field.findtext("Name", "").lower(), field.findtext("Usage")
        if usage == _GFU_MIN and column != "value":
            return {}  # the rows describe ranges of values, not classes
        if usage == _GFU_MIN_MAX or column == "value":
            codes = [row[index] for row in rows]
        elif field.findtext("Type") == _GFT_STRING:
            key = "class name" if usage == _GFU_NAME else column
            text_columns.setdefault(key, [row[index] for row in rows])
    return _select_names(codes, text_columns)


def _read_value_attribute_table(dbf_file: File, code_page_file: File) -> dict[int, str]:
    """Return the class names in ESRI's .vat.dbf, which may be remote or in an archive."""
    import pyogrio

    has_code_page = code_page_file.exists()
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.dbf")
        path.write_bytes(dbf_file.read_bytes())
        if has_code_page:
            path.with_suffix(".cpg").write_bytes(code_page_file.read_bytes())
        try:
            # Latin-1 maps each byte to one character, so the bytes can be decoded afterwards.
            table = pyogrio.read_dataframe(path, encoding=None if has_code_page else "ISO-8859-1")
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError):
            # GDAL's own message would name the temporary copy.
            raise ValueError("it is cut short or is not a DBF file.") from None

    table = table.rename(columns=str.lower)
    text_columns: TextColumns = {}
    for column, cells in table.drop(columns="value", errors="ignore").items():
        if pd.api.types.is_numeric_dtype(cells):
            continue
        texts = cells.fillna("").astype(str).tolist()
        if not has_code_page:
            texts = [_decode_text(text.encode("ISO-8859-1")) for text in texts]
        text_columns[str(column)] = texts
    return _select_names(list(table.get("value", ())), text_columns)


def _select_names(codes: Sequence[float | str], text_columns: TextColumns) -> dict[int, str]:
    """Pair `codes` with the non-empty text column whose name best suggests class names."""
    for pattern in _NAME_COLUMN_PATTERNS:
        for column, cells in text_columns.items():
            if any(cells) and re.search(pattern, column):
                pairs = zip(codes, cells, strict=False)
                return {int(float(code)): name.strip() for code, name in pairs if name.strip()}
    return {}


def _decode_text(contents: bytes) -> str:
    """Decode text that declares no encoding. GDAL writes UTF-8, and ArcMap writes cp1252."""
    try:
        return contents.decode()
    except UnicodeDecodeError:
        return contents.decode("cp1252", "replace")
