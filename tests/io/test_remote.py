"""Reading from URLs, against a server on loopback."""

import base64
import json
import logging
import shutil
import subprocess
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import dask
import h5py
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from dask.callbacks import Callback

import geohsi
from geohsi import GeohsiError
from geohsi.cli import main
from geohsi.core import remote
from geohsi.io.files import File
from geohsi.io.formats.gdal import read_gdal

TOKEN = "sig=hush" + "hush"  # in halves, since tracebacks quote the source
CUBE = np.random.default_rng(0).integers(1, 9999, (3, 200, 260)).astype("u2")
GEOREFERENCING = {"crs": "EPSG:32615", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}


@dataclass
class Site:
    """One test's directory on the mock server."""

    address: str
    directory: Path

    def get_url(self, name, scheme="http"):
        root = "s3:/" if scheme == "s3" else self.address
        return f"{root}/{self.directory.name}/{name}"

    def set_rules(self, **rules):
        """Set the server's rules, and return its counts since they were last set."""
        with urlopen(self.address, json.dumps(rules).encode()) as response:
            return json.load(response)

    def write_raster(self, name, values=CUBE, **profile):
        shape = dict(zip(("count", "height", "width"), values.shape, strict=True))
        tiles = {"driver": "COG", "blocksize": 128, "overviews": "none"}
        profile = GEOREFERENCING | shape | (profile if "driver" in profile else tiles | profile)
        with rasterio.open(self.directory / name, "w", dtype=values.dtype, **profile) as file:
            file.write(values)
        return self.directory / name


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("www")
    command = [sys.executable, Path(__file__).with_name("server.py"), root]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}", root
        process.kill()


