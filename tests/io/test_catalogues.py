"""STAC items, with the asset keys and fields that each catalogue uses. All assets are local."""

import json

import numpy as np
import pystac
import pytest

import geohsi
from geohsi import GeohsiError, GeohsiWarning
from geohsi.io.stac_items import load_items
from tests.helpers import make_pixels, write_tiff
from tests.io.products import (
    EXPECTED,
    IS_CLEAR,
    NIR,
    PRODUCT_TRANSFORM,
    RED,
    SCL,
    SHAPE,
    encode_reflectance,
    write_band,
)
from tests.io.test_spectrometers import write_enmap

DATE = "2024-06-01"
BASELINE = "s2:processing_baseline"
OFFSET_REMOVED = "earthsearch:boa_offset_applied"
LISTED_OFFSET = {"scale": 1e-4, "offset": -0.1}


def build_item(assets, date=DATE, **properties):
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": date,
        "properties": {"datetime": f"{date}T10:00:00Z", **properties},
        "assets": assets,
    }


def write_asset(path, values, metres=10, **fields):
    return {"href": str(write_band(path, values, metres)), "roles": ["data"], **fields}


def write_red_and_nir_item(directory, date, stored_offset, raster_band, **properties):
    """Write a Sentinel-2 item with relative hrefs, and return it as a dictionary."""
    assets = {}
    for common_name, name, values in (("red", "B04", RED), ("nir", "B08", NIR)):
        write_band(
            directory / date / f"{name}.tif", encode_reflectance(values, offset=stored_offset)
        )
        assets[name] = {
            "href": f"./{date}/{name}.tif",
            "eo:bands": [{"name": name, "common_name": common_name}],
            "raster:bands": [raster_band],
        }
    write_band(directory / date / "SCL.tif", SCL, 20)
    assets["scl"] = {"href": f"{date}/SCL.tif"}
    assets["aot"] = {"href": "missing.tif"}
    assets["visual"] = {"href": "missing.tif", "eo:bands": [{"common_name": "red"}]}
    item = build_item(assets, date, **properties)
    (directory / f"{date}.json").write_text(json.dumps(item))
    return item


def write_sentinel2_item(directory, catalogue, date=DATE):
    """Write five bands, of which the one with the index i is RED + i / 100."""
    keys, common_names, mask_key = {
        "copernicus": (
            ["B04_10m", "B05_20m", "B06_20m", "B08_10m", "B8A_20m"],
            ["red", "rededge071", "rededge075", "nir", "nir08"],
            "SCL_20m",
        ),
        "planetary_computer": (
            ["B04", "B05", "B06", "B08", "B8A"],
            ["red", "rededge", "rededge", "nir", "rededge"],
            "SCL",
        ),
        "earth_search": (
            ["red", "rededge1", "rededge2", "nir", "nir08"],
            ["red", "rededge", "rededge", "nir", "nir08"],
            "scl",
        ),
    }[catalogue]
    directory = directory / catalogue
    assets = {
        "AOT_10m": {"href": "missing.tif", "raster:scale": 1e-4},
        "TCI_10m": {"href": "missing.tif", "bands": [{"name": "B04"}, {"name": "B03"}]},
        mask_key: write_asset(directory / "SCL.tif", SCL, 20),
    }
    for index, (key, common_name) in reversed(
        list(enumerate(zip(keys, common_names, strict=True)))
    ):
        offset = 0 if catalogue == "earth_search" else -0.1
        values = encode_reflectance(RED + index / 100, offset=offset)
        assets[key] = write_asset(directory / f"{key}.tif", values)
        if catalogue == "copernicus":
            assets[key] |= {"bands": [{"eo:common_name": common_name}], "raster:offset": -0.1}
        else:
            assets[key]["eo:bands"] = [{"common_name": common_name}]
        if catalogue == "earth_search":
            assets[key]["raster:bands"] = [LISTED_OFFSET]
    properties = {
        "copernicus": {"processing:version": "05.11"},
        "planetary_computer": {BASELINE: "05.11"},
        "earth_search": {BASELINE: "05.11", OFFSET_REMOVED: True},
    }[catalogue]
    return build_item(assets, date, **properties)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_each_item_has_its_own_scale_and_offset(tmp_path, monkeypatch):
    items = [
        write_red_and_nir_item(tmp_path, "2021-06-01", 0, {"scale": 1e-4}),
        write_red_and_nir_item(tmp_path, "2022-06-01", -0.1, LISTED_OFFSET),
        write_red_and_nir_item(tmp_path, "2023-06-01", 0, LISTED_OFFSET, **{OFFSET_REMOVED: True}),
        write_red_and_nir_item(tmp_path, "2024-06-01", -0.1, {}, **{BASELINE: "05.10"}),
    ]
    objects = [pystac.Item.from_file(path) for path in sorted(tmp_path.glob("*.json"))]
    collection = {"type": "FeatureCollection", "features": items}
    (tmp_path / "all.geojson").write_text(json.dumps(collection))
    for source in (
        objects,
        pystac.ItemCollection(objects),
        tmp_path / "*.json",
        tmp_path / "all.geojson",
    ):
        cube = geohsi.open_series(source)
        assert_close(cube, [EXPECTED] * 4)
        assert list(cube.band) == ["red", "nir"]
    monkeypatch.chdir(tmp_path)
    assert_close(geohsi.open_series(collection, bands=["B8"])[:, 0], [EXPECTED[1]] * 4)
    assert_close(geohsi.open_scene(objects[1]).spectra, EXPECTED)


