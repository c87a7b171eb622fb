"""Reading byte ranges of HTTP and S3 URLs, with retries and without leaking tokens.

No message, log record or chained exception contains the query or the password of a URL.

Requests are made in the calling thread, by requests and botocore. fsspec's clients run in a thread
of their own, where the garbage collector deadlocks with h5py while that waits for their bytes.
"""

import io
import logging
import netrc
import os
import posixpath
import re
import threading
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from cachetools import LRUCache, TTLCache

from .errors import GeohsiError, RemoteFileError, ServerUnavailableError, strip_credentials

SOCKET_TIMEOUT_SECONDS = 8
RETRY_TIMEOUT_SECONDS = 18  # after which no further attempt starts
RETRY_DELAYS_SECONDS = (0, 0.1, 0.2, 0.5, 1, 2, 4, 6)

_RETRYABLE_CLIENT_STATUSES = (408, 425, 429)
_MAX_CONNECTION_COUNT = 64
_BLOCK_BYTES = 2**14
_MAX_READAHEAD_BYTES = 2**21
_CACHE_BYTES = 2**24
_MAX_WHOLE_FILE_BYTES = 2**25  # from a server without byte ranges
# These parameters of a query grant access, and change when it is renewed. Others may select a file.
_SIGNATURE_PARAMETER = re.compile(
    r"(x-(amz|goog)-.*|.*token|sig|signature|expires|policy|key-pair-id|awsaccesskeyid|"
    r"s[teprv]|spr|sk[a-z]+)=",
    re.IGNORECASE,
)
_LOGGER_NAMES = ("urllib3.connection", "urllib3.connectionpool")  # which log each URL


@dataclass(frozen=True)
class FileInfo:
    """The size of a remote file, and its ETag and date as `version`, which may be empty."""

    size: int
    version: str
    supports_ranges: bool = field(default=True, repr=False, compare=False)
    request_time: int = field(default_factory=time.perf_counter_ns, repr=False, compare=False)

    @property
    def cache_key(self) -> Hashable:
        """A value that differs for every version of the file."""
        return self.size, self.version or self.request_time


_cache_lock = threading.Lock()
_info_cache: TTLCache[str, FileInfo | None] = TTLCache(maxsize=4096, ttl=30)  # None if absent
_range_cache: LRUCache[Hashable, bytes] = LRUCache(_CACHE_BYTES, getsizeof=len)


def redact_url(url: str) -> str:
    """Return the URL without its query, user and password."""
    return url if _is_s3(url) else re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def quote_url(url: str) -> str:
    """Return the URL without its fragment, and with spaces and non-ASCII characters escaped."""
    return quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]")


def resolve_sibling_url(url: str, relative_path: str) -> str:
    """Return the URL at `relative_path` from the directory of `url`, with the same query."""
    if _is_s3(url):
        key = posixpath.join(url.removeprefix("s3://"), "..", relative_path)
        return f"s3://{posixpath.normpath(key)}"
    parts = urlsplit(url)
    path = urljoin(parts.path, "./" + quote(relative_path, safe="/+=,:@"))
    return parts._replace(path=path).geturl()


def join_url(url: str, name: str) -> str:
    """Return the URL of `name` in the directory `url`, with the same query."""
    path, query = _split_query(url)
    return f"{path.rstrip('/')}/{name if _is_s3(url) else quote(name)}{query}"


def append_suffix(url: str, suffix: str) -> str:
    """Return the URL with `suffix` after its path, and with the same query."""
    path, query = _split_query(url)
    return f"{path}{suffix}{query}"


def clear_info_cache() -> None:
    """Clear the cache of sizes and versions, as each opening of a scene or series must."""
    with _cache_lock:
        _info_cache.clear()


def get_file_info(url: str) -> FileInfo:
    """Return the size and version of a remote file, which are cached for 30 seconds."""
    with _cache_lock:
        info = _info_cache.get(url)
    if info is not None:
        return info
    # A signed URL allows only GET, which also returns the header that is needed next.
    info, data = _call_with_retries(url, partial(_request_range, url, 0, _BLOCK_BYTES))
    _cache_range(((url, info.cache_key), 0, len(data)), data)
    with _cache_lock:
        _info_cache[url] = info
    return info


