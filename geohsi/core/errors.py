"""Errors and warnings about the user's input, and the argument checks that raise them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Integral

_URL = re.compile(r"(https?|s3)://")
_URL_IN_TEXT = re.compile(r"\b(https?|s3):/")  # pathlib collapses the double slash
# The user information or the query of a URL. GDAL's messages may hold only the last path segment,
# so a query is recognised by its question mark alone.
_CREDENTIALS = re.compile(
    r"""(?:(?<=://)|(?<=tp:/)|(?<=tps:/))[^/\s]*@|(?<=[\w/])\?[^\s'"]*[^\s'",.:;)]"""
)


@dataclass(frozen=True)
class Argument:
    """A reference to an argument in a message, which the command line formats as an option.

    Attributes
    ----------
    name, value
        Formatted as ``check=False``, or as ``lidar=`` without a value.
    subject
        Format the bare name, as the subject of a sentence.
    to
        The function that takes the argument, as in ``nodata=0 to open_scene``.
    """

    name: str
    value: object = ...
    subject: bool = False
    to: str = ""

    def __str__(self) -> str:
        value = "" if self.value is ... else repr(self.value)
        text = self.name if self.subject else f"{self.name}={value}"
        return f"{text} to {self.to}" if self.to else text


class Message(Exception):
    """A sequence of strings and `Argument` objects. Nested messages are flattened."""

    def __init__(self, *parts: object) -> None:
        flattened: list[object] = []
        for part in parts:
            if isinstance(part, Message):
                flattened.extend(part.args)
            else:
                flattened.append(part if isinstance(part, Argument) else redact_urls(str(part)))
        super().__init__(*flattened)

    def __str__(self) -> str:
        return self.format_with(str)

    @property
    def argument(self) -> str | None:
        """The name of the first argument that the message refers to."""
        return next((part.name for part in self.args if isinstance(part, Argument)), None)

    def format_with(self, format_argument: Callable[[Argument], str]) -> str:
        """Return the text, with each `Argument` formatted by `format_argument`."""
        return "".join(
            format_argument(part) if isinstance(part, Argument) else str(part) for part in self.args
        )


class GeohsiError(Message):
    """Base class of the errors that the user's input causes."""


class RemoteFileError(GeohsiError):
    """A server does not have a file, or denies access to it."""

    status: int | None = None  # the HTTP status code


class ServerUnavailableError(GeohsiError):
    """Requests to a server failed until the retry timeout."""


_warning_logs: ContextVar[tuple[list[Message], ...]] = ContextVar("warning_logs", default=())


class GeohsiWarning(Message, UserWarning):
    """Part of the user's input was ignored, or could not be verified."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*parts)
        for log in _warning_logs.get():
            log.append(self)


@contextmanager
def record_warnings() -> Iterator[list[Message]]:
    """Yield a list of the `GeohsiWarning` objects of the block, whatever the warning filters."""
    log: list[Message] = []
    token = _warning_logs.set((*_warning_logs.get(), log))
    try:
        yield log
    finally:
        _warning_logs.reset(token)


@contextmanager
def rename_arguments(**new_names: str) -> Iterator[None]:
    """Rename the arguments in errors of the block, as in ``variable="lidar_variable"``."""
    try:
        yield
    except GeohsiError as error:
        error.args = tuple(
            replace(part, name=new_names.get(part.name, part.name))
            if isinstance(part, Argument)
            else part
            for part in error.args
        )
        raise


@contextmanager
def wrap_read_errors(source: object, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `OSError`, `ValueError` and `error_types` to a `GeohsiError` that names `source`."""
    error_types += (OSError, ValueError)
    try:
        yield
    except error_types as error:
        if any(isinstance(part, Argument) for part in error.args):
            raise GeohsiError(f"{source} cannot be read: ", *error.args) from None
        message = f"{source} cannot be read: {error.__cause__ or error}"
        cause = _redact_exception(error) if _URL_IN_TEXT.search(message) else error
        raise GeohsiError(message) from cause


def is_url(source: object) -> bool:
    """Return whether `source` is an HTTP, HTTPS or S3 URL."""
    return isinstance(source, str) and bool(_URL.match(source))


def strip_credentials(text: str) -> str:
    """Remove everything from `text` that looks like a URL's query, user name or password."""
    return _CREDENTIALS.sub("", text)


def redact_urls(text: str) -> str:
    """Apply `strip_credentials` if `text` contains a URL."""
    return strip_credentials(text) if _URL_IN_TEXT.search(text) else text


def _redact_exception(error: BaseException) -> BaseException:
    """Return `error` without its chained exceptions and without credentials in its message."""
    error.__cause__ = error.__context__ = None
    error.args = tuple(
        strip_credentials(part) if isinstance(part, str) else part for part in error.args
    )
    return error if strip_credentials(str(error)) == str(error) else OSError(type(error).__name__)


def build_argument_error(argument: str, expected: str, value: object) -> GeohsiError:
    """Return the error for an argument whose value is not what is `expected`."""
    return GeohsiError(Argument(argument, subject=True), f" must be {expected}, not {value!r}.")


def get_option[T](argument: str, name: str, options: Mapping[str, T]) -> T:
    """Return ``options[name]``, ignoring the case of `name`, or raise an error that lists them."""
    if not isinstance(name, str) or name.lower() not in options:
        raise build_argument_error(argument, f"one of {format_list(map(repr, options), 12)}", name)
    return options[name.lower()]


def check_integer(argument: str, value: object, minimum: int = 1, *, odd: bool = False) -> int:
    """Return `value` as an int, or raise an error if it is not an integer from `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum or (odd and value % 2 == 0):
        kind = "an odd" if odd else "a whole"
        raise build_argument_error(argument, f"{kind} number from {minimum}", value)
    return int(value)


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Join up to `limit` items with commas, and count the rest."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder


def format_heading(key: str) -> str:
    """Convert a snake_case key to a heading."""
    return key.replace("_", " ").capitalize().replace("Lidar", "LiDAR").replace("Crs", "CRS")
