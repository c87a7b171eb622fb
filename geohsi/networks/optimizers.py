"""AdamW without `torch.optim.Optimizer`, whose first use imports the compiler for two seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


class FusedAdamW:
    """The update of `torch.optim.AdamW` with ``fused=True`` and its default betas and epsilon."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        self.param_groups = [{"lr": lr}]  # where a schedule sets the rate of any optimiser
        self._parameters, self._weight_decay = list(parameters), weight_decay
        self._states: dict[nn.Parameter, tuple[Tensor, Tensor, Tensor]] = {}

    def zero_grad(self) -> None:
        """Discard the gradients."""
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        gradients = {one: one.grad for one in self._parameters if one.grad is not None}
        if not gradients:
            return
        means, squares, step_counts = zip(*map(self._get_state, gradients), strict=True)
        adamw(
            list(gradients),
            list(gradients.values()),
            list(means),
            list(squares),
            [],
            list(step_counts),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.param_groups[0]["lr"],
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _get_state(self, parameter: nn.Parameter) -> tuple[Tensor, Tensor, Tensor]:
        """Return the moving means of the gradient and of its square, and the step count."""
        if parameter not in self._states:
            mean, square = torch.zeros_like(parameter), torch.zeros_like(parameter)
            self._states[parameter] = mean, square, parameter.new_zeros((), dtype=torch.float32)
        return self._states[parameter]
