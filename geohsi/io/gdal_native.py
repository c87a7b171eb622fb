"""Opening the files that GDAL reads by itself: those on disk, members of zips, and all VRTs.

A VRT cannot be served by `gdal_opener`: GDAL closes its sources under a global lock, and calling
back into Python there deadlocks with other threads. So two ways in which GDAL 3.12 reads a VRT's
source as zeros, without an error, are handled here.
"""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import rasterio
from rasterio.env import get_gdal_config
from rasterio.errors import RasterioError, RasterioIOError

from ..core import remote
from ..core.errors import strip_credentials

VRT_SUFFIXES = (".vrt", ".gti")
EMPTY_VRT = (
    '<VRTDataset rasterXSize="{}" rasterYSize="1"><VRTRasterBand>{}</VRTRasterBand></VRTDataset>'
)

_VRT_SOURCE = "<ComplexSource><SourceFilename>{}</SourceFilename></ComplexSource>"
# After these messages, GDAL continues without a tag, a mask or the offset of a block.
_TRUNCATED_HEADER = re.compile(r"IO error|strile|(Can ?not|Failed to) read (TIFF )?directory")
_GDAL_LOGGER_NAMES = ("rasterio._env", "rasterio._err")

_thread_state = threading.local()


@contextmanager
def open_native(path: Path | str, **settings: Any) -> Iterator[rasterio.DatasetReader]:
    """Open a path in GDAL, with its configuration options `settings`."""
    # Listing a directory of thousands of files at every opening costs more than the reading.
    environment = rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE", **settings)
    with environment, rasterio.open(path) as dataset:
        try:
            yield dataset
        except Exception:
            if dataset.driver in ("VRT", "GTI"):
                _flush_dataset_pool()
            raise


@contextmanager
def open_vrt(path: Path | str, **settings: Any) -> Iterator[rasterio.DatasetReader]:
    """Open a VRT, whose sources may be remote, and raise if the header of one was truncated."""
    if str(path).startswith("/vsi"):
        settings = _get_http_settings(str(path)) | settings
    _enable_gdal_log()
    _thread_state.truncation = None
    with open_native(path, **settings) as dataset:
        yield dataset
        if _thread_state.truncation:
            raise RasterioIOError(_thread_state.truncation)


def convert_url(url: str) -> str:
    """Return the path of an HTTP or S3 URL in GDAL's virtual file systems."""
    if url.startswith("s3://"):
        return f"/vsis3/{url.removeprefix('s3://')}"
    return f"/vsicurl/{remote.quote_url(url)}"


def _get_http_settings(path: str) -> dict[str, Any]:
    settings = {
        "CPL_VSIL_CURL_NON_CACHED": "/vsi",  # GDAL would also cache a truncated response
        "CPL_VSIL_CURL_USE_HEAD": "?" not in path,  # a signed URL allows only GET
        "GDAL_HTTP_MAX_RETRY": 2,
        "GDAL_HTTP_RETRY_DELAY": 0.05,
        "GDAL_HTTP_RETRY_CODES": "429,500,502,503,504",  # which also matches 0, for no response
        "GDAL_HTTP_CONNECTTIMEOUT": remote.SOCKET_TIMEOUT_SECONDS,
        "GDAL_HTTP_LOW_SPEED_TIME": remote.SOCKET_TIMEOUT_SECONDS // 2,
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_NUM_THREADS": 1,  # its own threads would print their errors, with the URL
    }
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and "/vsis3/" in path:
        scheme, _, host = endpoint.rstrip("/").partition("://")
        settings |= {
            "AWS_S3_ENDPOINT": host,
            "AWS_HTTPS": scheme == "https",
            "AWS_VIRTUAL_HOSTING": False,
        }
    return settings


def _flush_dataset_pool() -> None:
    """Evict a source that failed to open from the pool that all VRTs share, by filling the pool.

    GDAL keeps the failed entry and reads it as zeros from then on. No call clears the pool.
    """
    pool_size = min(int(get_gdal_config("GDAL_MAX_DATASET_POOL_SIZE") or 100), 1000)
    fillers = (escape(EMPTY_VRT.format(width, "")) for width in range(1, pool_size + 2))
    sources = "".join(_VRT_SOURCE.format(filler) for filler in fillers)
    with suppress(RasterioError), rasterio.open(EMPTY_VRT.format(1, sources)) as dataset:
        dataset.read()


def _enable_gdal_log() -> None:
    """Let the filter see GDAL's errors, which rasterio logs as INFO and otherwise discards."""
    level = min(logging.INFO, logging.getLogger("rasterio").getEffectiveLevel())
    for logger in _install_log_filter():
        if logger.level != level:
            logger.setLevel(level)


@cache
def _install_log_filter() -> list[logging.Logger]:
    """Redact rasterio's logs and watch them for truncation. Return the loggers of GDAL's errors."""
    parent = logging.getLogger("rasterio")
    user_levels = {name: logging.getLogger(name).level for name in _GDAL_LOGGER_NAMES}

    def inspect_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = strip_credentials(record.getMessage()), ()
        if record.levelno > logging.DEBUG and _TRUNCATED_HEADER.search(record.msg):
            _thread_state.truncation = record.msg
        if record.name not in user_levels:
            return True
        return record.levelno >= (user_levels[record.name] or parent.getEffectiveLevel())

    for name in list(parent.manager.loggerDict):
        if name.partition(".")[0] == "rasterio":
            logging.getLogger(name).addFilter(inspect_record)
    return [logging.getLogger(name) for name in _GDAL_LOGGER_NAMES]
