"""The optimizer and its schedule. The rate is a function of the step alone, so it needs no saved state."""

import math

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params

from ismt.engine.soap import BETAS, Soap, input_axes
from ismt.modeling.meta_arch import InteractiveRCNN


class Solver:
    def __init__(self, cfg: CfgNode, model: InteractiveRCNN) -> None:
        self._cfg = solver = cfg.SOLVER
        body = set(model.get_submodule("backbone.bottom_up").parameters())
        groups = [
            {**group, "params": parameters, "lr": group["lr"] * factor}
            for group in get_default_optimizer_params(
                model, solver.BASE_LR, solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM, solver.BIAS_LR_FACTOR,
                solver.WEIGHT_DECAY_BIAS,
            )
            for in_body, factor in ((False, 1.0), (True, solver.BACKBONE_LR_FACTOR))
            if (parameters := [p for p in group["params"] if (p in body) == in_body])
        ]  # fmt: skip
        self._rates = [group["lr"] for group in groups]
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._parameters = {names[parameter]: parameter for group in groups for parameter in group["params"]}
        self.optimizer: torch.optim.Optimizer
        if solver.OPTIMIZER in BETAS:
            # The pretrained backbone learns no faster for SOAP, and has most of the weights.
            candidates = self._parameters.values() if solver.OPTIMIZER == "SOAP" else ()
            cells = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION**2
            shapes = {p: input_axes(p, cells) for p in candidates if p.dim() > 1 and p not in body}
            self.optimizer = Soap(groups, shapes, BETAS[solver.OPTIMIZER])
        else:
            self.optimizer = torch.optim.SGD(groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True)
        self.scaler = torch.amp.GradScaler(model.device.type, 2.0**10, enabled=model.precision == "fp16")

    def backward(self, loss: torch.Tensor) -> None:
        self.scaler.scale(loss).backward()

    def gradient_norm(self) -> torch.Tensor:
        """Call once a step, after the last backward pass. It is not finite if any gradient is not."""
        self.scaler.unscale_(self.optimizer)
        return torch.stack(torch._foreach_norm(self._gradients())).norm()

    def step(self, step: int, gradient_norm: float) -> None:
        clip = self._cfg.CLIP_GRADIENTS
        if clip.ENABLED and gradient_norm > clip.CLIP_VALUE:
            torch._foreach_mul_(self._gradients(), clip.CLIP_VALUE / gradient_norm)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor(self._cfg, step)
        if isinstance(self.optimizer, Soap):
            self.optimizer.take_step(step)
        else:
            self.optimizer.step()

    def clear(self) -> None:
        self.scaler.update()
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, dict]:
        """By name, because a change of weight decay or of rates regroups the parameters."""
        moments = {
            name: {kind: value.cpu() for kind, value in self.optimizer.state.get(parameter, {}).items()}
            for name, parameter in self._parameters.items()
        }
        return {"moments": moments, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, dict]) -> None:
        """Rates and weight decay stay the config's."""
        moments = dict(enumerate(state["moments"][name] for name in self._parameters))
        self.optimizer.load_state_dict(
            {**self.optimizer.state_dict(), "state": {k: v for k, v in moments.items() if v}}
        )
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]


def rate_factor(solver: CfgNode, step: int) -> float:
    """The share of the base rate at a step. Warm-up takes at most a fifth of the run, so short runs get past it."""
    warm_up = min(solver.WARMUP_ITERS, solver.MAX_ITER // 5)
    factor = solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * step / warm_up if step < warm_up else 1.0
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        return factor * (1 + math.cos(math.pi * step / solver.MAX_ITER)) / 2
    if solver.DECAY_SHARE:
        factor *= min(1.0, (1 - step / solver.MAX_ITER) / solver.DECAY_SHARE)
    return factor * solver.GAMMA ** sum(step >= drop for drop in solver.STEPS)