@pytest.fixture
def site(server, monkeypatch):
    address, root = server
    for name, value in {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": address,
        "AWS_ENDPOINT_URL_S3": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NETRC": str(root / "absent"),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "RETRY_DELAYS_SECONDS", (0,) * 8)
    site = Site(address, root / uuid.uuid4().hex)
    site.directory.mkdir()
    site.set_rules()
    return site


def write_cube(site, name):
    """Write CUBE in the format that the suffix of `name` implies."""
    path = site.directory / name
    if path.suffix == ".tif":
        return site.write_raster(name, nodata=7)
    if path.suffix == ".hdr":
        site.write_raster(f"{path.stem}.img", driver="ENVI")
        (site.directory / f"{path.stem}.img.aux.xml").unlink(missing_ok=True)
    elif path.suffix == ".vrt":
        write_vrt(path, site.write_raster("source.tif").name)
    elif path.suffix == ".mat":
        with h5py.File(path, "w") as file:
            file["cube"] = CUBE.transpose(0, 2, 1)
    elif path.suffix == ".nc":
        xr.Dataset({"cube": (("band", "y", "x"), CUBE)}).to_netcdf(path, engine="h5netcdf")
    else:
        geohsi.write_zarr(geohsi.open_scene(site.write_raster("source.tif")), path, progress=False)
    return path


def assert_same_scene(url, path):
    xr.testing.assert_identical(geohsi.open_scene(url).compute(), geohsi.open_scene(path).compute())


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("name", ["a b.tif", "s.hdr", "s.mat", "s.nc", "s.zarr"])
def test_url_reads_like_the_local_file(site, name, scheme):
    assert_same_scene(site.get_url(name, scheme), write_cube(site, name))


@pytest.mark.parametrize("name", ["s.tif", "s.hdr", "s.zarr"])
def test_signed_url_is_read_without_head_requests(site, name):
    path = write_cube(site, name)
    site.set_rules(token=TOKEN, no_head=True)
    assert_same_scene(f"{site.get_url(name)}?{TOKEN}", path)


def test_a_user_and_password_are_sent(site):
    path = write_cube(site, "s.tif")
    site.set_rules(token=base64.b64encode(b"me:hush").decode())
    assert_same_scene(site.get_url("s.tif").replace("//", "//me:hush@"), path)


def test_a_public_bucket_is_read_unsigned(site, monkeypatch):
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    assert_same_scene(site.get_url("s.tif", "s3"), write_cube(site, "s.tif"))
    assert site.set_rules()["signed"] == 0


def test_only_s3_needs_botocore(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.exceptions", None)
    assert_same_scene(site.get_url("s.tif"), write_cube(site, "s.tif"))
    with pytest.raises(GeohsiError, match="pip install botocore"):
        geohsi.open_scene(site.get_url("s.tif", "s3"))


def test_requester_pays_header_follows_the_environment(site, monkeypatch):
    paths = [write_cube(site, name) for name in ("s.tif", "s.zarr")]
    site.set_rules(requester_pays=True)
    with pytest.raises(GeohsiError, match="s.tif.*403"):
        geohsi.open_scene(site.get_url("s.tif", "s3"))
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    for path in paths:
        assert_same_scene(site.get_url(path.name, "s3"), path)


@pytest.mark.parametrize("variable", ["NETRC", "GDAL_HTTP_NETRC_FILE", "GDAL_HTTP_COOKIEFILE"])
def test_login_comes_from_a_netrc_or_cookie_file(site, variable, tmp_path, monkeypatch):
    path = write_cube(site, "s.tif")
    site.set_rules(login="me:secret")
    monkeypatch.setenv("GDAL_HTTP_COOKIEFILE", str(tmp_path / "absent"))  # starts a new session
    with pytest.raises(GeohsiError, match="s.tif.*401"):
        geohsi.open_scene(site.get_url("s.tif"))
    contents = "machine 127.0.0.1 login me password secret\n"
    if variable == "GDAL_HTTP_COOKIEFILE":
        cookie = ("#HttpOnly_127.0.0.1", "FALSE", "/", "FALSE", "0", "session", "a/b=")
        contents = "# Netscape HTTP Cookie File\n" + "\t".join(cookie) + "\n"
    (tmp_path / "login").write_text(contents)
    monkeypatch.setenv(variable, str(tmp_path / "login"))
    assert_same_scene(site.get_url("s.tif"), path)


@pytest.mark.parametrize("name", ["s.tif", "s.nc", "s.zarr"])
def test_server_without_byte_ranges_is_read(site, name):
    path = write_cube(site, name)
    site.set_rules(no_ranges=True)
    assert_same_scene(site.get_url(name), path)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_member_of_an_archive_is_read_with_its_mask(site, archive_format, is_remote):
    directory = site.directory / "delivery" / ("long" * 30)
    directory.mkdir(parents=True)
    path = site.write_raster(directory / "s.tif", driver="GTiff")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(CUBE[1] > 3000)
    archive = Path(shutil.make_archive(site.directory / "all", archive_format, directory.parent))
    site.set_rules(token=TOKEN)
    member, _ = File.from_path(
        f"{site.get_url(archive.name)}?{TOKEN}" if is_remote else archive
    ).list_members()
    expected = np.where(CUBE[1] > 3000, CUBE, np.nan)
    np.testing.assert_array_equal(read_gdal(member).to_dask(128), expected)


@pytest.mark.parametrize("sidecar", [".msk", ".aux.xml"])
def test_failed_request_for_a_sidecar_is_an_error(site, sidecar):
    path = site.write_raster("s.tif", driver="GTiff", profile="BASELINE", nodata=int(CUBE[0, 0, 0]))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(CUBE[1] > 3000)
    scene = geohsi.open_scene(site.get_url("s.tif"))
    remote.clear_info_cache()
    site.set_rules(fault=503, only=sidecar)
    with pytest.raises(GeohsiError, match=f"s.tif{sidecar}.*503"):
        scene.compute()


def test_opener_is_registered_once_for_all_threads(site):
    """Registering it for each dataset makes GDAL crash in other threads."""
    site.write_raster("s.tif")

    def get_prefix(_):
        with File(site.get_url("s.tif")).open_dataset() as dataset:
            np.testing.assert_array_equal(dataset.read(), CUBE)
            return dataset.name.split("/")[1]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(get_prefix, range(8)))) == 1


