"""Inference-only linear layers and convolutions, with weights that are packed for oneDNN.

This is the only module that calls the private operators ``torch.ops.mkldnn._*``, which are those
that `torch.compile` emits for frozen layers. torch's public linear layer uses MKL, which is much
slower on AMD processors with AVX-512. If torch lacks the operators, or for any tensor that is not
float32 on a CPU, the classes use `torch.nn.functional`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ONEDNN = torch.ops.mkldnn
_ONEDNN_OPERATORS = (
    "_reorder_linear_weight",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_convolution_pointwise",
)
_HAS_AVX = "AVX" in torch.backends.cpu.get_cpu_capability()
HAS_ONEDNN = _HAS_AVX and all(hasattr(_ONEDNN, name) for name in _ONEDNN_OPERATORS)

_TYPICAL_ROW_COUNT = 256  # the input size for which the layout of the weights is optimised
_ROW_COUNT_MULTIPLE = 128


class PackedLinear:
    """Computes ``rows @ weight.T + bias`` with constant weights, and optionally a fused ReLU.

    Parameters
    ----------
    weight : Tensor of shape (n_out, n_in)
    bias : Tensor of shape (n_out,), or None
    has_relu
        Whether to apply a ReLU to the result.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, has_relu: bool = False) -> None:
        self.weight = weight.detach().contiguous()
        self.bias = None if bias is None else bias.detach()
        self.has_relu = has_relu
        self.packed_weight = None
        if _supports_onednn(weight):
            self.packed_weight = _ONEDNN._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.packed_weight is None or torch.is_autocast_enabled("cpu"):
            result = F.linear(rows, self.weight, self.bias)
            return result.relu_() if self.has_relu else result
        activation = "relu" if self.has_relu else "none"
        return _ONEDNN._linear_pointwise.default(
            rows, self.packed_weight, self.bias, activation, [], ""
        )


class PackedConv2d:
    """Computes ``conv2d`` of channels-last images with constant weights, and optionally a ReLU.

    Parameters
    ----------
    weight, bias, stride, padding, dilation, groups
        As in `torch.nn.functional.conv2d`.
    has_relu
        Whether to apply a ReLU to the result.
    input_width
        The width of the images, for which the layout of the weights is optimised.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        stride: tuple[int, int],
        padding: tuple[int, int],
        dilation: tuple[int, int],
        groups: int,
        has_relu: bool,
        input_width: int,
    ) -> None:
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias, self.has_relu = bias, has_relu
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.packed_weight = None
        if _supports_onednn(weight):
            input_height = _TYPICAL_ROW_COUNT + dilation[0] * weight.shape[2]
            input_shape = 1, groups * weight.shape[1], input_height, input_width
            self.packed_weight = _ONEDNN._reorder_convolution_weight(
                self.weight, padding, stride, dilation, groups, input_shape
            )

    def __call__(self, image: Tensor) -> Tensor:
        if self.packed_weight is None or torch.is_autocast_enabled("cpu"):
            result = F.conv2d(
                image, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
            )
            return result.relu_() if self.has_relu else result
        geometry = self.padding, self.stride, self.dilation, self.groups
        activation = "relu" if self.has_relu else "none"
        return _ONEDNN._convolution_pointwise.default(
            image, self.packed_weight, self.bias, *geometry, activation, [], ""
        )


def freeze_linear_layers[Network: nn.Module](network: Network) -> Network:
    """Replace the linear layers of `network` in place with inference-only ones, and return it."""
    for name, child in network.named_children():
        if type(child) is nn.Linear:
            setattr(network, name, _FrozenLinear(child))
        else:
            freeze_linear_layers(child)
    return network


class _FrozenLinear(nn.Module):
    """A `PackedLinear` as a module, for inputs of any rank."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.linear = PackedLinear(layer.weight, layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        row_count = len(rows)
        # oneDNN compiles a kernel for each row count, which takes as long as running it.
        padding = -row_count % _ROW_COUNT_MULTIPLE
        if padding and self.linear.packed_weight is not None:
            rows = torch.cat([rows, rows.new_zeros(padding, rows.shape[1])])
        return self.linear(rows)[:row_count].view(*inputs.shape[:-1], -1)


def _supports_onednn(weight: Tensor) -> bool:
    return HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32
