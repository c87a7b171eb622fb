"""Adapting a function to Typer: option groups, the Dask client, messages and the exit status."""

import inspect
import json
import shlex
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any

import typer

from ..core.errors import Argument, GeohsiError, GeohsiWarning, Message, redact_urls

_CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class CommandResult:
    """What a command prints: `text` by default, and `data` with ``--json``."""

    text: str
    data: dict[str, Any]
    exit_status: int = 0


@dataclass(frozen=True)
class _CommonOptions:
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compute on this Dask cluster.")
    ] = None
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False


def build_callback(function: Callable[..., CommandResult]) -> Callable[..., None]:
    """Return a Typer callback that calls `function` and prints its result.

    Typer has no option groups. Here a parameter whose type is a dataclass is one: each field
    becomes an option, and `function` receives the instance.
    """
    parameters = [*_flatten_parameters(function), *_flatten_parameters(_CommonOptions)]
    option_names = {parameter.name for parameter in parameters}

    def run_command(**values: Any) -> None:
        common = _call_with_groups(_CommonOptions, values)
        with _report_messages(option_names), _connect_to_scheduler(common.scheduler):
            result = _call_with_groups(function, values)
        print(redact_urls(_format_json(result.data) if common.as_json else result.text))
        raise typer.Exit(result.exit_status)

    # Typer reads the help text and the options from these attributes.
    run_command.__doc__ = function.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def print_message(severity: str, message: str) -> None:
    """Print an error or a warning as one line on stderr."""
    line = " ".join(redact_urls(message).split())
    print(f"geohsi: {severity}: {line}", file=sys.stderr)


def format_flag(parameter_name: str) -> str:
    """Return the option for a parameter, such as ``--min-size`` for ``min_size``."""
    return f"--{parameter_name.replace('_', '-')}"


def format_message(message: object, option_names: Collection[str]) -> str:
    """Return a message of the API, with the arguments in `option_names` written as options."""

    def format_argument(argument: Argument) -> str:
        return _format_option(argument) if argument.name in option_names else str(argument)

    return Message(message).format_with(format_argument)


@contextmanager
def prefix_messages(prefix: str) -> Iterator[None]:
    """Start the block's errors and warnings with `prefix`, such as the source that they concern."""
    show_warning = warnings.showwarning

    def show_prefixed_warning(message: Warning | str, *details: Any) -> None:
        show_warning(GeohsiWarning(f"{prefix}: ", message), *details)

    with warnings.catch_warnings():
        warnings.showwarning = show_prefixed_warning  # type: ignore[assignment]
        try:
            yield
        except GeohsiError as error:
            raise GeohsiError(f"{prefix}: ", error) from error


def _format_option(argument: Argument) -> str:
    value = argument.value
    if value is False:
        return format_flag(f"no_{argument.name}")
    if value is True or value is ...:
        return format_flag(argument.name)
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    text = "none" if value is None else str(value)
    return f"{format_flag(argument.name)} {shlex.quote(text)}"


def _flatten_parameters(function: Any) -> Iterator[inspect.Parameter]:
    """Yield the parameters of `function`, with each option group replaced by its fields."""
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _flatten_parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _call_with_groups(function: Any, values: Mapping[str, Any]) -> Any:
    """Call `function` with the flat `values`, building each option group from its fields."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if is_dataclass(parameter.annotation):
            arguments[name] = _call_with_groups(parameter.annotation, values)
        else:
            arguments[name] = values[name]
    return function(**arguments)


@contextmanager
def _report_messages(option_names: Collection[str]) -> Iterator[None]:
    """Print warnings and input errors as single lines. Any other exception keeps its traceback."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print_message("warning", format_message(message, option_names))

    with warnings.catch_warnings():
        warnings.simplefilter("default", GeohsiWarning)
        warnings.showwarning = show_warning
        try:
            yield
        except (GeohsiError, OSError) as error:
            print_message("error", format_message(error, option_names))
            raise typer.Exit(1) from error


def _connect_to_scheduler(address: str | None) -> AbstractContextManager[Any]:
    """Return a context in which Dask computes on the scheduler at `address`, if one is given."""
    if not address:
        return nullcontext()
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise GeohsiError(f"The scheduler at {address} cannot be reached: {error}") from error


def _format_json(data: dict[str, Any]) -> str:
    """Return `data` as JSON, with dates as text, and null for NaN and infinity."""
    finite_data = json.loads(json.dumps(data, default=str), parse_constant=lambda _: None)
    return json.dumps(finite_data, indent=2)
