"""Reading STAC items: which assets are bands and masks, and how the bands are calibrated."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list, wrap_read_errors
from .acquisition import Acquisition
from .band_files import BandFile, Product, build_acquisitions
from .files import File
from .formats.gdal import read_gdal
from .formats.units import convert_to_nanometres, get_height_unit_metres
from .options import ReadOptions
from .raster import Raster
from .readers import list_readers, read_products
from .sensor_table import (
    SENTINEL2,
    Band,
    MaskRule,
    Sensor,
    identify_sensor,
    is_auxiliary_name,
    is_cloud_name,
    is_quality_name,
    list_mask_rules,
    parse_resolution,
    strip_variant,
)
from .sensors import sentinel2
from .sources import Sources
from .stac_items import LocatedItem, load_items

_IMAGE_FORMAT = re.compile(r"tiff?|jp2")
_BASELINE = re.compile(r"\d\d?\.\d\d?")
_AUXILIARY_ROLES = {"metadata", "clear", "saturation", "temperature"}
_WAVELENGTH_TOLERANCE_NM = 20
_OFFSET_SAMPLE_SIDE = 256


@dataclass(frozen=True)
class _AssetBand:
    """One band of an image asset, with what the item states about it."""

    key: str
    file: File
    index: int
    band_count: int
    is_listed: bool  # whether the asset lists its bands, so that `band_count` is certain
    is_jpeg2000: bool
    roles: tuple[str, ...]
    name: str | None
    common_name: str | None
    wavelength: float | None  # in nanometres
    resolution: float  # 0 if not stated, which catalogues do for the native one
    scale: float | None
    offset: float | None
    nodata: float | None
    unit: str | None

    @property
    def is_spectral(self) -> bool:
        return bool(self.common_name or self.wavelength)

    @property
    def is_auxiliary(self) -> bool:
        names = [self.key, *self.roles]
        if self.band_count == 1:
            names.append(self.common_name or "")
        return any(map(is_auxiliary_name, names)) or not _AUXILIARY_ROLES.isdisjoint(self.roles)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Among the assets that hold the same band, that of the lowest rank is read."""
        return self.band_count > 1, self.is_jpeg2000, self.resolution

    def to_band_file(self, band: Band) -> BandFile:
        return BandFile(band, self.file, self.index, self.scale, self.offset, self.nodata)


@dataclass(frozen=True)
class _ParsedItem:
    """An item with all bands of its images, and those that are in its sensor's table."""

    located: LocatedItem
    asset_bands: list[_AssetBand]
    sensor: Sensor | None
    sensor_bands: dict[Band, _AssetBand]

    @property
    def date(self) -> np.datetime64:
        return self.located.time.astype("datetime64[D]")

    @property
    def is_calibrated(self) -> bool:
        """Whether the item and the table determine the calibration, without any other file."""
        if self.sensor is SENTINEL2:
            bands = self.sensor_bands.values()
            return all(_find_sentinel2_offset(self.located, band) is not None for band in bands)
        return bool(self.sensor_bands)


def read_items(source: Any, options: ReadOptions) -> tuple[Sources, list[Acquisition]]:
    """Return the sources that are not STAC items, and an acquisition for each item.

    An item that the sensor table does not calibrate is read as its product's files, if a reader
    knows their names.
    """
    located_items, other_sources = load_items(source)
    items = [_parse_item(located) for located in located_items]

    item_by_file = {
        file: item
        for item in items
        if not item.is_calibrated
        for file in item.located.files.values()
    }
    acquisitions = []
    for acquisition in read_products(list(item_by_file), options, list_readers()):
        item = next(item_by_file[file] for file in acquisition.files if file in item_by_file)
        date = item.date if acquisition.date is None else acquisition.date
        acquisitions.append(replace(acquisition, date=date))
    read_files = {file for acquisition in acquisitions for file in acquisition.files}
    items = [item for item in items if read_files.isdisjoint(item.located.files.values())]

    unknown_offset = [i for i in items if i.sensor is SENTINEL2 and not i.is_calibrated]
    if unknown_offset:
        sentinel2.check_unknown_offset(
            np.array([item.date for item in unknown_offset]),
            options,
            f"the STAC item {unknown_offset[0].located.item.id}",
            "Add the property s2:processing_baseline.",
        )
    products = [_describe_product(item, options) for item in items]
    return other_sources, acquisitions + build_acquisitions(products, options)


