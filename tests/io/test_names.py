"""Dask names follow the files and options, and nothing else."""

import os
import shutil
import subprocess
import sys

import pytest
from affine import Affine

import geohsi
from tests.helpers import TRANSFORM, make_pixels, write_tiff
from tests.io.files import VALUES, WRITERS

PLANET_PREFIX = "20230506_150000_0f4e_3B_"


def get_dask_names(directory):
    """Return the Dask name of every kind of array that the readers make."""
    scenes = {name: geohsi.open_scene(f"{directory}/{name}") for name in WRITERS}
    scenes["mosaic"] = geohsi.open_scene(f"{directory}/tiles/*.tif", lidar=f"{directory}/dsm/*.tif")
    arrays = {name: scene.spectra for name, scene in scenes.items()}
    arrays["lidar"] = scenes["mosaic"].lidar
    arrays |= {name: geohsi.open_series(f"{directory}/{name}") for name in ("order", "order.zip")}
    return {name: array.data.name for name, array in arrays.items()}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("names")
    for name, write in WRITERS.items():
        write(directory / name, VALUES)
    (directory / "tiles.tif.aux.xml").write_text("<PAMDataset/>")
    for index in (0, 1):
        transform = TRANSFORM @ Affine.translation(17 * index, 0)
        write_tiff(directory / f"tiles/{index}.tif", VALUES, transform)
        write_tiff(directory / f"dsm/{index}.tif", VALUES[0], transform @ Affine.scale(0.7))
    write_tiff(directory / f"order/{PLANET_PREFIX}AnalyticMS_SR.tif", VALUES[:4])
    write_tiff(directory / f"order/{PLANET_PREFIX}udm2.tif", make_pixels((8, 12, 17), "u1"))
    shutil.make_archive(directory / "order", "zip", directory / "order")
    return directory


def test_a_new_process_gives_the_same_names(directory, request):
    code = "import sys, tests.io.test_names as t; print(t.get_dask_names(sys.argv[1]))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, directory], cwd=request.config.rootpath, text=True
    )
    assert printed.strip() == str(get_dask_names(directory))


def test_a_name_changes_with_its_own_files_only(directory):
    for files, changed in (
        ([*WRITERS, "order.zip"], {*WRITERS, "order.zip"}),
        (["envi.hdr", "tiles.tif.aux.xml", "dsm/1.tif"], {"envi.img", "tiles.tif", "lidar"}),
        (["tiles/1.tif", f"order/{PLANET_PREFIX}udm2.tif"], {"mosaic", "order"}),
    ):
        before = get_dask_names(directory)
        for file in files:
            os.utime(directory / file, (1, 1))
        (directory / "order" / "result.partial").write_text(str(files))
        assert {name for name, _ in get_dask_names(directory).items() - before.items()} == changed


def test_every_option_changes_the_name(directory):
    scenes = [{}, {"chunks": 5}, {"nodata": 7}]
    series = [{}, {"chunks": 5}, {"buffer": 1}, {"min_confidence": 9}, {"scale": 2}]
    series += [{"bands": ["red"]}, {"like": geohsi.open_scene(directory / "tiles/*")}]
    arrays = [geohsi.open_scene(directory / "envi.img", **options).spectra for options in scenes]
    arrays += [geohsi.open_series(directory / "order", **options) for options in series]
    assert len({array.data.name for array in arrays}) == len(arrays)
