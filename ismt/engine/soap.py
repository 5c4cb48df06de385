"""SOAP (Vyas et al., 2024): Adam, in a basis in which a layer's gradients are uncorrelated.

A detector's features are strongly correlated, between channels and between neighbouring cells. Adam then spends its
steps on the few directions that dominate, and new layers learn slowly. Here a weight is an (O, A, B) tensor whose two
input axes, channels and cells, each get a basis. The output axis gets none, as that gains nothing.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ismt.engine.ranks import copy_from_main

BETAS = {"SOAP": (0.9, 0.99), "AdamW": (0.9, 0.999)}
# The gradients' covariance is sampled every few steps, and the bases follow it. At first it changes faster.
SAMPLE_PERIOD, EARLY_SAMPLES, COVARIANCE_DECAY = 4, (1, 2, 3), 0.9
BASIS_PERIOD, EARLY_BASES = 100, {2, 5, 10, *range(0, 2000, 20)}
AXES = ("a", "b")
State = dict[str, Tensor]


class Soap(torch.optim.Optimizer):
    """`shapes` holds the `input_axes` of the weights to rotate. Other parameters get plain AdamW.

    That is faster than PyTorch's own on a CPU, which makes contiguous copies of channels-last tensors.
    """

    def __init__(
        self, groups: Iterable[dict[str, Any]], shapes: dict[Tensor, tuple[int, int, int]], betas: tuple[float, float]
    ) -> None:
        super().__init__(groups, {"fused": True})  # so that loaded step counts go to the device
        self._shapes, self._betas = shapes, betas

    @torch.no_grad()
    def take_step(self, step: int) -> None:
        for group in self.param_groups:
            gradients = {p: self._gradient(p, step) for p in group["params"] if p.grad is not None}
            # Adam moves a plain parameter in place. For a rotated one it moves zeros, which are then turned back.
            moved = {p: torch.zeros_like(g) if p in self._shapes else self._folded(p, p) for p, g in gradients.items()}
            means, squares, counts = ([self.state[p][key] for p in moved] for key in ("exp_avg", "exp_avg_sq", "step"))
            adamw(
                [*moved.values()], [*gradients.values()], means, squares, [], counts, fused=True, amsgrad=False,
                maximize=False, beta1=self._betas[0], beta2=self._betas[1], lr=group["lr"],
                weight_decay=group["weight_decay"], eps=1e-8,
            )  # fmt: skip
            for parameter in moved.keys() & self._shapes.keys():
                state = self.state[parameter]
                weights = self._folded(parameter, parameter).mul_(1 - group["lr"] * group["weight_decay"])
                weights += rotate(moved[parameter], state["basis_a"].T, state["basis_b"].T)

    def _folded(self, parameter: Tensor, values: Tensor) -> Tensor:
        """A view of a parameter or its gradient: (O, A, B) if it is rotated, else flat."""
        return (values.permute(0, 2, 3, 1) if values.dim() == 4 else values).view(self._shapes.get(parameter, (-1,)))

    def _state(self, parameter: Tensor) -> State:
        if not (state := self.state[parameter]):
            like = self._folded(parameter, parameter)
            state.update(step=like.new_zeros(()), exp_avg=torch.zeros_like(like), exp_avg_sq=torch.zeros_like(like))
            for axis, size in zip(AXES, like.shape[1:], strict=False):
                state[f"covariance_{axis}"] = like.new_zeros(size, size)
                state[f"basis_{axis}"] = torch.eye(size, device=like.device)
        return state

    def _gradient(self, parameter: Tensor, step: int) -> Tensor:
        assert parameter.grad is not None
        gradient, state = self._folded(parameter, parameter.grad), self._state(parameter)
        if parameter not in self._shapes:
            return gradient
        if step % SAMPLE_PERIOD == 0 or step in EARLY_SAMPLES:
            for axis, rows in zip(AXES, (gradient.mT.flatten(0, 1), gradient.flatten(0, 1)), strict=True):
                state[f"covariance_{axis}"].addmm_(rows.T, rows, beta=COVARIANCE_DECAY)
        if step % BASIS_PERIOD == 0 or step in EARLY_BASES:
            renew_bases(state)
        return rotate(gradient, state["basis_a"], state["basis_b"])


def input_axes(weight: Tensor, cells: int) -> tuple[int, int, int]:
    """A weight's (O, A, B) in memory order. A convolution is channels-last; a layer on pooled regions is not."""
    if weight.dim() == 4:
        return len(weight), weight[0, 0].numel(), weight.shape[1]
    inputs = weight[0].numel()
    return (len(weight), inputs // cells, cells) if inputs % cells == 0 else (len(weight), 1, inputs)


def renew_bases(state: State) -> None:
    """Take the covariances' eigenvectors as the bases, and carry Adam's moments over to them."""
    bases = [eigenvectors(state[f"covariance_{axis}"]) for axis in AXES]
    copy_from_main([basis.view(-1) for basis in bases])  # eigenvectors are not unique, and replicas must stay equal
    turns = [state[f"basis_{axis}"].T @ basis for axis, basis in zip(AXES, bases, strict=True)]
    state["exp_avg"] = rotate(state["exp_avg"], *turns)
    state["exp_avg_sq"] = rotate(state["exp_avg_sq"], *(turn.square() for turn in turns))
    state.update({f"basis_{axis}": basis for axis, basis in zip(AXES, bases, strict=True)})


def eigenvectors(covariance: Tensor) -> Tensor:
    if len(covariance) == 1:
        return torch.ones_like(covariance)
    return torch.linalg.eigh(covariance.double())[1].float().contiguous()


def rotate(values: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The coordinates of (O, A, B) values in the bases whose vectors are the columns of `a` and `b`."""
    values = values @ b
    return torch.bmm(a.T.expand(len(values), -1, -1), values) if len(a) > 1 else values