def url_exists(url: str) -> bool:
    """Return whether a file is served. Many servers answer 403 for a file that they do not have."""
    with _cache_lock, suppress(KeyError):
        return _info_cache[url] is not None
    try:
        get_file_info(url)
    except RemoteFileError:
        with _cache_lock:
            _info_cache[url] = None
        return False
    return True


def fetch_bytes(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """Return a range of a remote file, uncached. A negative `start` counts from its end."""
    info, data = _call_with_retries(url, partial(_request_range, url, start, stop))
    return data if info.supports_ranges else data[start:stop]


def list_files(url: str) -> dict[str, FileInfo] | None:
    """Return the files under a directory by relative path, or None if it cannot be listed."""
    if not _is_s3(url):
        return None
    try:
        return _call_with_retries(url, partial(_request_s3_listing, url))
    except RemoteFileError:
        return None


def get_version_token(url: str) -> object:
    """Return a value that stays equal only while a file, or a directory/, is unchanged."""
    infos = list_files(url) if redact_url(url).endswith("/") else {"": get_file_info(url)}
    if not infos or not all(info.version for info in infos.values()):
        return uuid.uuid4().hex
    parameters = urlsplit(url).query.split("&")
    selectors = [parameter for parameter in parameters if not _SIGNATURE_PARAMETER.match(parameter)]
    return redact_url(url), selectors, sorted(infos.items())


def open_url(url: str) -> "RangeReader":
    """Open a remote file for reading and seeking."""
    info = get_file_info(url)
    reader = RangeReader(partial(_fetch_exact_range, url, info), info.size, (url, info.cache_key))
    if info.supports_ranges:
        return reader
    contents = reader.read_range(0, info.size)
    return RangeReader(lambda start, stop: contents[start:stop], info.size)


class RangeReader(io.RawIOBase):
    """A seekable file of `size` bytes, which `fetch(start, stop)` supplies.

    Small reads fetch aligned blocks, which grow while reading is sequential. Readers with equal
    `cache_key` share what they fetch, since each Dask task opens its file and reads its header.
    """

    def __init__(
        self, fetch: Callable[[int, int], bytes], size: int, cache_key: Hashable = None
    ) -> None:
        self.size = size
        self._fetch = fetch
        self._cache_key = cache_key
        self._position = 0
        self._buffer_start = 0
        self._buffer = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if origins[whence] + offset < 0:
            raise OSError(f"it has only {self.size:,} bytes.")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        if stop <= start:
            return b""
        is_buffered = self._buffer_start <= start and stop <= self._buffer_start + len(self._buffer)
        if is_buffered or stop - start <= _BLOCK_BYTES:
            if not is_buffered:
                self._fill_buffer(start, stop)
            data = self._buffer[start - self._buffer_start : stop - self._buffer_start]
        else:
            data = self.read_range(start, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes ``[start, stop)``, without moving the position."""
        stop = min(stop, self.size)
        if stop <= start:
            return b""
        if self._cache_key is None:
            return self._fetch(start, stop)
        key = (self._cache_key, start, stop)
        with _cache_lock:
            data = _range_cache.get(key)
        if data is None:
            data = self._fetch(start, stop)
            _cache_range(key, data)
        return data

    def _fill_buffer(self, start: int, stop: int) -> None:
        buffer_stop = self._buffer_start + len(self._buffer)
        if self._buffer and self._buffer_start <= start <= buffer_stop:
            kept = self._buffer[start - self._buffer_start :]
            readahead = min(2 * len(self._buffer), _MAX_READAHEAD_BYTES)
            block_count = max(readahead // _BLOCK_BYTES, 1)
            fetched = self.read_range(buffer_stop, buffer_stop + block_count * _BLOCK_BYTES)
            self._buffer_start, self._buffer = start, kept + fetched
        else:
            block_start = start - start % _BLOCK_BYTES
            self._buffer = self.read_range(block_start, stop + -stop % _BLOCK_BYTES)
            self._buffer_start = block_start


def _is_s3(url: str) -> bool:
    return url.startswith("s3:")


def _split_query(url: str) -> tuple[str, str]:
    path = url if _is_s3(url) else re.split("[?#]", url)[0]
    return path, url[len(path) :]


def _cache_range(key: Hashable, data: bytes) -> None:
    if len(data) <= _CACHE_BYTES:
        with _cache_lock:
            _range_cache[key] = data


def _fetch_exact_range(url: str, info: FileInfo, start: int, stop: int) -> bytes:
    """Return a range of the file that `info` describes, and refuse a file that has changed."""
    current, data = _call_with_retries(url, partial(_request_range, url, start, stop))
    if current.size != info.size:
        clear_info_cache()
        raise GeohsiError(f"{redact_url(url)} has changed since it was opened.")
    return data if current.supports_ranges else data[start:stop]


def _call_with_retries[T](url: str, request: Callable[[], T]) -> T:
    """Repeat a request until it succeeds, fails permanently or exceeds the retry timeout."""
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    for delay in RETRY_DELAYS_SECONDS:
        time.sleep(delay)
        try:
            return request()
        except GeohsiError:
            raise
        except Exception as error:  # requests and botocore have dozens of exception types
            status = _get_status(error)
            is_permanent = _is_permanent(error, status)
            reason = f"HTTP status {status}" if status else str(error) or type(error).__name__
        # Errors are raised outside the handler, since a chained exception would show the URL.
        reason = strip_credentials(reason).rstrip(".")
        if is_permanent:
            refusal = RemoteFileError(f"{redact_url(url)} cannot be read: {reason}.")
            refusal.status = status
            raise refusal
        if time.monotonic() > deadline:
            break
    raise ServerUnavailableError(
        f"{redact_url(url)} cannot be read: its server keeps failing ({reason})."
    )


def _get_status(error: Exception) -> int | None:
    """Return the HTTP status behind an error of requests or botocore."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def _is_permanent(error: Exception, status: int | None) -> bool:
    """Return whether repeating the request cannot help. An invalid URL is a ValueError."""
    if status is None:
        return isinstance(error, ValueError)
    return status < 500 and status not in _RETRYABLE_CLIENT_STATUSES


def _request_range(url: str, start: int, stop: int | None) -> tuple[FileInfo, bytes]:
    """Send one request. A server that does not support ranges returns the whole file."""
    last_byte = "" if stop is None else stop - 1
    byte_range = f"bytes={start}" if start < 0 else f"bytes={start}-{last_byte}"
    send_request = _send_s3_request if _is_s3(url) else _send_http_request
    try:
        content_range, version, data = send_request(url, byte_range)
    except Exception as error:
        if _get_status(error) == 416 and start == 0:  # the file is empty
            return FileInfo(0, ""), b""
        raise
    if content_range is None:
        return FileInfo(len(data), version, supports_ranges=False), data
    size = int(content_range.rpartition("/")[2])
    expected_count = len(range(size)[start:stop])
    if len(data) != expected_count:
        raise OSError(f"it sent {len(data):,} of {expected_count:,} bytes")
    return FileInfo(size, version), data


def _send_http_request(url: str, byte_range: str) -> tuple[str | None, str, bytes]:
    """Return the Content-Range, if the response is partial, and the version and the body."""
    names = ("GDAL_HTTP_NETRC_FILE", "GDAL_HTTP_COOKIEFILE")
    session = _create_http_session(os.getpid(), *map(os.environ.get, names))
    parts = urlsplit(url)
    # Given explicitly, the URL's own login takes precedence over that of a netrc file.
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    with session.get(
        url, headers={"Range": byte_range}, auth=login, timeout=SOCKET_TIMEOUT_SECONDS, stream=True
    ) as response:
        headers, is_partial = response.headers, response.status_code == 206
        is_too_large = int(headers.get("Content-Length", 0)) > _MAX_WHOLE_FILE_BYTES
        if response.status_code == 200 and is_too_large and byte_range != "bytes=0-":
            raise GeohsiError(f"The server of {redact_url(url)} sends no byte ranges. Download it.")
        # An error's body is read too, so that the connection can be reused.
        data = b"".join(response.iter_content(_MAX_READAHEAD_BYTES))
        response.raise_for_status()
    version = headers.get("ETag", "") + headers.get("Last-Modified", "")
    return headers["Content-Range"] if is_partial else None, version, data


@lru_cache(maxsize=4)
def _create_http_session(process_id: int, netrc_path: str | None, cookie_path: str | None) -> Any:
    """Return a session for one process. requests itself reads NETRC, proxies and CA bundles."""
    import requests
    from requests.adapters import HTTPAdapter
    from requests.auth import HTTPBasicAuth

    class NetrcAdapter(HTTPAdapter):
        """Gives each request, redirected ones included, its host's login from `netrc_path`."""

        def add_headers(self, request: Any, **options: Any) -> None:
            if netrc_path and "Authorization" not in request.headers:
                with suppress(OSError, netrc.NetrcParseError):  # as curl ignores such a file
                    logins = netrc.netrc(Path(netrc_path).expanduser())
                    if login := logins.authenticators(urlsplit(request.url).hostname):
                        user, _, password = login
                        HTTPBasicAuth(user, password)(request)

    for name in _LOGGER_NAMES:
        logging.getLogger(name).addFilter(_redact_log_record)
    session = requests.Session()
    session.headers.update({"User-Agent": "geohsi", "Accept-Encoding": "identity"})
    for scheme in ("http://", "https://"):
        session.mount(scheme, NetrcAdapter(pool_maxsize=_MAX_CONNECTION_COUNT))
    if cookie_path:
        session.cookies.update(_load_cookies(Path(cookie_path).expanduser()))
    return session


def _load_cookies(path: Path) -> Any:
    """Return the cookies of a Netscape cookie file, as curl and GDAL write it."""
    from http.cookiejar import MozillaCookieJar

    jar = MozillaCookieJar()
    with suppress(OSError):  # the file is absent or empty until a program has logged in
        jar.load(str(path), ignore_discard=True, ignore_expires=True)
    for cookie in jar:
        cookie.expires = cookie.expires or None  # curl gives session cookies the expiry 0
    return jar


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = strip_credentials(record.getMessage()), ()
    return True


def _send_s3_request(url: str, byte_range: str) -> tuple[str | None, str, bytes]:
    """Return the Content-Range, if the response is partial, and the version and the body."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    response = _call_s3("get_object", Bucket=bucket, Key=key, Range=byte_range)
    with closing(response["Body"]) as body:
        return response.get("ContentRange"), response.get("ETag", ""), body.read()


def _request_s3_listing(url: str) -> dict[str, FileInfo]:
    bucket, _, prefix = join_url(url, "").removeprefix("s3://").partition("/")
    infos: dict[str, FileInfo] = {}
    continuation: dict[str, str] = {}
    while True:
        page = _call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **continuation)
        for entry in page.get("Contents", ()):
            infos[entry["Key"].removeprefix(prefix)] = FileInfo(
                entry["Size"], entry.get("ETag", "")
            )
        if not page.get("IsTruncated"):
            return infos
        continuation = {"ContinuationToken": page["NextContinuationToken"]}


def _call_s3(operation: str, **parameters: str) -> Any:
    try:
        from botocore.exceptions import NoCredentialsError, ParamValidationError
    except ImportError as error:
        raise GeohsiError("Reading from s3:// needs botocore: pip install botocore") from error
    if os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester":
        parameters["RequestPayer"] = "requester"
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    try:
        return getattr(_create_s3_client(os.getpid(), settings), operation)(**parameters)
    except NoCredentialsError:
        raise GeohsiError(
            f"s3://{parameters['Bucket']} needs AWS credentials. For a public bucket, set "
            "AWS_NO_SIGN_REQUEST=YES."
        ) from None
    except ParamValidationError:
        raise ValueError("it names no file in a bucket") from None


@lru_cache(maxsize=4)
def _create_s3_client(process_id: int, settings: frozenset[tuple[str, str]]) -> Any:
    """Return a client for one process and one set of AWS environment variables."""
    import botocore.session
    from botocore.config import Config

    unsigned = dict(settings).get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON", "1")
    config = Config(
        signature_version=botocore.UNSIGNED if unsigned else None,
        retries={"total_max_attempts": 1},  # its own would not cover a truncated body
        connect_timeout=SOCKET_TIMEOUT_SECONDS,
        read_timeout=SOCKET_TIMEOUT_SECONDS,
        max_pool_connections=_MAX_CONNECTION_COUNT,
    )
    return botocore.session.get_session().create_client("s3", config=config)