def read_heights(located: LocatedItem) -> list[Raster]:
    """Return a raster in metres for each band of an item's data assets."""
    item = _parse_item(located)
    rasters = []
    for asset_band in _list_data_bands(item):
        raster = read_gdal(asset_band.file).select_bands([asset_band.index])
        stated = {
            "gain": asset_band.scale,
            "offset": asset_band.offset,
            "nodata": asset_band.nodata,
        }
        if asset_band.unit:
            stated["metres_per_unit"] = get_height_unit_metres(asset_band.unit)
        fields: dict[str, Any] = {k: value for k, value in stated.items() if value is not None}
        rasters.append(replace(raster, **fields).convert_to_metres())
    return rasters


def _parse_item(located: LocatedItem) -> _ParsedItem:
    item = located.item
    asset_bands = []
    with wrap_read_errors(located.name, LookupError, TypeError, AttributeError):
        for key, asset in item.assets.items():
            if _IMAGE_FORMAT.search(f"{asset.media_type} {located.files[key].suffix}"):
                asset_bands += _parse_asset(located, key)

    identifiers = [item.id, item.collection_id, *item.properties, *item.assets]
    identifiers += [item.properties.get(key) for key in ("platform", "constellation")]
    identifiers += [asset_band.file.name for asset_band in asset_bands]
    sensor = identify_sensor(str(identifier) for identifier in identifiers if identifier)
    if sensor is None or not sensor.bands:
        return _ParsedItem(located, asset_bands, sensor, {})

    best: dict[Band, _AssetBand] = {}
    for asset_band in sorted(asset_bands, key=lambda asset_band: asset_band.rank):
        if not asset_band.is_auxiliary and (band := _match_band(sensor, asset_band)):
            best.setdefault(band, asset_band)
    sensor_bands = {band: best[band] for band in sensor.bands if band in best}
    # Without any of its sensor's bands, the item is a derived product, such as an index.
    return _ParsedItem(located, asset_bands, sensor if sensor_bands else None, sensor_bands)


def _parse_asset(located: LocatedItem, key: str) -> list[_AssetBand]:
    """Return an asset's bands. One that lists none is taken to have one, until it is opened."""
    from pystac.extensions.eo import AssetEOExtension
    from pystac.extensions.raster import AssetRasterExtension

    asset = located.item.assets[key]
    # STAC 1.0 has a list for each extension. STAC 1.1, which pystac does not model, has one list.
    band_lists = [
        [band.to_dict() for band in AssetEOExtension(asset).bands or ()],
        [band.to_dict() for band in AssetRasterExtension(asset).bands or ()],
        asset.extra_fields.get("bands", []),
    ]
    entries = [
        eo_band | raster_band | band
        for eo_band, raster_band, band in zip_longest(*band_lists, fillvalue={})
    ]
    if entries:
        return _build_asset_bands(located, key, entries)
    return [replace(_build_asset_bands(located, key, [{}])[0], is_listed=False)]


def _build_asset_bands(
    located: LocatedItem, key: str, entries: Sequence[Mapping[str, Any]]
) -> list[_AssetBand]:
    """Return a band for each entry. It inherits its asset's fields, and those its item's."""
    from pystac.extensions.eo import Band as EOBand
    from pystac.extensions.raster import RasterBand

    asset, file = located.item.assets[key], located.files[key]
    inherited = _strip_prefixes(located.item.properties) | _strip_prefixes(asset.extra_fields)
    asset_bands = []
    for index, entry in enumerate(entries):
        fields = inherited | _strip_prefixes(entry)
        spectral, storage = EOBand(fields), RasterBand(fields)
        # The extension prescribes micrometres, but some catalogues give nanometres.
        centre = convert_to_nanometres(
            [spectral.center_wavelength] if spectral.center_wavelength else None
        )
        asset_band = _AssetBand(
            key,
            file,
            index,
            band_count=len(entries),
            is_listed=True,
            is_jpeg2000="jp2" in f"{asset.media_type} {file.suffix}",
            roles=tuple(asset.roles or ()),
            name=entry.get("name"),
            common_name=spectral.common_name,
            wavelength=None if centre is None else centre.item(),
            resolution=_get_resolution(key, asset.extra_fields, storage.spatial_resolution),
            scale=storage.scale,
            offset=storage.offset,
            nodata=None if storage.nodata is None else float(storage.nodata),
            unit=storage.unit,
        )
        asset_bands.append(asset_band)
    return asset_bands


