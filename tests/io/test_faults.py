"""Writes that are killed, interrupted or out of disk, and stores that are damaged."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import geohsi
from geohsi.core import atomic
from geohsi.io.writers import stream
from geohsi.models.scenes.inference import TilePredictor
from tests.helpers import make_pixels, make_raster, make_seasonal_cube, write_tiff

WRITERS = [(geohsi.write_geotiff, "out.tif"), (geohsi.write_zarr, "out.zarr")]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def read_all_bytes(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}


@contextmanager
def count_calls(monkeypatch, module, name, stop_after=None):
    """Record the calls of a function, and raise KeyboardInterrupt after `stop_after`."""
    calls = []
    original = getattr(module, name)

    def count_call(*arguments):
        if len(calls) == stop_after:
            raise KeyboardInterrupt
        calls.append(1)
        return original(*arguments)

    with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(module, name, count_call)
        yield calls


@pytest.fixture
def make_map(trained, tmp_path, monkeypatch):
    """Return a function that makes a lazy map of 12 tiles from files, as a new process would."""
    scene, _, model = trained
    monkeypatch.setattr("geohsi.models.scenes.inference.TILE_SIDE", 8)
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 64)
    geohsi.write_geotiff(scene, tmp_path / "in")
    model.save(tmp_path / "model")

    def classify_files(model=None, **options):
        files = geohsi.open_scene(tmp_path / "in/spectra.tif", lidar=tmp_path / "in/lidar.tif")
        return files.hsi.classify(model or geohsi.load_model(tmp_path / "model"), **options)

    return classify_files


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_an_interrupted_map_resumes_to_the_same_file(write, name, make_map, tmp_path, monkeypatch):
    maps = [make_map() for _ in range(3)]  # outside the counts, since each checks a sample
    with count_calls(monkeypatch, TilePredictor, "__call__") as all_calls:
        write(maps[0], tmp_path / "whole" / name)
    with count_calls(monkeypatch, TilePredictor, "__call__", 11), pytest.raises(KeyboardInterrupt):
        write(maps[1], tmp_path / name)
    assert not (tmp_path / name).exists()
    with count_calls(monkeypatch, TilePredictor, "__call__") as remaining_calls:
        write(maps[2], tmp_path / name)
    assert 0 < len(remaining_calls) <= len(all_calls) / 2
    assert read_all_bytes(tmp_path / name) == read_all_bytes(tmp_path / "whole" / name)
    assert not (tmp_path / f"{name}.partial").exists()


@pytest.mark.parametrize("change", ["weights", "settings", "time"])
def test_tiles_of_another_job_are_not_reused(change, make_map, tmp_path, monkeypatch):
    with count_calls(monkeypatch, TilePredictor, "__call__", 6), pytest.raises(KeyboardInterrupt):
        geohsi.write_geotiff(make_map(), tmp_path / "out.tif")
    model = geohsi.load_model(tmp_path / "model")
    if change == "weights":
        model.network.joint_head.bias.data[0] += 1e-6
    if change == "time":
        os.utime(tmp_path / "in/lidar.tif", (0, 0))
    class_map = make_map(model, precision="tf32" if change == "settings" else "float32")
    with count_calls(monkeypatch, TilePredictor, "__call__") as calls:
        geohsi.write_geotiff(class_map, tmp_path / "out.tif")
    assert len(calls) == class_map.data.npartitions


def write_vrt(path, source):
    path.write_text(
        '<VRTDataset rasterXSize="40" rasterYSize="32"><VRTRasterBand dataType="Float32" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>'
        "</VRTRasterBand></VRTDataset>"
    )


def write_sources(directory, value):
    values = np.full((1, 32, 40), value, "f4")
    write_tiff(directory / "a.tif", values)
    np.save(directory / "a.npy", values)
    store = directory / "a.zarr"
    xr.Dataset({"spectra": (("band", "y", "x"), values)}).chunk(y=8, x=8).to_zarr(
        store, mode="r+" if store.exists() else "w", consolidated=False
    )


def wrap_dask_array(values):
    return xr.DataArray(values.rechunk((1, 8, 8)), dims=("band", "y", "x"))


SOURCES = {
    "nested vrt": lambda: geohsi.open_scene("outer.vrt", chunks=8).spectra,
    "xarray": lambda: (
        geohsi.open_scene(xr.open_zarr("a.zarr", consolidated=False), chunks=8).spectra
    ),
    "zarr": lambda: wrap_dask_array(da.from_zarr("a.zarr/spectra")),
    "named": lambda: wrap_dask_array(da.from_array(np.load("a.npy"), name="scene")),
    "numpy": lambda: wrap_dask_array(
        da.from_delayed(dask.delayed(np.load, pure=True)("a.npy"), (1, 32, 40), "f4")
    ),
    "function": lambda: wrap_dask_array(
        da.zeros((1, 32, 40), chunks=8).map_blocks(add_file_maximum, dtype="f4")
    ),
}


def add_file_maximum(block):
    return block + np.load("a.npy").max()


@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize("source", [*SOURCES, "opened once"])
def test_resuming_never_mixes_old_and_new_pixels(write, name, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 64)
    write_sources(tmp_path, 1)
    write_vrt(tmp_path / "inner.vrt", "a.tif")
    write_vrt(tmp_path / "outer.vrt", "inner.vrt")
    opened_once = geohsi.open_scene("a.tif", chunks=8).spectra
    open_source = SOURCES.get(source, lambda: opened_once)
    with count_calls(monkeypatch, stream, "_save_block", 8), pytest.raises(KeyboardInterrupt):
        write(open_source(), name)
    write_sources(tmp_path, 2)
    write(open_source(), name)
    assert np.unique(geohsi.open_scene(name).spectra).tolist() == [2]


@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize("source", ["a.tif", "a.zarr", "outer.vrt"])
def test_disconnected_source_loses_no_finished_tile(write, name, source, tmp_path, monkeypatch):
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 64)
    share = tmp_path / "share"
    share.mkdir()
    write_sources(share, 1)
    write_vrt(share / "outer.vrt", "a.tif")
    saves = []
    save = stream._save_block

    def save_then_disconnect(*arguments):
        save(*arguments)
        saves.append(arguments)
        if len(saves) == 8:
            share.rename(tmp_path / "away")

    monkeypatch.setattr(stream, "_save_block", save_then_disconnect)
    with dask.config.set(scheduler="sync"):
        with pytest.raises(geohsi.GeohsiError, match="cannot be read"):
            write(geohsi.open_scene(share / source, chunks=8).spectra, tmp_path / name)
        (tmp_path / "away").rename(share)
        write(geohsi.open_scene(share / source, chunks=8).spectra, tmp_path / name)
    assert len(saves) == 20
    assert (geohsi.open_scene(tmp_path / name).spectra == 1).all()


@requires_posix
def test_a_killed_reconstruction_resumes_in_a_new_process(pretrained, tmp_path):
    geohsi.write_zarr(make_seasonal_cube(shape=(16, 24)), tmp_path / "cube.zarr")
    pretrained[1].save(tmp_path / "model")
    script = """
        import os, sys, dask, geohsi
        from geohsi.timeseries import series, smoothing
        from geohsi.io.writers import zarr
        series._TILE_SIZE = zarr._CHUNK_VALUES = 1
        cube = geohsi.open_series("cube.zarr")
        model, july = geohsi.load_model("model"), cube.time.dt.month == 7
        filled = cube.sits.reconstruct(model, mask=july, method="bert")
        temper, calls = smoothing.WhittakerSmoother.temper, []
        def count_call(*arguments):
            if len(calls) == int(sys.argv[1]):
                os.kill(os.getpid(), 9)
            calls.append(1)
            return temper(*arguments)
        smoothing.WhittakerSmoother.temper = count_call
        with dask.config.set(scheduler="sync"):
            geohsi.write_zarr(filled, "filled.zarr")
            print(len(calls))
            geohsi.write_zarr(filled, "whole.zarr")
    """

    def run(stop_after):
        command = [sys.executable, "-c", textwrap.dedent(script), str(stop_after)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run(4).returncode == -signal.SIGKILL
    assert not (tmp_path / "filled.zarr").exists()
    assert run(-1).stdout == "2\n"
    assert read_all_bytes(tmp_path / "filled.zarr") == read_all_bytes(tmp_path / "whole.zarr")


@pytest.mark.parametrize("output_type", ["tif", "zarr", "append", "directory", "model"])
@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_is_atomic_at_every_rename_and_deletion(
    output_type, can_exchange, trained, tmp_path, monkeypatch
):
    """A copy of the directory before each step is what a kill at that step would leave."""
    scene, labels, model = trained
    work_directory = tmp_path / "work"
    target = f"out.{output_type}"
    monkeypatch.setattr("geohsi.io.writers.zarr._MAX_CHUNK_DATES", 4)

    def write(directory, version):
        if output_type == "model":
            return type(model)(**vars(model) | {"recipe": str(version)}).save(
                directory / target, overwrite=True
            )
        if output_type == "append":
            delivery = make_seasonal_cube(8)[: 4 * version + 1]
            return geohsi.write_zarr(delivery[4 * version - 4 :], directory / target, append=True)
        writer = geohsi.write_zarr if output_type == "zarr" else geohsi.write_geotiff
        output = (
            scene * version
            if output_type == "directory"
            else labels.where(labels.x > labels.x[version], 0)
        )
        return writer(output, directory / target, overwrite=True)

    write(work_directory, 1)
    before = read_all_bytes(work_directory / target)
    snapshots = []

    def snapshot_before(function):
        def copy_then_call(*arguments, **options):
            if threading.current_thread() is threading.main_thread():  # not within Zarr
                snapshots.append(shutil.copytree(work_directory, tmp_path / str(len(snapshots))))
            return function(*arguments, **options)

        return copy_then_call

    with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(
            atomic,
            "_exchange_directories",
            snapshot_before(atomic._exchange_directories) if can_exchange else lambda *_: False,
        )
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, snapshot_before(getattr(Path, name)))
        write(work_directory, 2)
    after = read_all_bytes(work_directory / target)
    assert len(snapshots) > 3
    for snapshot in snapshots:
        if not can_exchange and not (snapshot / target).exists():
            # The next write restores the target first, even if it then fails.
            with (
                pytest.raises(ZeroDivisionError),
                atomic.stage_output(snapshot / target, overwrite=True),
            ):
                _ = 1 / 0
        assert read_all_bytes(snapshot / target) in (before, after)
    write(snapshots[-4], 2)
    assert read_all_bytes(snapshots[-4] / target) == after


@contextmanager
def limit_file_size(max_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@requires_posix
@pytest.mark.parametrize(("write", "name"), WRITERS)
@pytest.mark.parametrize(
    "max_bytes", [100, 50_000, 400_000, 1_000_000, 1_048_600, 1_060_000, 1_150_000]
)
def test_a_full_disk_keeps_the_old_output(write, name, max_bytes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**32, (512, 512), np.uint32)
    write(make_raster(make_pixels()), tmp_path / name)
    before = read_all_bytes(tmp_path / name)
    try:
        with limit_file_size(max_bytes):
            write(make_raster(noise).chunk(128), tmp_path / name, overwrite=True)
    except geohsi.GeohsiError as error:
        assert f"{name} cannot be written" in str(error)  # noqa: PT017
        assert read_all_bytes(tmp_path / name) == before
    else:
        write(make_raster(noise).chunk(128), tmp_path / "whole" / name)
        assert read_all_bytes(tmp_path / name) == read_all_bytes(tmp_path / "whole" / name)


@requires_posix
def test_a_full_disk_keeps_the_old_model(trained, tmp_path):
    trained[2].save(tmp_path / "model")
    before = read_all_bytes(tmp_path)
    with (
        limit_file_size(10_000),
        pytest.raises(geohsi.GeohsiError, match="model cannot be written"),
    ):
        trained[2].save(tmp_path / "model", overwrite=True)
    assert read_all_bytes(tmp_path) == before


def test_second_writer_of_one_path_is_refused(tmp_path):
    with atomic.stage_output(tmp_path / "a.tif", overwrite=False) as staging_path:
        staging_path.write_text("first")
        with pytest.raises(geohsi.GeohsiError, match="being written by another"):
            geohsi.write_geotiff(make_raster(make_pixels()), tmp_path / "a.tif")
    assert read_all_bytes(tmp_path) == {"a.tif": b"first"}


def test_files_at_the_target_or_staging_path_are_kept(tmp_path):
    def write():
        with atomic.stage_output(tmp_path / "a", overwrite=False) as staging_path:
            staging_path.write_text("draft")
            (tmp_path / "a").write_text("other")

    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        write()
    notes = write_tiff(tmp_path / "b.tif.partial" / "notes.tif", make_pixels())
    with pytest.raises(geohsi.GeohsiError, match="holds other files"):
        geohsi.write_geotiff(make_raster(make_pixels()), tmp_path / "b.tif")
    geohsi.write_zarr(make_raster(make_pixels()), tmp_path / "c.zarr")
    shutil.copy(notes, tmp_path / "c.zarr")
    with pytest.raises(geohsi.GeohsiError, match="will not replace"):
        geohsi.write_zarr(make_raster(make_pixels()), tmp_path / "c.zarr", overwrite=True)
    assert (tmp_path / "a").read_text() == "other"
    assert notes.exists()


@pytest.mark.parametrize("lost_path", ["reflectance/c/0/0/0/0", "reflectance", "x/c/0", "time/c"])
def test_store_with_a_missing_chunk_or_array_is_refused(lost_path, tmp_path):
    geohsi.write_zarr(make_seasonal_cube(), tmp_path / "a.zarr")
    path = tmp_path / "a.zarr" / lost_path
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    with pytest.raises(geohsi.GeohsiError, match="a.zarr is incomplete"):
        geohsi.open_series(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-99], lambda data: data[:500] + b"?" + data[501:]],
)
@pytest.mark.parametrize("part", ["reflectance/c/0/0/0/0", "reflectance/zarr.json"])
def test_corrupt_store_is_rejected(corrupt, part, tmp_path):
    geohsi.write_zarr(make_seasonal_cube(), tmp_path / "a.zarr")
    file = tmp_path / "a.zarr" / part
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(geohsi.GeohsiError, match="a.zarr"):
        geohsi.open_series(tmp_path / "a.zarr").compute()


def test_empty_chunks_and_stores_derived_by_xarray_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 1)
    cube = make_seasonal_cube(shape=(9, 20))
    cube[..., :8] = np.nan
    geohsi.write_zarr(cube, tmp_path / "a.zarr")
    xr.testing.assert_equal(geohsi.open_series(tmp_path / "a.zarr"), cube)
    part = xr.open_zarr(tmp_path / "a.zarr", consolidated=False).isel(x=slice(16))
    part.to_zarr(tmp_path / "b.zarr", consolidated=False)
    np.testing.assert_array_equal(geohsi.open_series(tmp_path / "b.zarr"), cube[..., :16])


@pytest.mark.usefixtures("resource_limits")
def test_store_with_an_implausible_size_is_refused(tmp_path):
    import zarr

    geohsi.write_zarr(make_seasonal_cube(), tmp_path / "a.zarr")
    zarr.open_array(tmp_path / "a.zarr/x", mode="r+").resize((10**12,))
    with pytest.raises(geohsi.GeohsiError, match="a.zarr/x claims"):
        geohsi.open_series(tmp_path / "a.zarr")
