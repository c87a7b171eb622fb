from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from affine import Affine

import geohsi
from tests.helpers import TRANSFORM, forbid_compute, make_pixels, make_raster, write_tiff
from tests.io.files import VALUES, write_envi


def shift_transform(top, left):
    return TRANSFORM @ Affine.translation(left, top)


def write_tiles(directory, values, overlap=0):
    """Split `values` into 2 x 3 GeoTIFFs of unequal sizes, and return their paths."""
    paths = []
    for (top, bottom), (left, right) in product(pairwise([0, 5, 12]), pairwise([0, 4, 11, 17])):
        tile = values[:, top : bottom + overlap, left : right + overlap]
        paths.append(write_tiff(directory / f"{top}_{left}.tif", tile, shift_transform(top, left)))
    return paths


@pytest.mark.parametrize("overlap", [0, 2])
@pytest.mark.parametrize("chunks", [None, (3, 5), -1])
def test_mosaic_of_tiles_equals_the_whole_scene(chunks, overlap, tmp_path):
    tiles = write_tiles(tmp_path / "flight [1]", VALUES, overlap=overlap)
    (tmp_path / "flight [1]" / "0_0.tif.aux.xml").write_text("<PAMDataset/>")
    for source in (tiles[::-1], tmp_path / "flight [1]" / "*"):
        with forbid_compute():
            scene = geohsi.open_scene(source, chunks=chunks)
        xr.testing.assert_identical(scene, geohsi.open_scene(make_raster(VALUES)))


def test_first_tile_with_data_supplies_the_whole_spectrum():
    first = VALUES.astype("f4")
    first[:, 0], first[2, 1] = np.nan, np.nan
    scene = geohsi.open_scene([make_raster(first), make_raster(VALUES + 1)])
    first[:, 0] = VALUES[:, 0] + 1
    np.testing.assert_array_equal(scene.spectra, first)


def test_gaps_are_nan_and_take_no_memory():
    scene = geohsi.open_scene(
        [make_raster(VALUES), make_raster(VALUES, shift_transform(300, 500))], chunks=100
    )
    np.testing.assert_array_equal(scene.spectra[:, 300:, 500:], VALUES)
    assert scene.spectra.count() == 2 * VALUES.size
    assert scene.spectra.data.to_delayed()[0, 1, 1].compute().strides == (0, 0, 0)


def test_task_count_is_linear_in_the_tile_count():
    def count_tasks(tiles_per_side):
        tiles = [
            make_raster(VALUES, shift_transform(12 * i, 17 * j))
            for i, j in np.ndindex(tiles_per_side, tiles_per_side)
        ]
        return len(geohsi.open_scene(tiles, chunks=(12, 17)).spectra.data.dask)

    assert count_tasks(6) == 9 * count_tasks(2)


def test_a_tile_on_another_grid_is_resampled():
    coarse = make_raster(VALUES[:, :6, :3], shift_transform(0, 17) @ Affine.scale(2))
    expected = np.concatenate([VALUES, coarse.values.repeat(2, 1).repeat(2, 2)], axis=2)
    np.testing.assert_array_equal(
        geohsi.open_scene([make_raster(VALUES), coarse]).spectra, expected
    )


def test_mosaic_of_scene_crops_keeps_their_lidar():
    scene = geohsi.open_scene(make_raster(VALUES), lidar=make_raster(VALUES[:2]))
    halves = [scene.isel(x=slice(6)), scene.isel(x=slice(6, None))]
    xr.testing.assert_identical(geohsi.open_scene(halves), scene)


def test_lidar_tiles_form_one_layer_and_overlapping_rasters_several(tmp_path):
    fine = make_pixels((1, 24, 34), "f4")
    whole = make_raster(fine, TRANSFORM @ Affine.scale(0.5))
    expected = geohsi.open_scene(make_raster(VALUES), lidar=whole).lidar
    halves = [whole[..., :15], whole[..., 15:]]
    np.testing.assert_array_equal(
        geohsi.open_scene(make_raster(VALUES), lidar=halves).lidar, expected
    )
    write_tiles(tmp_path, VALUES[:1], overlap=1)
    scene = geohsi.open_scene(
        make_raster(VALUES), lidar=[f"{tmp_path}/*.tif", make_raster(VALUES[1])]
    )
    np.testing.assert_array_equal(scene.lidar, VALUES[:2])


def test_glob_reads_an_envi_pair_once(tmp_path):
    write_envi(tmp_path / "a.img", VALUES)
    expected = geohsi.open_scene(tmp_path / "a.img").spectra.data
    assert geohsi.open_scene(tmp_path / "a.*").spectra.data.name == expected.name


def test_incompatible_tile_is_named_in_the_error(tmp_path):
    def write_tile(name, values=VALUES, transform=TRANSFORM, start=400):
        def write_wavelengths(file):
            file.descriptions = [f"{start + 10 * i} nm" for i in range(len(values))]

        return write_tiff(
            tmp_path / name, values, transform, edit=write_wavelengths if start else None
        )

    for other, message in (
        (write_tile("b.tif", VALUES[:4]), "b.tif has 4 bands, and .*a.tif 5"),
        (write_tile("c.tif", start=405), "c.tif has other wavelengths .* 405 nm, not 400"),
        (write_tile("d.tif", start=None), "Only one of .*d.tif"),
        (write_tile("e.tif", transform=None), "e.tif has no georeferencing"),
        (write_tile("f.tif", transform=shift_transform(10**6, 10**6)), "nearly all empty"),
        (tmp_path / "g*.tif", r"g\*.tif does not exist and matches no file"),
    ):
        with pytest.raises(geohsi.GeohsiError, match=message):
            geohsi.open_scene([write_tile("a.tif"), other])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_tiles_on_different_scales_are_refused(dtype, tmp_path):
    write_tiff(tmp_path / "a.tif", VALUES.astype(dtype))
    write_tiff(tmp_path / "b.tif", VALUES.astype("f4") / 10_000, shift_transform(0, 17))
    with pytest.raises(geohsi.GeohsiError, match="b.tif has values of about 0.4.* scales differ"):
        geohsi.open_scene(tmp_path / "*.tif")


def test_directory_is_listed_once_for_all_tiles(tmp_path, monkeypatch):
    write_tiles(tmp_path, VALUES)
    listed_directories, iterdir = [], Path.iterdir

    def record_listing(path):
        listed_directories.append(path)
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", record_listing)
    geohsi.open_scene(tmp_path / "*.tif")
    assert listed_directories == [tmp_path]


def test_tile_in_another_crs_is_not_cropped():
    values = make_pixels((2, 80, 100))
    tiles = [make_raster(values), make_raster(values, shift_transform(0, 8), "EPSG:26915")]
    assert geohsi.open_scene(tiles).sizes["x"] >= 108
