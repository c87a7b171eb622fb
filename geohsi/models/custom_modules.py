"""Finding, by trial calls, how the user's module takes its input."""

import copy
import inspect
import warnings

import torch
from torch import Tensor, nn

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list, get_option
from ..networks.encoder import SERIES_LAYOUTS, SeriesAdapter
from ..networks.layers import are_probabilities
from ..networks.window_adapter import LAYOUTS, WindowAdapter
from .targets import Target

_PROBE_BATCH_SIZE = 3


def wrap_window_module(
    network: nn.Module,
    window: int,
    channel_counts: tuple[int, ...],
    target: Target,
    layout: str | None,
    *,
    is_trained: bool = False,
) -> WindowAdapter:
    """Return a copy of a module in the adapter under which it gives the target's outputs.

    Parameters
    ----------
    network, window
        The user's module, and the width of its windows.
    channel_counts
        The number of spectral channels and, if there are any, of LiDAR layers.
    target
        Gives the expected number of outputs.
    layout
        A key of `LAYOUTS`, or None to try each.
    is_trained
        Trained weights depend on one layout, so no default is assumed if several work.
    """
    network, title = _copy_for_probing(network), type(network).__name__
    errors, wrong_sizes = [], []
    for input_sizes in dict.fromkeys(_list_input_splits(network, channel_counts)):
        outputs: dict[str, Tensor] = {}
        for name in _list_layouts(layout, LAYOUTS):
            adapter = WindowAdapter(network, window, input_sizes, name)
            shapes = _format_shapes(input_sizes, window, name)
            output = _try_call(
                adapter, adapter.generate_noise(_PROBE_BATCH_SIZE, sum(input_sizes), window, window)
            )
            if isinstance(output, str):
                errors.append(f"on {shapes}: {output}")
            elif output.shape[1] != target.output_count:
                wrong_sizes.append(f"{output.shape[1]} values for {shapes}")
            elif not any(torch.allclose(output, other, atol=1e-7) for other in outputs.values()):
                outputs[name] = output
            if "NCHW" in outputs and not is_trained:
                break
        if len(outputs) > 1:
            choices = (f"{n} {_format_shapes(input_sizes[:1], window, n)}" for n in outputs)
            raise GeohsiError(
                f"{title} accepts several layouts, with different results: {format_list(choices)}. "
                "Name the one that it was written for with ",
                Argument("layout"),
                ".",
            )
        if outputs:
            if sum(input_sizes) < sum(channel_counts):
                message = f"{title} takes only the spectra, so the LiDAR is left out."
                warnings.warn(message, GeohsiWarning, stacklevel=2)
            name, output = outputs.popitem()
            return WindowAdapter(
                network, window, input_sizes, name, softmax=are_probabilities(output)
            )
    if wrong_sizes:
        raise GeohsiError(f"The network gives {wrong_sizes[0]}, but {_describe_outputs(target)}.")
    raise GeohsiError(
        f"The network fails {'; '.join(errors)}. ",
        Argument("window"),
        " and ",
        Argument("components"),
        " set those sizes.",
    )


def wrap_series_module(
    network: nn.Module, day: Tensor, band_count: int, target: Target, layout: str | None
) -> SeriesAdapter:
    """Return a copy of a module in the first layout under which it gives the target's outputs."""
    series, failures = torch.randn(_PROBE_BATCH_SIZE, len(day), band_count), []
    for name in _list_layouts(layout, SERIES_LAYOUTS):
        adapter = SeriesAdapter(_copy_for_probing(network), day, name).eval()
        output = _try_call(adapter, series)
        subject = f"On {name}, (N, {format_list(SERIES_LAYOUTS[name](series).shape[1:])}), it"
        if isinstance(output, str):
            failures.append(f"{subject} fails: {output}.")
        elif output.shape[1] != target.output_count:
            failures.append(
                f"{subject} gives {output.shape[1]} values, but {_describe_outputs(target)}."
            )
        else:
            adapter.softmax = are_probabilities(output)
            return adapter
    raise GeohsiError(
        Argument("network", subject=True),
        f" does not fit {len(day)} dates of {band_count} bands. {' '.join(failures)}",
    )


def _copy_for_probing(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network).cpu().float().eval()


@torch.no_grad()
def _try_call(module: nn.Module, inputs: Tensor) -> Tensor | str:
    """Return the module's output, or the first line of its error."""
    try:
        return module(inputs)
    except Exception as error:  # the user's code may raise anything
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _list_layouts(layout: str | None, layouts: dict) -> list[str]:
    if layout is None:
        return list(layouts)
    return [get_option("layout", layout, {name.lower(): name for name in layouts})]


def _list_input_splits(network: nn.Module, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the ways to pass spectra and LiDAR: as two arguments, joined, or the spectra alone."""
    parameters = inspect.signature(network.forward).parameters.values()
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    single_argument_splits = [(sum(sizes),), sizes[:1]]
    # A second argument with another default than None is a setting, not an input.
    if len(positional) > 1 and positional[1].default in (None, positional[1].empty):
        return single_argument_splits if "mask" in positional[1].name else [sizes]
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        return [sizes, *single_argument_splits]
    return single_argument_splits


def _format_shapes(input_sizes: tuple[int, ...], window: int, layout: str) -> str:
    spectra, *lidar = (torch.empty(1, size, window, window, device="meta") for size in input_sizes)
    tensors = LAYOUTS[layout](spectra), *lidar
    return " and ".join(f"(N, {format_list(tensor.shape[1:])})" for tensor in tensors)


def _describe_outputs(target: Target) -> str:
    return "values need 1" if target.output_count == 1 else f"there are {target}"
