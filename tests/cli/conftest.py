import json
import shlex
import shutil
from dataclasses import dataclass

import geopandas
import pytest
import shapely

import geohsi
from geohsi.cli import main
from tests.helpers import CRS


@dataclass
class CompletedCommand:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=pytest.fail)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in `tmp_path`, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        completed = CompletedCommand(main(shlex.split(line)), *capsys.readouterr())
        assert completed.status == status, completed.stderr
        return completed

    return run_command


@pytest.fixture
def get_error(run):
    """Return a function that runs a failing command line, and returns its one line of output."""

    def run_failing_command(line, status=1):
        completed = run(line, status)
        assert not completed.stdout
        (message,) = completed.stderr.splitlines()
        return message

    return run_failing_command


@pytest.fixture(scope="session")
def scene_directory(trained, tmp_path_factory):
    scene, labels, model = trained
    directory = tmp_path_factory.mktemp("scene")
    for name, raster in {"casi": scene.spectra, "dsm": scene.lidar, "truth": labels}.items():
        geohsi.write_geotiff(raster, directory / f"{name}.tif")
    model.save(directory / "model.safetensors")
    # Squares of 5 x 5 pixels, in the first and the last stripe.
    boxes = [shapely.box(x, 4_099_980, x + 10, 4_099_990) for x in (500_004, 500_044)]
    columns = {"cover": ["water", "roof"], "owner": ["a", "b"]}
    geopandas.GeoDataFrame(columns, geometry=boxes, crs=CRS).to_file(directory / "fields.gpkg")
    return directory


@pytest.fixture
def scene_files(trained, scene_directory, tmp_path):
    """Copy the files of `trained` to `tmp_path`, and return its scene, labels and model."""
    shutil.copytree(scene_directory, tmp_path, dirs_exist_ok=True)
    return trained


@pytest.fixture(scope="session")
def series_directory(pretrained, tmp_path_factory):
    cube, model = pretrained
    directory = tmp_path_factory.mktemp("series")
    geohsi.write_zarr(cube, directory / "cube.zarr")
    model.save(directory / "bert.safetensors")
    return directory


@pytest.fixture
def cube(pretrained, series_directory, tmp_path):
    """Copy the files of `pretrained` to `tmp_path`, and return its cube."""
    shutil.copytree(series_directory, tmp_path, dirs_exist_ok=True)
    return pretrained[0]