@pytest.mark.parametrize("fault", [503, "drop", "truncate"])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_source_of_a_vrt_is_retried(site, scheme, fault):
    site.write_raster("s.tif")
    write_vrt(site.directory / "a.vrt", "s.tif")
    spectra = geohsi.open_scene(site.get_url("a.vrt", scheme)).spectra
    site.set_rules(fault=fault, only="s.tif", until=12)
    np.testing.assert_array_equal(spectra, CUBE[:1])


def test_truncated_header_of_a_vrts_source_is_never_zeros(site):
    """GDAL only logs that it cannot read the sizes of the blocks, and takes them to be empty."""
    path = site.write_raster("s.tif", overviews="auto", interleave="pixel")
    with rasterio.open(path) as dataset:
        first_size = np.uint32(dataset.get_tag_item("BLOCK_SIZE_0_0", "TIFF", 1))
    kept_count = path.read_bytes().index(first_size.tobytes()) + 8
    vrt = write_vrt(site.directory / "a.vrt", f"/vsicurl/{site.get_url('s.tif')}")
    site.set_rules(fault="truncate", keep=kept_count, until=2)
    with pytest.raises(GeohsiError, match="a.vrt"), File(vrt).open_dataset() as dataset:
        dataset.read()


@pytest.mark.parametrize("every", [3, 4, 1000])
def test_sidecars_are_applied(site, every):
    path = site.write_raster("s.tif", driver="GTiff", profile="BASELINE", nodata=int(CUBE[0, 0, 0]))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        file.write_mask(CUBE[1] > 3000)
    assert {file.name[5:] for file in site.directory.iterdir()} == {"", ".msk", ".aux.xml"}
    site.set_rules(fault="truncate", every=every, token=TOKEN)
    assert_same_scene(f"{site.get_url('s.tif')}?{TOKEN}", path)


def test_a_world_file_is_applied(site):
    path = site.write_raster("s.tif", driver="GTiff", profile="BASELINE", tfw=True)
    path.with_name("s.tif.aux.xml").unlink()
    assert_same_scene(site.get_url("s.tif"), path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a+b 1.png", {"driver": "PNG", "worldfile": True}),
        ("s.bil", {"driver": "EHdr"}),
        ("s.asc", {"driver": "AAIGrid"}),
        ("s.img", {"driver": "HFA"}),
        ("s.jp2", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
    ],
)
def test_other_formats_of_gdal_keep_their_georeferencing(site, name, options):
    with rasterio.Env(GDAL_PAM_ENABLED=False):
        path = site.write_raster(name, CUBE[:1], **options)
    assert geohsi.open_scene(site.get_url(name)).rio.transform() == GEOREFERENCING["transform"]
    assert_same_scene(site.get_url(name), path)


def test_lidar_labels_and_series_take_urls(site):
    site.write_raster("s.tif")
    site.write_raster("one.tif", CUBE[:1] % 3)
    scene = geohsi.open_scene(site.get_url("s.tif"), lidar=site.get_url("one.tif"))
    np.testing.assert_array_equal(scene.lidar, CUBE[:1] % 3)
    labels = geohsi.open_labels(site.get_url("one.tif"), like=scene)
    np.testing.assert_array_equal(labels == 2, CUBE[0] % 3 == 2)
    paths = [site.write_raster(f"2024060{day}.tif", CUBE + day) for day in (1, 2)]
    urls = [f"{site.get_url(path.name)}?{TOKEN}" for path in paths]
    options = {"bands": ["blue", "red", "nir"], "scale": 1e-4}
    xr.testing.assert_identical(*(geohsi.open_series(one, **options) for one in (urls, paths)))


