"""Adding a delivery to a store."""

import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from affine import Affine

import geohsi
from geohsi.cli import main
from tests.helpers import CRS, TRANSFORM, make_seasonal_cube
from tests.io.test_planet import IMAGE, LATER, MAY_6, MAY_8, write_planet_scene

CUBE = make_seasonal_cube(20, shape=(9, 14))


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The path of a store whose chunks hold 4 dates of 8 x 8 pixels."""
    monkeypatch.setattr("geohsi.io.writers.zarr._MAX_CHUNK_DATES", 4)
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 1)
    return tmp_path / "cube.zarr"


def open_with_xarray(path):
    return xr.open_zarr(path, consolidated=False, decode_coords="all").compute()


def list_chunk_inodes(store):
    paths = (path for path in (store / "reflectance/c").rglob("*") if path.is_file())
    return {path.relative_to(store).parts[2:]: path.stat().st_ino for path in paths}


def add_quality(cube):
    """Return the Dataset of a cube whose gaps are filled with 0.5."""
    observed = cube.notnull()
    error = xr.where(observed, 0, 0.1).astype("f4")
    return xr.Dataset({"reflectance": cube.fillna(0.5), "observed": observed, "error": error})


@pytest.mark.parametrize(
    "deliveries",
    [
        np.s_[:8, 8:9, 9:],
        np.s_[:1, 1:],
        np.s_[12:, :12],
        np.s_[::2, 1::2],
        np.s_[:15, 11:, 11:],
    ],
    ids=["later", "from one date", "earlier", "interleaved", "repeated"],
)
def test_appending_equals_writing_at_once(deliveries, store):
    for dates in deliveries:
        geohsi.write_zarr(CUBE[dates], store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE)
    xr.testing.assert_equal(open_with_xarray(store).reflectance, CUBE)


def test_earlier_chunks_are_not_rewritten(store):
    geohsi.write_zarr(CUBE[:15], store)
    before = list_chunk_inodes(store)
    geohsi.write_zarr(CUBE[15:], store, append=True)
    after = list_chunk_inodes(store)
    assert {key[0] for key in before if before[key] == after[key]} == {"0", "1", "2"}


def test_chunks_are_copied_without_hard_links(store, monkeypatch):
    def refuse_link(source, destination):
        raise PermissionError

    geohsi.write_zarr(CUBE[:15], store)
    monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    geohsi.write_zarr(CUBE[15:], store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE)


def test_store_of_an_earlier_release_is_appended_to(tmp_path):
    shutil.unpack_archive(Path(__file__).parent.parent / "formats/0.1.0.zip", tmp_path)
    old = geohsi.open_series(tmp_path / "cube.zarr").compute()
    new = old[:2].assign_coords(time=old.time[:2] + np.timedelta64(999, "D"))
    geohsi.write_zarr(new, tmp_path / "cube.zarr", append=True)
    np.testing.assert_array_equal(geohsi.open_series(tmp_path / "cube.zarr"), [*old, *new])


@pytest.mark.parametrize("overwrite", [False, True])
def test_shared_date_takes_each_pixel_from_one_source(overwrite, store):
    old, new = CUBE[:10].where(CUBE.x < CUBE.x[9]), (CUBE[8:] + 0.1).where(CUBE.x > CUBE.x[3])
    geohsi.write_zarr(old, store)
    geohsi.write_zarr(new, store, append=True, overwrite=overwrite)
    expected = geohsi.open_series([new, old] if overwrite else [old, new])
    xr.testing.assert_equal(geohsi.open_series(store), expected)


def test_delivery_takes_the_stores_bands_axes_and_grid(store):
    geohsi.write_zarr(CUBE[:10], store)
    new = CUBE[10:, ::-1, 2:, :11].transpose("x", "time", "y", "band").rename("values")
    geohsi.write_zarr(new, store, append=True)
    expected = CUBE.copy()
    expected[10:, :, :2] = expected[10:, :, :, 11:] = np.nan
    xr.testing.assert_equal(geohsi.open_series(store), expected)


def test_cropping_a_delivery_warns(store):
    geohsi.write_zarr(CUBE[:10, ..., :11], store)
    with pytest.warns(geohsi.GeohsiWarning, match="cropped to the 9 x 11 pixels"):
        geohsi.write_zarr(CUBE[10:], store, append=True)


def test_other_variables_are_kept_and_extended(store):
    filled = add_quality(CUBE[:10]).assign(height=CUBE[0, 0].drop_vars(["time", "band"]))
    geohsi.write_zarr(filled, store)
    geohsi.write_zarr(CUBE[9:], store, append=True)
    stored = open_with_xarray(store)
    xr.testing.assert_equal(stored.isel(time=slice(10)), filled)
    xr.testing.assert_equal(stored.observed, CUBE.notnull())
    xr.testing.assert_equal(stored.error[10:], 0 * CUBE[10:])


def test_observation_replaces_a_filled_value(store):
    geohsi.write_zarr(add_quality(CUBE.where(CUBE.time != CUBE.time[17])), store)
    geohsi.write_zarr(CUBE[17:18], store, append=True)
    xr.testing.assert_equal(open_with_xarray(store), add_quality(CUBE))


@pytest.mark.parametrize("prepare", [xr.DataArray.compute, lambda cube: cube * 1])
def test_overwriting_a_store_by_one_of_its_variables_is_refused(prepare, store):
    geohsi.write_zarr(add_quality(CUBE[:10]), store)
    merged = prepare(geohsi.open_series([store, CUBE[10:]]))
    with pytest.raises(geohsi.GeohsiError, match="would delete (error|observed).* append=True"):
        geohsi.write_zarr(merged, store, overwrite=True)
    geohsi.write_zarr(CUBE, store, overwrite=True)  # which is not read from it


@pytest.mark.parametrize(
    ("delivery", "message"),
    [
        (CUBE[10:] * 10_000, "scales differ"),
        ((CUBE[10:] * 10_000).fillna(0).astype("u2"), "needs floats"),
        (CUBE[10:, :3], "has the bands"),
        (CUBE[10], "needs cubes"),
        (CUBE[[10, 10]], "repeated dates"),
        (add_quality(CUBE[10:]), "has the variables"),
        (CUBE[10:].assign_coords(x=CUBE.x + 1000), "does not overlap"),
    ],
)
def test_mismatched_delivery_is_refused(delivery, message, store):
    geohsi.write_zarr(CUBE[:10], store)
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.write_zarr(delivery, store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE[:10])


def test_interrupted_append_keeps_the_store_and_resumes(store, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    geohsi.write_zarr(CUBE[:15], store)
    geohsi.write_zarr(CUBE[15:], delivery := store.with_name("delivery.zarr"))
    with monkeypatch.context() as patch:
        patch.setattr("geohsi.io.writers.zarr.record_chunks", interrupt)
        with pytest.raises(KeyboardInterrupt):
            geohsi.write_zarr(geohsi.open_series(delivery), store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE[:15])
    with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr("geohsi.io.writers.zarr.holds_data", None)  # no block may be written again
        geohsi.write_zarr(geohsi.open_series(delivery), store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE)


def test_store_left_between_two_renames_is_restored_before_appending(store):
    geohsi.write_zarr(CUBE[:15], store)
    staging_directory = store.with_name("cube.zarr.partial")
    staging_directory.mkdir()
    store.rename(staging_directory / "old")
    geohsi.write_zarr(CUBE[15:], store, append=True)
    xr.testing.assert_equal(geohsi.open_series(store), CUBE)


def test_cube_opened_before_an_append_is_never_misdated(store):
    geohsi.write_zarr(CUBE[4:12], store)
    cube = geohsi.open_series(store)
    geohsi.write_zarr(CUBE[12:], store, append=True)
    xr.testing.assert_equal(cube, CUBE[4:12])
    geohsi.write_zarr(CUBE[:4], store, append=True)
    with pytest.raises(geohsi.GeohsiError, match="rewritten after it was opened"):
        cube.compute()


@pytest.mark.parametrize("arguments", [["new", "--append"], ["cube.zarr", "new", "--overwrite"]])
def test_command_line_adds_a_delivery(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_planet_scene(tmp_path / "old", MAY_6, clear=np.arange(17) < 9)
    write_planet_scene(tmp_path / "new", LATER, IMAGE + 1)
    write_planet_scene(
        tmp_path / "new", MAY_8, IMAGE[..., :12], grid=(TRANSFORM @ Affine.translation(5, 0), CRS)
    )
    assert main(["ingest", "old", "-o", "cube.zarr"]) == 0
    assert main(["ingest", *arguments, "-o", "cube.zarr"]) == 0
    xr.testing.assert_equal(geohsi.open_series("cube.zarr"), geohsi.open_series(["old", "new"]))
