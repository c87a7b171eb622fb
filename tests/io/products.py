"""Small products in their distributors' layouts. The first four columns of each are cloudy."""

import numpy as np
import rasterio
from affine import Affine

from tests.helpers import CRS, write_tiff

PRODUCT_TRANSFORM = Affine(10, 0, 500_000, 0, -10, 4_100_000)
SHAPE = (36, 44)
RED = np.random.default_rng(0).integers(300, 4000, SHAPE) / 10_000
NIR = np.random.default_rng(1).integers(300, 4000, SHAPE) / 10_000
IS_CLEAR = np.broadcast_to(np.arange(SHAPE[1]) >= 4, SHAPE)
EXPECTED = np.where(IS_CLEAR, [RED, NIR], np.nan)
SCL = np.where(IS_CLEAR, 4, 9).astype("u1")


def encode_reflectance(reflectance, scale=1e-4, offset=0, dtype="u2"):
    return np.round((reflectance - offset) / scale).astype(dtype)


def write_band(path, values, metres=10):
    """Write `values`, subsampled to pixels of `metres`, as JPEG 2000 or GeoTIFF."""
    step = metres // 10
    values, transform = values[..., ::step, ::step], PRODUCT_TRANSFORM @ Affine.scale(step)
    if path.suffix != ".jp2":
        return write_tiff(path, values, transform)
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = values.shape
    profile = {"crs": CRS, "transform": transform, "reversible": "YES", "quality": 100}
    with rasterio.open(
        path, "w", "JP2OpenJPEG", width, height, 1, dtype=values.dtype, **profile
    ) as file:
        file.write(values, 1)
    return path


def write_sentinel2(directory, day, baseline, *, offsets=None):
    """Write a SAFE product. It has a metadata file if `offsets` are given, by band id."""
    safe = directory / f"S2A_MSIL2A_{day}T100031_N{baseline}_R122_T15STB_20230101T130000.SAFE"
    image_directory = f"GRANULE/L2A_T15STB_A031000_{day}T100500/IMG_DATA"
    default_offset = -1000 if baseline >= "0400" else 0
    red_offset, nir_offset, swir_offset = (
        (offsets or {}).get(band_id, default_offset) / 10_000 for band_id in (3, 7, 11)
    )
    elements = ["<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>"]
    for layer, metres, values in (
        ("B04", 10, encode_reflectance(RED, offset=red_offset)),
        ("B04", 20, encode_reflectance(NIR)),
        ("B08", 10, encode_reflectance(NIR, offset=nir_offset)),
        ("B11", 20, encode_reflectance(RED, offset=swir_offset)),
        ("AOT", 20, encode_reflectance(RED)),
        ("SCL", 20, SCL),
    ):
        stem = f"{image_directory}/R{metres}m/T15STB_{day}T100031_{layer}_{metres}m"
        write_band(safe / f"{stem}.jp2", values, metres)
        elements.append(f"<IMAGE_FILE>{stem}</IMAGE_FILE>")
    if offsets is not None:
        for band_id in range(13):
            offset = offsets.get(band_id, 0)
            elements.append(f'<BOA_ADD_OFFSET band_id="{band_id}">{offset}</BOA_ADD_OFFSET>')
        (safe / "MTD_MSIL2A.xml").write_text(f'<n:P xmlns:n="urn:n">{"".join(elements)}</n:P>')
    return safe


def write_landsat(directory, satellite, day, scale=2.75e-5):
    """Write a Level 2 product, and return the path of its MTL file."""
    product_id = f"{satellite}_L2SP_008059_{day}_20200825_02_T1"
    red_number = 4 if satellite == "LC08" else 3
    for number, values in ((red_number, RED), (red_number + 1, NIR)):
        path = directory / f"{product_id}_SR_B{number}.TIF"
        write_band(path, encode_reflectance(values, scale, -0.2))
    write_band(directory / f"{product_id}_ST_B10.TIF", encode_reflectance(RED))
    quality = np.full(SHAPE, 21824, "u2")
    quality[:, :4] |= np.array([2, 4, 8, 16], "u2")
    write_tiff(directory / f"{product_id}_QA_PIXEL.TIF", quality, PRODUCT_TRANSFORM, nodata=1)

    lines = []
    for group, group_scale, group_offset in (
        ("LEVEL1_RADIOMETRIC_RESCALING", 2e-5, -0.1),
        ("LEVEL2_SURFACE_REFLECTANCE_PARAMETERS", scale, -0.2),
    ):
        lines.append(f"GROUP = {group}")
        for number in range(1, 8):
            lines.append(f"REFLECTANCE_MULT_BAND_{number} = {group_scale}")
            lines.append(f"REFLECTANCE_ADD_BAND_{number} = {group_offset}")
        lines.append(f"END_GROUP = {group}")
    metadata_path = directory / f"{product_id}_MTL.txt"
    metadata_path.write_text("\n".join(lines))
    return metadata_path


def write_hls(directory, sensor, name_template, dtype="i2"):
    """Write a granule. `name_template` has the fields `sensor` and `layer`."""
    if sensor == "L30":
        bands = {"B04": RED, "B05": NIR}
    else:
        bands = {"B04": RED, "B05": RED / 2, "B8A": NIR}
    layers = {
        name: values.astype(dtype) if dtype == "f4" else encode_reflectance(values, dtype=dtype)
        for name, values in bands.items()
    }
    layers["Fmask"] = np.full(SHAPE, 0b11100000, "u1")  # water, and high aerosol
    layers["Fmask"][:, :4] = 2, 4, 8, 255
    for layer, values in layers.items():
        write_band(directory / name_template.format(sensor=sensor, layer=layer), values)
