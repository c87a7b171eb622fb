"""`composite`, `phenology` and `changes`."""

import numpy as np
import pytest
import xarray as xr

import geohsi
from tests.helpers import make_seasonal_cube


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    """A store of three years in which the first row loses its vegetation, and its cube."""
    cube = make_seasonal_cube(n_dates=72, shape=(2, 3), step=15, cloud=0.1)
    cube[52:, 3, 0] -= 0.07
    path = tmp_path_factory.mktemp("disturbed") / "cube.zarr"
    geohsi.write_zarr(cube, path)
    return path.as_posix(), cube


@pytest.mark.parametrize(
    ("line", "method", "arguments"),
    [
        (
            "composite --period QS --method greenest --index EVI2 --count",
            "compute_composite",
            {"period": "QS", "method": "greenest", "index": "EVI2", "count": True},
        ),
        (
            "phenology --index NDVI --threshold 0.3 --max-season-count 1",
            "extract_phenology",
            {"index": "NDVI", "threshold": 0.3, "max_season_count": 1},
        ),
        ("changes --index NDVI", "detect_changes", {"index": ["NDVI"]}),
        (
            "changes --since 2025-01-01 --min-duration 60",
            "detect_changes",
            {"since": "2025-01-01", "min_duration": 60},
        ),
    ],
    ids=["composite", "phenology", "changes", "monitoring"],
)
def test_the_result_is_that_of_the_api(run, disturbed, line, method, arguments):
    path, cube = disturbed
    run(f"{line} {path} --mask 2023-02 -o result.zarr")
    is_masked = (cube.time.dt.year == 2023) & (cube.time.dt.month == 2)
    expected = getattr(cube.sits, method)(mask=is_masked, **arguments).compute()
    actual = xr.open_zarr("result.zarr", consolidated=False, chunks=None)
    for name, variable in expected.items():
        assert variable.notnull().any(), name
        np.testing.assert_array_equal(actual[name], variable, name)


def test_a_geotiff_of_dates_is_described_as_dates(run, disturbed):
    run(f"changes {disturbed[0]} -o loss")
    assert run("info loss/date.tif --json").json["kind"] == "dates"