def test_window_fetches_under_a_tenth_of_the_file(site):
    values = np.random.default_rng(0).integers(1, 9999, (1, 4096, 4096), "u2")
    path = site.write_raster("big.tif", values, blocksize=512, compress="none")
    window = np.s_[:, 1900:2156, 1900:2156]  # where four blocks meet
    spectra = geohsi.open_scene(site.get_url("big.tif")).spectra
    np.testing.assert_array_equal(spectra[window], values[window])
    assert site.set_rules()["bytes"] < path.stat().st_size / 10


@pytest.mark.parametrize("fault", [503, "drop", "truncate"])
@pytest.mark.parametrize(
    ("name", "scheme"), [("s.tif", "http"), ("s.tif", "s3"), ("s.zarr", "http")]
)
def test_intermittent_failures_are_retried(site, name, scheme, fault):
    path = write_cube(site, name)
    site.set_rules(fault=fault, every=3)
    assert_same_scene(site.get_url(name, scheme), path)


@pytest.mark.parametrize("keep", [300, 500, 700, 900, 1100])
def test_truncated_header_response_loses_no_tag_or_block(site, keep):
    path = site.write_raster("s.tif", np.tile(CUBE[:1], (1, 4, 4)), nodata=int(CUBE[0, 0, 0]))
    url = site.get_url("s.tif")
    site.set_rules(fault="truncate", keep=keep, until=2)
    with File(url).open_dataset() as actual, rasterio.open(path) as expected:
        assert actual.profile == expected.profile
        np.testing.assert_array_equal(actual.read(), expected.read())