def test_three_catalogues_give_the_same_masked_bands(tmp_path):
    catalogues = ["copernicus", "planetary_computer", "earth_search"]
    items = [
        write_sentinel2_item(tmp_path, catalogue, f"2024-06-0{day}")
        for day, catalogue in enumerate(catalogues, 1)
    ]
    cube = geohsi.open_series(items)
    assert list(cube.band) == ["red", "rededge1", "rededge2", "nir", "nir08"]
    assert_close(cube, [[EXPECTED[0] + index / 100 for index in range(5)]] * 3)


@pytest.mark.parametrize("coarse_key", ["B04_20m", "red_20m", "red-jp2"])
def test_a_band_is_read_from_its_finest_geotiff(coarse_key, tmp_path):
    item = write_sentinel2_item(tmp_path, "earth_search")
    coarse = {"href": "missing.jp2" if "jp2" in coarse_key else "missing.tif"}
    item["assets"] = {coarse_key: coarse} | item["assets"]
    assert_close(geohsi.open_series(item, bands=["red"])[0, 0], EXPECTED[0])


def test_earth_search_keeps_the_offset_in_its_jpeg2000_assets(tmp_path):
    red = write_asset(tmp_path / "B04.jp2", encode_reflectance(RED, offset=-0.1))
    assets = {"red-jp2": red | {"raster:bands": [LISTED_OFFSET]}}
    assets["scl-jp2"] = write_asset(tmp_path / "SCL.jp2", SCL, 20)
    assert_close(geohsi.open_series(build_item(assets, **{OFFSET_REMOVED: True}))[0], EXPECTED[:1])


@pytest.mark.parametrize("stored_offset", [0, -0.1])
def test_the_pixels_overrule_a_false_earth_search_flag(stored_offset, tmp_path):
    write_red_and_nir_item(tmp_path, DATE, stored_offset, LISTED_OFFSET, **{OFFSET_REMOVED: False})
    assert_close(geohsi.open_series(tmp_path / f"{DATE}.json")[0], EXPECTED)


@pytest.mark.parametrize("open_item", [geohsi.open_series, geohsi.open_scene])
def test_an_unknown_sentinel2_offset_is_refused_until_it_is_given(open_item, tmp_path):
    write_red_and_nir_item(tmp_path, DATE, -0.1, {})
    with pytest.raises(GeohsiError, match="offset=-0.1"):
        open_item(tmp_path / f"{DATE}.json")
    result = open_item(tmp_path / f"{DATE}.json", offset=-0.1)
    assert_close(result.spectra if open_item is geohsi.open_scene else result[0], EXPECTED)