def _strip_prefixes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` under the names that they have within STAC 1.0's band objects."""
    return {re.sub(r"^(eo|raster):", "", name): value for name, value in fields.items()}


def _get_resolution(key: str, asset_fields: Mapping[str, Any], stated: float | None) -> float:
    if transform := asset_fields.get("proj:transform"):
        return abs(transform[0])
    return stated or parse_resolution(key) or asset_fields.get("gsd") or 0


def _match_band(sensor: Sensor, asset_band: _AssetBand) -> Band | None:
    """Return the sensor's band by the most specific thing that the item states about it."""
    names = [asset_band.name]
    if asset_band.band_count == 1:
        names.insert(0, asset_band.key)
    # Catalogues give this common name to three or four of Sentinel-2's bands.
    if asset_band.common_name != "rededge":
        names.append(asset_band.common_name)
    for name in names:
        if name and (band := sensor.find_band(name)):
            return band
    if asset_band.wavelength is None:
        return None
    distances = np.abs([(band.wavelength or 0) - asset_band.wavelength for band in sensor.bands])
    return sensor.bands[distances.argmin()] if distances.min() <= _WAVELENGTH_TOLERANCE_NM else None


def _describe_product(item: _ParsedItem, options: ReadOptions) -> Product:
    mask_rule, mask_file = _find_mask(item, options)
    if item.sensor is SENTINEL2:
        band_files = _calibrate_sentinel2(item, options)
    elif item.sensor_bands:
        band_files = [source.to_band_file(band) for band, source in item.sensor_bands.items()]
    else:
        band_files = _name_bands(_list_data_bands(item, mask_file))
    return Product(
        item.located.name, item.date, item.sensor, band_files, mask_file, mask_rule=mask_rule
    )


def _find_mask(item: _ParsedItem, options: ReadOptions) -> tuple[MaskRule | None, File | None]:
    """Return the rule and the file of the item's cloud mask, at its finest resolution."""
    assets = [asset_band for asset_band in item.asset_bands if asset_band.index == 0]
    assets.sort(key=lambda asset: (asset.key != options.cloud, asset.is_jpeg2000, asset.resolution))
    for rule in [options.mask_rule] if options.mask_rule else list_mask_rules(item.sensor):
        for asset in assets:
            names = asset.key, asset.name or "", asset.file.name
            if rule.role in asset.roles or any(map(rule.matches, names)):
                return rule, asset.file
    if not options.cloud and not (item.sensor and item.sensor.mask):
        _report_unknown_masks(item, assets)
    return None, None


def _report_unknown_masks(item: _ParsedItem, assets: Sequence[_AssetBand]) -> None:
    """Refuse an item with a cloud mask of unknown codes, and warn of other quality layers."""
    for asset in assets:
        if any(map(is_cloud_name, (asset.key, *asset.roles))):
            raise GeohsiError(
                f"{item.located.name} has a cloud mask whose clear values are unknown. Pass ",
                Argument("cloud", asset.key),
                " and those values as ",
                Argument("clear"),
                ", or remove that asset.",
            )
    keys = [asset.key for asset in assets if any(map(is_quality_name, (asset.key, *asset.roles)))]
    if keys:
        message = GeohsiWarning(
            f"The STAC items have the quality layers {format_list(keys)}, whose codes are "
            "unknown, so clouds count as clear. To apply one, pass ",
            Argument("cloud"),
            " and ",
            Argument("clear"),
            ".",
        )
        warnings.warn(message, stacklevel=2)


def _list_data_bands(item: _ParsedItem, mask_file: File | None = None) -> list[_AssetBand]:
    """Return the bands of an item of an unknown sensor, each from its best asset."""
    candidates = [b for b in item.asset_bands if not b.is_auxiliary and b.file != mask_file]
    # If the item marks any asset as spectral, the unmarked ones are something else.
    spectral_keys = {band.key for band in candidates if band.is_spectral}
    if spectral_keys:
        candidates = [band for band in candidates if band.key in spectral_keys]
    if not candidates:
        keys = format_list(item.located.files, 20)
        raise GeohsiError(f"{item.located.name} has no image among its assets: {keys}.")

    best: dict[tuple[Any, ...], _AssetBand] = {}
    for candidate in candidates:
        for band in [candidate] if candidate.is_listed else _read_bands(candidate, item):
            identity: tuple[Any, ...] = (strip_variant(band.key), band.index)
            if band.name and band.is_spectral:
                identity = (band.name, band.common_name, band.wavelength)
            if identity not in best or band.rank < best[identity].rank:
                best[identity] = band
    return list(best.values())


def _read_bands(asset_band: _AssetBand, item: _ParsedItem) -> list[_AssetBand]:
    """Return the bands of an asset that lists none, from its header and the item's own list."""
    raster = read_gdal(asset_band.file)
    if raster.band_count == 1:
        return [asset_band]
    properties = item.located.item.properties
    entries = properties.get("bands") or properties.get("eo:bands") or []
    if len(entries) != raster.band_count:
        entries = [{"name": name} for name in raster.band_names or [None] * raster.band_count]
    with wrap_read_errors(item.located.name, TypeError, AttributeError):
        return _build_asset_bands(item.located, asset_band.key, entries)


def _name_bands(asset_bands: Sequence[_AssetBand]) -> list[BandFile]:
    """Give each band its common name if that is unique, and otherwise the item's name for it."""
    common_counts = Counter(band.common_name for band in asset_bands)
    name_counts = Counter(band.name for band in asset_bands)
    band_files = []
    for band in asset_bands:
        if band.band_count == 1:
            item_name = band.key
        elif band.name and name_counts[band.name] == 1:
            item_name = band.name
        else:
            item_name = f"{band.key}{band.index + 1}"

        name = item_name
        if band.common_name and common_counts[band.common_name] == 1:
            name = band.common_name
        if name == "nir08" and "nir" not in common_counts:
            name = "nir"
        aliases = tuple(alias for alias in (item_name, band.name, band.common_name) if alias)
        band_files.append(band.to_band_file(Band(name, band.wavelength, aliases)))
    return band_files


def _find_sentinel2_offset(located: LocatedItem, asset_band: _AssetBand) -> float | None:
    """Return the offset that the item states for a band, or None if it states none."""
    # Earth Search removes the offset from its GeoTIFFs only, and still lists it for them.
    if _get_offset_removed(located) and not asset_band.is_jpeg2000:
        return 0.0
    if asset_band.offset is not None:
        return asset_band.offset
    baseline = sentinel2.parse_baseline(f"{asset_band.file}/{located.item.id}")
    for key in sentinel2.BASELINE_PROPERTIES:
        if _BASELINE.fullmatch(str(located.item.properties.get(key))):
            baseline = float(located.item.properties[key])
            break
    if baseline is None and asset_band.scale is not None:
        return 0.0  # the raster extension's default
    return sentinel2.get_baseline_offset(baseline)


def _get_offset_removed(located: LocatedItem) -> bool | None:
    """Return Earth Search's flag, or None for an item without it."""
    for key in sentinel2.OFFSET_REMOVED_PROPERTIES:
        if key in located.item.properties:
            return located.item.properties[key]
    return None


def _calibrate_sentinel2(item: _ParsedItem, options: ReadOptions) -> list[BandFile]:
    band_files = []
    for band, asset_band in item.sensor_bands.items():
        offset = _find_sentinel2_offset(item.located, asset_band)
        band_files.append(replace(asset_band.to_band_file(band), offset=offset or 0.0))

    is_flag_suspect = _get_offset_removed(item.located) is False and options.offset is None
    if is_flag_suspect and any(entry.offset for entry in band_files):
        visible = [entry for entry in band_files if entry.band.name in ("blue", "green", "red")]
        if sentinel2.is_too_dark_for_offset(_read_overview((visible or band_files)[0])):
            return [replace(entry, offset=0.0) for entry in band_files]
    return band_files


def _read_overview(band_file: BandFile) -> np.ndarray:
    with band_file.file.open_dataset() as dataset:
        shape = tuple(min(side, _OFFSET_SAMPLE_SIDE) for side in dataset.shape)
        return dataset.read(band_file.index + 1, out_shape=shape)
