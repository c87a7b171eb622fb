"""Loading STAC items from pystac objects, dictionaries and files, and locating their assets."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import numpy as np
import pandas as pd

from ..core.errors import GeohsiError, GeohsiWarning, is_url, wrap_read_errors
from .files import File
from .formats.detection import Source
from .readers import list_readers
from .sources import SourceEntry, Sources, to_source_list

if TYPE_CHECKING:
    import pystac

Json = Mapping[str, Any]

_JSON_SUFFIXES = (".json", ".geojson")


@dataclass(frozen=True)
class LocatedItem:
    """A STAC item, and the file of each of its assets by key."""

    item: "pystac.Item"
    files: dict[str, File]

    @property
    def name(self) -> str:
        """Its name in messages."""
        return f"The STAC item {self.item.id}"

    @property
    def time(self) -> np.datetime64:
        """Its time in UTC, or the start of its period."""
        time = self.item.datetime or self.item.properties["start_datetime"]
        return pd.to_datetime(time, utc=True).to_datetime64()


@dataclass(frozen=True)
class _Page:
    """The items of one document, its other fields, and its file if it has one."""

    items: Sequence["pystac.Item"]
    fields: Json
    file: File | None = None


def load_items(source: Any) -> tuple[list[LocatedItem], Sources]:
    """Split what the user named into STAC items, in order of time, and all other sources."""
    pages, others = [], []
    for entry in to_source_list(source):
        page = None if isinstance(entry, Source) else _load_object(entry)
        if page is None:
            others.append(entry)
        else:
            pages.append(page)

    sources = Sources.from_argument(others) if others else Sources([])
    image_directories = {f.directory for f in sources.files if f.suffix not in _JSON_SUFFIXES}
    remaining = []
    for entry in sources.entries:
        file_pages = _load_files(entry, image_directories)
        pages += file_pages
        if not file_pages:
            remaining.append(entry)

    _warn_of_missing_pages(pages)
    locator = _AssetLocator()
    items = [locator.locate_item(item, page.file) for page in pages for item in page.items]
    items.sort(key=lambda located: located.time)
    return items, Sources(remaining)


def _load_object(source: Any) -> _Page | None:
    """Return the items in a pystac object or a dictionary, or None for any other type."""
    import pystac

    if isinstance(source, pystac.Item):
        return _Page([source], {})
    if isinstance(source, pystac.ItemCollection):
        return _check_not_empty(_Page(source.items, source.extra_fields), "The ItemCollection")
    if not isinstance(source, dict):
        return None
    if not _holds_items(source):
        raise GeohsiError("The dictionary is no STAC item or item collection.")
    return _parse_page(source, None)


def _load_files(entry: SourceEntry, image_directories: set[str]) -> list[_Page]:
    """Return the STAC documents in a path or glob, unless they lie beside named images."""
    if entry.is_container or not entry.files:
        return []
    if any(f.suffix not in _JSON_SUFFIXES or f.directory in image_directories for f in entry.files):
        return []
    documents = {file: _read_json(file) for file in entry.files}
    pages = [_parse_page(doc, file) for file, doc in documents.items() if _holds_items(doc)]
    is_product_metadata = any(
        reader.matches(file) for reader in list_readers() for file in entry.files
    )
    if not (pages or image_directories or is_product_metadata):
        raise GeohsiError(
            f"{entry.files[0]} holds no imagery, and is no STAC item or item collection."
        )
    return pages


def _read_json(file: File) -> Any:
    with file.open() as stream, wrap_read_errors(file, RecursionError):
        return json.load(stream)


def _list_features(document: Any) -> Any:
    return document.get("features", [document]) if isinstance(document, dict) else document


def _holds_items(document: Any) -> bool:
    features = _list_features(document)
    return isinstance(features, list) and all(
        isinstance(feature, dict) and {"assets", "properties"} <= feature.keys()
        for feature in features
    )


def _parse_page(document: Any, file: File | None) -> _Page:
    import pystac

    items = []
    faults = pystac.STACError, pystac.STACTypeError, LookupError, TypeError, AttributeError
    for feature in _list_features(document):
        # Items that are written by hand often lack the fields that nothing here needs.
        feature = {"type": "Feature", "stac_version": "1.0.0", "id": "without an id", **feature}
        with wrap_read_errors(f"The STAC item {feature['id']}", *faults):
            properties = feature["properties"]
            time = properties.get("datetime") or properties["start_datetime"]
            items.append(
                pystac.Item.from_dict(feature | {"properties": properties | {"datetime": time}})
            )
    is_collection = isinstance(document, dict) and "features" in document
    page = _Page(items, document if is_collection else {}, file)
    return _check_not_empty(page, file or "The dictionary")


def _check_not_empty(page: _Page, name: object) -> _Page:
    if not page.items:
        raise GeohsiError(f"{name} holds no STAC item.")
    return page


def _warn_of_missing_pages(pages: Sequence[_Page]) -> None:
    """Warn if `pages` are only a part of a search's result.

    Earth Search links to a next page even from the last, so a count takes precedence over links.
    """
    item_count = sum(len(page.items) for page in pages)
    matched_counts = [
        page.fields.get("numberMatched") or (page.fields.get("context") or {}).get("matched") or 0
        for page in pages
    ]
    if any(matched_counts):
        is_partial = item_count < max(matched_counts)
    else:
        is_partial = bool(pages) and all(
            any(link.get("rel") == "next" for link in page.fields.get("links", ()))
            for page in pages
        )
    if is_partial:
        warnings.warn(
            f"The {item_count} STAC item(s) are only a part of a search that matched "
            f"{max(matched_counts) or 'more'}. Pass all its pages, or pystac-client's "
            "search.item_collection().",
            GeohsiWarning,
            stacklevel=2,
        )


class _AssetLocator:
    """Resolves hrefs to files, and prefers a downloaded copy beside the item's own file."""

    def __init__(self) -> None:
        self._urls_by_directory: dict[str, dict[str, set[str]]] = {}

    def locate_item(self, item: "pystac.Item", item_file: File | None) -> LocatedItem:
        """Return `item` with its assets' files. Relative hrefs start at `item_file` or its link."""
        if item_file is None and (self_href := item.get_self_href()):
            item_file = _resolve_href(self_href, None)
        files = {}
        for key, asset in item.assets.items():
            with wrap_read_errors(
                f"The asset {key} of the STAC item {item.id}", TypeError, AttributeError
            ):
                file = _resolve_href(asset.href, item_file)
            files[key] = self._find_local_copy(file, item_file) or file
        return LocatedItem(item, files)

    def _find_local_copy(self, file: File, item_file: File | None) -> File | None:
        """Return the copy of a remote `file`, unless other items' assets have the same name."""
        if not file.is_remote or item_file is None or item_file.is_remote:
            return None
        copy = item_file.resolve_sibling(file.name)
        if not copy.exists():
            return None
        if item_file.directory not in self._urls_by_directory:
            self._urls_by_directory[item_file.directory] = _index_remote_assets(item_file)
        urls = self._urls_by_directory[item_file.directory][file.name]
        return copy if len(urls) <= 1 else None