def test_a_products_name_gives_the_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    item = write_red_and_nir_item(tmp_path, DATE, -0.1, {"scale": 1e-4})
    item["id"] = "S2A_MSIL2A_20240601T100031_N0510_R122_T15STB_20240601T130000"
    assert_close(geohsi.open_series(item)[0], EXPECTED)


def test_sentinel2_nodata_and_saturated_values_are_nan(tmp_path):
    item = write_sentinel2_item(tmp_path, "planetary_computer")
    stored = encode_reflectance(RED, offset=-0.1)
    stored[0, 5:7] = 0, 65535
    item["assets"]["B04"] = write_asset(tmp_path / "red.tif", stored)
    assert geohsi.open_series(item)[0, 0, 0, 4:8].isnull().values.tolist() == [0, 1, 1, 0]


def test_cloud_chooses_the_clear_codes_and_a_missing_mask_warns(tmp_path):
    item = write_sentinel2_item(tmp_path, "copernicus")
    for cloud in ("SCL", "SCL_20m"):
        assert geohsi.open_series(item, cloud=cloud, clear=[4, 9]).notnull().all()
    assert geohsi.open_scene(item, cloud="SCL", clear=[4, 9]).spectra.notnull().all()
    with pytest.raises(GeohsiError, match="no mask called QA"):
        geohsi.open_series(item, cloud="QA", clear=0)
    del item["assets"]["SCL_20m"]
    with pytest.warns(GeohsiWarning, match="lack their cloud mask"):
        geohsi.open_series(item)


@pytest.mark.parametrize(
    ("product", "nir_key", "swir_name"),
    [("ga_ls8c", "nbart_nir", "swir22"), ("ga_s2am", "nbart_nir_1", "swir16")],
)
def test_digital_earth_australia_is_scaled_and_masked(product, nir_key, swir_name, tmp_path):
    fmask = np.where(IS_CLEAR, 1, [0, 2, 3, 4] * 11).astype("u1")
    fmask[:, -1] = 5
    layers = {"nbart_red": RED, nir_key: NIR, "nbart_swir_2": RED, "oa_solar_zenith": RED}
    assets = {
        key: write_asset(tmp_path / f"{key}.tif", encode_reflectance(values, dtype="i2"))
        for key, values in layers.items()
    }
    assets["oa_fmask"] = write_asset(tmp_path / "fmask.tif", fmask)
    assets["oa_s2cloudless_mask"] = {"href": "missing.tif"}
    cube = geohsi.open_series(build_item(assets) | {"collection": f"{product}_ard_3"})
    assert list(cube.band) == ["red", "nir", swir_name]
    assert_close(cube[0, :2], EXPECTED)


@pytest.mark.parametrize(("key", "roles"), [("Data Mask", ["data-mask"]), ("b", ["clear"])])
def test_wyvern_is_masked_by_the_first_band_of_its_data_mask(key, roles, tmp_path):
    bands = [
        {"name": f"Band_{nm}nm", "common_name": "red", "center_wavelength": nm / 1000}
        for nm in (660, 669)
    ]
    image = write_asset(tmp_path / "image.tiff", encode_reflectance(np.array([RED, NIR])))
    mask = write_asset(tmp_path / "b.tiff", np.array([IS_CLEAR, ~IS_CLEAR], "u1"), roles=roles)
    assets = {
        "Cloud optimized GeoTiff": image | {"eo:bands": bands, "raster:scale": 1e-4},
        "Pixel Quality Mask": {"href": "missing.tiff", "eo:bands": bands, "roles": ["data-mask"]},
        key: mask,
    }
    scene = geohsi.open_scene(build_item(assets))
    assert_close(scene.spectra, EXPECTED)
    assert list(scene.wavelength) == [660, 669]


