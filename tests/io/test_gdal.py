"""Whatever rasterio reads opens with the same values and mask."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import rioxarray
from affine import Affine
from rasterio.enums import ColorInterp

import geohsi
from geohsi.grid import Grid
from geohsi.io.files import File
from geohsi.io.formats.gdal import read_gdal
from tests.helpers import CRS, TRANSFORM, write_tiff
from tests.io.files import VALUES

BYTES = (VALUES[:4] % 200 + 1).astype("u1")
VALID = VALUES[0] % 3 > 0
CODES = np.resize(np.array([1, 2, 4], "u1"), (12, 17))
NAMES = ["lake", "forêt", "hay"]


def read_with_rasterio(*paths):
    bands = []
    for path in paths:
        with rasterio.open(path) as file:
            bands += [
                file.read(index, masked=True).astype("f4").filled(np.nan) for index in file.indexes
            ]
    return np.array(bands)


def convert_file(source, name, driver, **options):
    rasterio.shutil.copy(source, source.with_name(name), driver=driver, **options)
    return source.with_name(name)


def format_vrt_source(path):
    return f"<SimpleSource><SourceFilename>{path}</SourceFilename></SimpleSource>"


def test_each_band_keeps_its_own_dtype_nodata_and_mask(tmp_path):
    fractions = np.where(VALID, VALUES[1] / 7, -0.1).astype("f4")
    mask = format_vrt_source(write_tiff(tmp_path / "mask.tif", VALID[::-1].astype("u1") * 255))
    mask = f'<MaskBand><VRTRasterBand dataType="Byte">{mask}</VRTRasterBand></MaskBand>'
    bands = [
        ("Byte", BYTES[0], f"<NoDataValue>{BYTES[0, 0, 0]}</NoDataValue>"),
        ("Float32", fractions, "<NoDataValue>-0.1</NoDataValue>"),
        ("Int32", BYTES[0].astype("i4"), ""),
        ("Int16", VALUES[2], mask),
    ]
    xml = "".join(
        f'<VRTRasterBand dataType="{data_type}" band="{index}">{extra}'
        f"{format_vrt_source(write_tiff(tmp_path / f'{index}.tif', values))}</VRTRasterBand>"
        for index, (data_type, values, extra) in enumerate(bands, 1)
    )
    path = tmp_path / "a.vrt"
    path.write_text(f'<VRTDataset rasterXSize="17" rasterYSize="12">{xml}</VRTDataset>')
    expected = read_with_rasterio(path)
    assert np.isnan(expected).any(axis=(1, 2)).tolist() == [True, True, False, True]
    np.testing.assert_array_equal(geohsi.open_scene(path, chunks=(5, 7)).spectra, expected)
    selected = read_gdal(File.from_path(path)).select_bands([3, 1]).read(slice(2, 9), slice(1, 5))
    np.testing.assert_array_equal(selected, expected[[3, 1], 2:9, 1:5])


@pytest.mark.parametrize(("values", "opaque"), [(VALUES.astype("u2"), 65535), (BYTES[:3], 255)])
@pytest.mark.parametrize("options", [{}, {"compress": "lzw"}])
def test_alpha_band_becomes_a_mask(values, opaque, options, tmp_path):
    def set_alpha_band(file):
        file.colorinterp = [*file.colorinterp[:-1], ColorInterp.alpha]
        file.descriptions = [*(f"{500 + index} nm" for index in range(len(values))), ""]

    alpha = (VALID * opaque).astype(values.dtype)
    alpha[0, VALID[0]] = 9  # a feathered edge
    path = write_tiff(tmp_path / "a.tif", np.vstack([values, alpha[None]]), **options)
    with rasterio.open(path, "r+") as file:
        set_alpha_band(file)
    scene = geohsi.open_scene(path, chunks=(5, 7))
    np.testing.assert_array_equal(scene.spectra, np.where(VALID, values, np.nan))
    assert scene.wavelength[-1] == 499 + len(values)


@pytest.mark.parametrize("values", [BYTES, BYTES * VALID, BYTES * 0, np.where(VALID, 255, BYTES)])
def test_near_infrared_labelled_as_alpha_stays_a_band(values, tmp_path):
    path = write_tiff(tmp_path / "a.tif", values)
    with rasterio.open(path) as file:
        assert file.colorinterp[3] == ColorInterp.alpha
    np.testing.assert_array_equal(geohsi.open_scene(path).spectra, values)


@pytest.mark.parametrize(
    ("layout", "axes"), [("bsq", (0, 1, 2)), ("bil", (1, 0, 2)), ("bip", (1, 2, 0))]
)
def test_esri_raw_raster_opens_by_header_or_data_file(layout, axes, tmp_path):
    (tmp_path / f"a.{layout}").write_bytes(VALUES.transpose(axes).astype(">i2").tobytes())
    (tmp_path / "a.hdr").write_text(
        f"BYTEORDER M\nLAYOUT {layout}\nNROWS 12\nNCOLS 17\nNBANDS 5\nNBITS 16\n"
        "PIXELTYPE SIGNEDINT\nULXMAP 500001\nULYMAP 4099999\nXDIM 2\nYDIM 2\n"
        f"NODATA {VALUES[0, 0, 0]}\n"
    )
    for source_name in (f"a.{layout}", "a.hdr"):
        scene = geohsi.open_scene(tmp_path / source_name)
        expected = np.where(VALUES[0, 0, 0] == VALUES, np.nan, VALUES)
        np.testing.assert_array_equal(scene.spectra, expected)
        assert scene.rio.transform() == TRANSFORM


def test_jpeg_2000_keeps_values_and_grid(tmp_path):
    tiff = write_tiff(tmp_path / "a.tif", VALUES)
    scene = geohsi.open_scene(
        convert_file(tiff, "a.jp2", "JP2OpenJPEG", reversible=True, quality=100)
    )
    np.testing.assert_array_equal(scene.spectra, VALUES)
    assert Grid.from_xarray(scene) == Grid((12, 17), TRANSFORM, scene.rio.crs)


@pytest.mark.parametrize("options", [{}, {"format": "NC4"}, {"write_bottomup": "NO"}])
@pytest.mark.parametrize("values", [np.vstack([VALUES, VALUES + 1, VALUES + 2]), BYTES[:1] + 50])
def test_netcdf_written_by_gdal_keeps_values_grid_and_wavelengths(values, options, tmp_path):
    def write_wavelength_tags(file):
        for band in file.indexes:
            file.update_tags(band, wavelength=band / 2, wavelength_units="um")

    tiff = write_tiff(
        tmp_path / "a.tif", values, nodata=values[0, 0, 0], edit=write_wavelength_tags
    )
    scene = geohsi.open_scene(convert_file(tiff, "a.nc", "netCDF", **options), chunks=(5, 7))
    np.testing.assert_array_equal(scene.spectra, read_with_rasterio(tiff))
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)
    assert list(scene.wavelength) == [500 * (band + 1) for band in range(len(values))]


def test_netcdf_written_by_gdal_without_georeferencing_keeps_its_orientation(tmp_path):
    path = convert_file(write_tiff(tmp_path / "a.tif", VALUES[0], None, None), "a.nc", "netCDF")
    np.testing.assert_array_equal(geohsi.open_scene(path).spectra, read_with_rasterio(path))


@pytest.mark.parametrize(
    ("crs", "unit", "metres"),
    [
        ("EPSG:6346+6360", None, 1200 / 3937),
        ("EPSG:6346+8228", None, 0.3048),
        ("EPSG:6346+5703", None, 1),
        ("EPSG:6346", "ft", 0.3048),
        ("EPSG:6346", "US survey foot", 1200 / 3937),
        ("EPSG:6346", "cm", 0.01),
    ],
)
def test_heights_are_converted_to_metres(crs, unit, metres, tmp_path):
    def set_units(file):
        if unit:
            file.units = [unit]

    heights = VALUES[0].astype("f8")
    scene = write_tiff(tmp_path / "scene.tif", VALUES, crs="EPSG:6346")
    write_tiff(tmp_path / "dsm1.tif", heights[:, :9], crs="EPSG:6346+5703")
    transform = TRANSFORM @ Affine.translation(9, 0)
    east = write_tiff(
        tmp_path / "dsm2.tif", heights[:, 9:] / metres, transform, crs, edit=set_units
    )
    assert read_gdal(File.from_path(east)).grid.crs == "EPSG:6346"
    lidar = geohsi.open_scene(scene, lidar=tmp_path / "dsm?.tif").lidar
    np.testing.assert_allclose(lidar[0], heights, rtol=3e-7)
    with rioxarray.open_rasterio(east) as array:
        lidar = geohsi.open_scene(scene, lidar=array).lidar
        np.testing.assert_allclose(lidar[0, :, 9:], heights[:, 9:], rtol=3e-7)


def write_attribute_table(path, fields, rows):
    xml = "".join(
        f'<FieldDefn index="{index}"><Name>{name}</Name>'
        f"<Type>{data_type}</Type><Usage>{usage}</Usage>"
        "</FieldDefn>"
        for index, (name, data_type, usage) in enumerate(fields)
    ) + "".join(
        f'<Row index="{index}">{"".join(f"<F>{cell}</F>" for cell in row)}</Row>'
        for index, row in enumerate(rows)
    )
    path.with_name(f"{path.name}.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><GDALRasterAttributeTable tableType="thematic">'
        f"{xml}</GDALRasterAttributeTable></PAMRasterBand></PAMDataset>",
        encoding="utf-8",
    )


def read_class_names(path):
    scene = geohsi.open_scene(write_tiff(path.with_name("scene.tif"), VALUES))
    return list(geohsi.open_labels(path, like=scene).attrs["class_names"])


def test_class_names_are_read_from_a_gdal_attribute_table(tmp_path):
    path = write_tiff(tmp_path / "a.tif", CODES)
    fields = [("Note", 2, 0), ("Code", 0, 5), ("Kind", 2, 2)]
    write_attribute_table(path, fields, zip("xyz", [1, 2, 4], NAMES, strict=True))
    assert read_class_names(path) == NAMES


def test_class_names_are_read_from_an_erdas_file(tmp_path):
    path = write_tiff(tmp_path / "a.tif", CODES)
    write_attribute_table(
        path, [("Class_Names", 2, 2)], zip(["", *NAMES[:2], "", NAMES[2]], strict=True)
    )
    path = convert_file(path, "b.img", "HFA")
    (tmp_path / "b.img.aux.xml").unlink(missing_ok=True)
    assert read_class_names(path) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_class_names_are_read_from_an_esri_attribute_table(encoding, tmp_path):
    path, table = write_tiff(tmp_path / "a.tif", CODES), tmp_path / "a.tif.vat.dbf"
    rows = pd.DataFrame({"Value": [1, 2, 4], "Count": 68.0, "Source": "map", "ClassName": NAMES})
    points = geopandas.GeoDataFrame(
        rows, geometry=geopandas.points_from_xy(*[[0] * 3] * 2), crs=CRS
    )
    points.to_file(tmp_path / "points.shp", encoding=encoding)
    (tmp_path / "points.dbf").rename(table)
    assert read_class_names(path) == NAMES
    table.write_bytes(table.read_bytes()[:-40])
    with pytest.raises(geohsi.GeohsiError, match="vat.dbf cannot be read: it is cut short"):
        read_class_names(path)


@pytest.mark.parametrize(
    ("tags", "domain", "expected"),
    [
        ({"wavelength": 5000, "wavelength_units": "Angstroms"}, None, 500),
        ({"CENTRAL_WAVELENGTH_UM": 160}, "IMAGERY", 160_000),
    ],
)
def test_wavelength_tags_are_converted_to_nanometres(tags, domain, expected, tmp_path):
    path = write_tiff(
        tmp_path / "a.tif", VALUES[0], edit=lambda f: f.update_tags(1, domain, **tags)
    )
    assert list(geohsi.open_scene(path).wavelength) == [expected]


def test_written_scene_has_gdal_wavelength_tags_and_band_names(tmp_path):
    centres, names = 400 + np.arange(5) * 100 / 3, ("blue", "green", "red", "edge", "nir")
    scene = geohsi.open_scene(write_tiff(tmp_path / "a.tif", VALUES))
    scene = scene.assign_coords(wavelength=("band", centres), band_name=("band", list(names)))
    geohsi.write_geotiff(scene.spectra, tmp_path / "b.tif")
    np.testing.assert_array_equal(geohsi.open_scene(tmp_path / "b.tif").wavelength, centres)
    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.open(tmp_path / "b.tif") as file:
        assert file.descriptions == names
        assert file.tags(4, "IMAGERY") == {"CENTRAL_WAVELENGTH_UM": "0.5"}
        assert file.tags(4)["wavelength_units"] == "Nanometers"