def write_vrt(path, source):
    box = 'xOff="0" yOff="0" xSize="260" ySize="200"'
    path.write_text(
        '<VRTDataset rasterXSize="260" rasterYSize="200"><VRTRasterBand dataType="UInt16">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        '<SourceProperties RasterXSize="260" RasterYSize="200" DataType="UInt16" '
        f'BlockXSize="128" BlockYSize="128"/><SrcRect {box}/><DstRect {box}/>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


@pytest.mark.parametrize("location", ["disk", "server"])
def test_nested_vrt_fails_without_its_source_and_recovers(site, location):
    path = site.write_raster("s.tif")
    write_vrt(site.directory / "a.vrt", "s.tif")
    vrt = write_vrt(site.directory / "b.vrt", "a.vrt")
    spectra = geohsi.open_scene(
        vrt if location == "disk" else site.get_url(vrt.name), chunks=128
    ).spectra
    with dask.config.set(scheduler="sync"):
        spectra.compute()
        moved_path = path.rename(path.with_name("away"))
        for _ in range(5):
            with pytest.raises(GeohsiError, match="b.vrt"):
                spectra.compute()
        moved_path.rename(path)
        np.testing.assert_array_equal(spectra, CUBE[:1])


@pytest.mark.parametrize("source", ["same", "changed", "unversioned"])
def test_tiles_are_reused_after_an_outage_only_if_the_source_is_unchanged(site, tmp_path, source):
    site.write_raster("s.tif")
    rules, output_path = {"no_version": source == "unversioned"}, tmp_path / "out.tif"

    def write_output():
        spectra = geohsi.open_scene(site.get_url("s.tif"), chunks=128).spectra
        geohsi.write_geotiff(spectra, output_path, progress=False)

    def list_tiles():
        return list(tmp_path.glob("*.partial/**/*.npy"))

    site.set_rules(**rules)

    def fail_after_two_tiles(*task_state):
        if len(list_tiles()) == 2:
            site.set_rules(fault=503)

    failing = Callback(posttask=fail_after_two_tiles)
    with dask.config.set(scheduler="sync"), failing, pytest.raises(GeohsiError, match="s.tif"):
        write_output()
    kept = list_tiles()
    assert len(kept) >= 2
    np.save(kept[0], np.full((1, 1, 1), 12345, "f4"))
    expected = CUBE + (source != "same")
    if source != "same":
        site.write_raster("s.tif", expected)
    site.set_rules(**rules)
    write_output()
    with rasterio.open(output_path) as file:
        reused = (values := file.read()) == 12345
    assert reused.any() == (source == "same")
    np.testing.assert_array_equal(values[~reused], expected[~reused])


def test_dask_name_depends_on_the_query_except_its_signature(site):
    site.write_raster("s.tif")
    queries = ("id=1&sig=a", "id=1&sig=b", "id=2&sig=a")
    names = [geohsi.open_scene(f"{site.get_url('s.tif')}?{q}").spectra.data.name for q in queries]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_missing_file_fails_without_retries(site, scheme):
    with pytest.raises(GeohsiError, match="none.tif.*404"):
        geohsi.open_scene(site.get_url("none.tif", scheme))
    assert site.set_rules()["requests"] <= 4


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_lost_chunk_is_an_error(site, scheme):
    next(f for f in (write_cube(site, "s.zarr") / "spectra/c").rglob("*") if f.is_file()).unlink()
    with pytest.raises(GeohsiError, match="s.zarr"):
        geohsi.open_scene(site.get_url("s.zarr", scheme)).compute()


@pytest.mark.parametrize("lists_empty_chunks", [True, False])
def test_lost_chunk_is_distinguished_from_an_empty_one(site, lists_empty_chunks, monkeypatch):
    """Stores of 0.3.0 record only how many chunks were written."""
    monkeypatch.setattr("geohsi.io.writers.zarr._CHUNK_VALUES", 3 * 128**2)
    scene = geohsi.open_scene(site.write_raster("source.tif"))
    scene = scene.where(scene.x > scene.x[127])
    geohsi.write_zarr(scene, path := site.directory / "s.zarr")
    if not lists_empty_chunks:
        group = zarr.open_group(path)
        records = group.attrs["geohsi_chunks"]
        del records["spectra"]["empty"]
        group.attrs["geohsi_chunks"] = records
    assert_same_scene(site.get_url("s.zarr"), path)
    (path / "spectra/c/0/1/1").unlink()
    with pytest.raises(GeohsiError, match="s.zarr"):
        geohsi.open_scene(site.get_url("s.zarr")).spectra[:, 150, 150].compute()


@pytest.mark.parametrize("fault", [403, 503, "damage"])
@pytest.mark.parametrize("name", ["s.tif", "s.nc", "s.vrt", "s.zarr"])
def test_token_appears_in_no_error_log_or_repr(site, name, fault, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    path = write_cube(site, name)
    url = f"{site.get_url(name)}?{TOKEN}".replace("//", f"//me:{TOKEN[4:]}@")
    scene = geohsi.open_scene(url)
    if fault == "damage":
        for file in [path] if path.is_file() else path.glob("spectra/c/*/*/*"):
            file.write_bytes(file.read_bytes()[: 200 if name == "s.vrt" else 2000])
    else:
        site.set_rules(fault=fault)
    with pytest.raises(GeohsiError, match=name) as caught:
        scene.compute()
    texts = [*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()]
    assert TOKEN[4:] not in "".join([*texts, repr(scene), repr(dict(scene.spectra.data.dask))])


def test_the_command_line_takes_urls_and_stores_no_token(site, tmp_path, capfd):
    write_cube(site, "s.zarr")
    output_path = tmp_path / "out.zarr"
    for name in ("source.tif", "s.zarr"):
        url = f"{site.get_url(name)}?{TOKEN}"
        assert main(["info", url, "--json"]) == 0
        assert main(["ingest", url, "-o", str(output_path), "--overwrite"]) == 0
    assert main(["info", f"{site.get_url('none.tif')}?{TOKEN}"]) == 1
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert TOKEN[4:] not in "".join([*capfd.readouterr(), stored.decode("latin-1")])