@pytest.mark.parametrize(
    ("item_id", "keys", "scale", "offset", "mask_key"),
    [
        ("HLS.L30.T15STB.2024153T100031.v2.0", ["B04", "B05"], 1e-4, 0, "Fmask"),
        ("HLS.S30.T15STB.2024153T100031.v2.0", ["B04", "B8A"], 1e-4, 0, "Fmask"),
        ("LC09_L2SP_008059_20240601_02_T1", ["red", "nir08"], 2.75e-5, -0.2, "qa_pixel"),
    ],
)
def test_an_item_without_band_fields_uses_the_sensor_table(
    item_id, keys, scale, offset, mask_key, tmp_path
):
    assets = {
        key: write_asset(tmp_path / f"{key}.tif", encode_reflectance(values, scale, offset))
        for key, values in zip(keys, (RED, NIR), strict=True)
    }
    assets[mask_key] = write_asset(tmp_path / "a.tif", np.where(IS_CLEAR, 64, 8).astype("u1"))
    assets |= {"SZA": {"href": "missing.tif"}, "B10": {"href": "missing.tif"}}
    cube = geohsi.open_series(build_item(assets) | {"id": item_id})
    assert list(cube.band) == ["red", "nir"]
    assert_close(cube[0], EXPECTED)


def test_a_cloud_mask_with_unknown_codes_is_refused_until_they_are_given(tmp_path):
    assets = {
        "B15": write_asset(tmp_path / "a.tif", RED),
        "CMASK": write_asset(tmp_path / "b.tif", SCL),
    }
    with pytest.raises(GeohsiError, match="cloud='CMASK'"):
        geohsi.open_series(build_item(assets))
    assert_close(geohsi.open_series(build_item(assets), cloud="CMASK", clear=4)[0], EXPECTED[:1])
    assets["state_qa"] = assets.pop("CMASK")
    with pytest.warns(GeohsiWarning, match="quality layers state_qa"):
        assert geohsi.open_series(build_item(assets)).sizes["band"] == 1


def test_an_asset_without_a_band_list_gives_all_its_bands(tmp_path):
    values = make_pixels((12, *SHAPE))
    values[3] = -1
    asset = {"href": str(write_tiff(tmp_path / "a.tif", values, nodata=-1)), "raster:scale": 0.5}
    wavelengths = np.linspace(400, 950, 12)
    item_bands = [{"eo:center_wavelength": nm / 1000} for nm in wavelengths]
    scene = geohsi.open_scene(build_item({"image": asset}, bands=item_bands))
    assert_close(scene.spectra, np.where(values < 0, np.nan, values / 2))
    assert_close(scene.wavelength, wavelengths)


def test_no_band_of_an_unknown_sensor_is_lost_silently(tmp_path):
    placeholder = {"eo:bands": [{"name": "b1", "description": "gray"}]}
    assets = {
        key: write_asset(tmp_path / f"{key}.tif", values, **placeholder)
        for key, values in (("red", RED), ("nir", NIR))
    }
    assert_close(geohsi.open_series(build_item(assets))[0], [RED, NIR])
    with pytest.warns(GeohsiWarning, match="Only some dates have nir"):
        geohsi.open_series([build_item(assets), build_item({"red": assets["red"]}, "2024-07-01")])


def test_an_items_properties_are_defaults_for_its_assets(tmp_path):
    stored = np.where(IS_CLEAR, encode_reflectance(RED, offset=-0.2), 7).astype("u2")
    asset = write_asset(tmp_path / "red.tif", stored, **{"raster:scale": 1e-4})
    item = build_item({"red": asset}, **{"raster:scale": 5, "raster:offset": -0.2, "nodata": 7})
    assert_close(geohsi.open_series(item)[0], EXPECTED[:1])


def test_an_item_of_a_known_product_is_read_with_its_metadata_file(tmp_path):
    expected = write_enmap(tmp_path)
    assets = {path.name: {"href": str(path)} for path in tmp_path.iterdir()}
    assert_close(geohsi.open_scene(build_item(assets)).spectra, expected)