def _index_remote_assets(item_file: File) -> dict[str, set[str]]:
    """Map each file name to the remote assets that have it, over all items beside `item_file`."""
    urls_by_name = defaultdict(set)
    for neighbour in item_file.list_siblings():
        if neighbour.suffix not in _JSON_SUFFIXES:
            continue
        # Files that are not valid items have no assets that a copy could belong to.
        with suppress(GeohsiError, LookupError, TypeError, AttributeError):
            for feature in _list_features(_read_json(neighbour)):
                for asset in feature["assets"].values():
                    if is_url(asset["href"]):
                        url = File.from_path(asset["href"])
                        urls_by_name[url.name].add(str(url))
    return urls_by_name


def _resolve_href(href: str, base: File | None) -> File:
    """Return the file at a URI. pystac writes paths unencoded, so one that exists is kept as is."""
    if href.startswith("file:"):
        return File.from_path(url2pathname(urlsplit(href).path))
    if "://" in href:
        return File.from_path(href)
    if base and base.is_remote and not Path(href).is_absolute():
        return base.resolve_sibling(unquote(href))

    def locate(path: str) -> File:
        return (
            File.from_path(path)
            if base is None or Path(path).is_absolute()
            else base.resolve_sibling(path)
        )

    if unquote(href) == href or locate(href).exists():
        return locate(href)
    return locate(unquote(href))