@pytest.mark.parametrize("href", ["./a%20b/red.tif", "a b/red.tif", "{uri}/a%20b/red.tif"])
def test_an_href_is_a_uri(href, tmp_path):
    write_band(tmp_path / "a b/red.tif", RED)
    item = build_item({"red": {"href": href.format(uri=tmp_path.as_uri())}})
    (tmp_path / "item.json").write_text(json.dumps(item))
    assert_close(geohsi.open_series(tmp_path / "item.json")[0, 0], RED)


def test_a_local_copy_is_used_only_if_its_name_identifies_the_asset(tmp_path):
    write_band(tmp_path / "B04.tif", RED)
    is_remote = []
    for name in ("first", "second"):
        item = build_item({"red": {"href": f"http://127.0.0.1:9/{name}/B04.tif"}})
        (tmp_path / f"{name}.json").write_text(json.dumps(item))
        (located,), _ = load_items(tmp_path / "first.json")
        is_remote.append(located.files["red"].is_remote)
    assert is_remote == [False, True]


def test_an_item_listed_beside_a_directory_of_images_is_read(tmp_path):
    item = build_item({"red": write_asset(tmp_path / "red.tif", RED)})
    (tmp_path / "item.json").write_text(json.dumps(item))
    write_band(tmp_path / "images/2024-07-01_red.tif", RED)
    assert (
        len(geohsi.open_series([tmp_path / "item.json", tmp_path / "images"], bands=["red"])) == 2
    )


@pytest.mark.parametrize("fields", [{"numberMatched": 2}, {"context": {"matched": 2}}, {}])
def test_a_partial_search_result_warns(fields, tmp_path):
    assets = {"red": write_asset(tmp_path / "red.tif", RED)}
    pages = [
        {"features": [build_item(assets, date)], "links": [{"rel": "next"}], **fields}
        for date in ("2024-06-01", "2024-07-01")
    ]
    with pytest.warns(GeohsiWarning, match="only a part of a search"):
        geohsi.open_series(pages[0])
    if not fields:
        del pages[1]["links"]
    assert len(geohsi.open_series(pages)) == 2


def test_items_of_one_collection_are_one_lidar_layer(tmp_path):
    def build_tile_item(name, heights, collection):
        path = write_tiff(tmp_path / f"{name}.tif", heights, PRODUCT_TRANSFORM, nodata=-1)
        assets = {"data": {"href": str(path), "raster:bands": [{"unit": "foot"}]}}
        assets["hillshade"] = {"href": "missing.tif"}
        return build_item(assets) | {"collection": collection}

    items = [
        build_tile_item("west", np.where(IS_CLEAR, -1, RED), "dsm"),
        build_tile_item("east", np.where(IS_CLEAR, RED, -1), "dsm"),
        build_tile_item("terrain", NIR, "dtm"),
    ]
    scene = geohsi.open_scene(write_band(tmp_path / "scene.tif", RED), lidar=items)
    assert_close(scene.lidar, np.array([RED, NIR]) * 0.3048)


def test_invalid_items_are_refused(tmp_path):
    unscaled = {"red": write_asset(tmp_path / "red.tif", encode_reflectance(RED))}
    for source, message in (
        (build_item(unscaled), "integers and no scale"),
        (build_item({}), "no image among its assets"),
        (build_item({"red": {}}), f"STAC item {DATE} cannot be read"),
        (build_item(unscaled) | {"properties": {}}, f"STAC item {DATE} cannot be read"),
        ({"type": "Catalog"}, "no STAC item"),
        ({"features": []}, "no STAC item"),
    ):
        with pytest.raises(GeohsiError, match=message):
            geohsi.open_series(source)


def test_the_real_planet_item_opens_as_reflectance(data):
    with pytest.warns(GeohsiWarning, match="no UDM2"):
        cube = geohsi.open_series(next(data.glob("formats/planet-stac/*.json")))
    assert cube.shape == (1, 4, 256, 256)
    assert 0.03 < cube.sel(band="red").mean() < 0.3
