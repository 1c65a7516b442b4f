"""Where a model's parameters live, and so how one group's gradient is taken and added up over ranks."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.isolation import gradients_set_aside, graph_leaves, graph_nodes, isolated
from rl4llm.probe.ranks import Ranks

Gradient = list[Tensor | None]
# Numbers in one all-reduce.
_BUCKET = 2**24


class Layout:
    """One process, which holds every parameter.

    Attributes:
        lockstep: Whether every rank must take part in every pass.
        weight: What this rank's sums of squares count for in their total over ranks.
    """

    lockstep = False
    weight = 1.0

    def __init__(self, model: nn.Module, ranks: Ranks, stack: ExitStack) -> None:
        self.ranks = ranks
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise CannotMeasureError("the model has no trainable parameters")
        stack.enter_context(gradients_set_aside(self.parameters))

    def gradient(self, losses: Iterable[Tensor], scale: float, retain_graph: bool) -> Gradient:
        """What this rank holds of the gradient of `scale` times the losses' sum. None stands for zeros."""
        for loss in losses:
            if loss.requires_grad:
                self._backward(loss * scale, retain_graph)
            del loss  # A retained graph must not outlive its turn.
        parts = [None if p.grad is None else self.local(p.grad) for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return parts

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a parameter or of its gradient."""
        return tensor

    def summed(self, gradient: Gradient) -> Iterable[Tensor | None]:
        """What `gradient` gave, with the other ranks' losses added."""
        return gradient

    def total(self, sums: Tensor) -> Tensor:
        """Sums over all parameters, from those over this rank's part of what `summed` gave."""
        return sums

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        """Add to the parameters' gradients and to no other: the loss may also train a critic.

        It uses `backward`, because `autograd.grad` cannot see the parameters in a reentrant checkpoint.
        """
        own = set(self.parameters)
        with gradients_set_aside([leaf for leaf in graph_leaves(loss) if leaf not in own]):
            torch.autograd.backward(loss, retain_graph=retain_graph)


class Replicas(Layout):
    """Every rank holds every parameter, as under DDP. The passes need no communication.

    DDP's hooks sit on the parameters and would all-reduce, so the passes run on twins in the same memory.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, stack: ExitStack) -> None:
        super().__init__(model, ranks, stack)
        self._require_equal_weights()
        self._originals = self.parameters
        twins = {p: nn.Parameter(p.detach()) for p in self._originals}
        self.parameters = list(twins.values())
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter in twins:
                    stack.callback(setattr, module, name, parameter)
                    setattr(module, name, twins[parameter])

        def unwrapped(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper.module(*args, **kwargs)

        stack.enter_context(mock.patch.object(nn.parallel.DistributedDataParallel, "forward", unwrapped))

    def summed(self, gradient: Gradient) -> Iterator[Tensor]:
        bucket: list[Tensor] = []
        for index, (parameter, part) in enumerate(zip(self.parameters, gradient, strict=True), 1):
            part = torch.zeros_like(parameter) if part is None else part.to_dense()
            bucket.append(part.to(torch.promote_types(part.dtype, torch.float32)))
            if index == len(gradient) or sum(map(torch.numel, bucket)) >= _BUCKET:
                flat = torch.cat([each.flatten() for each in bucket])
                shapes, bucket = [each.shape for each in bucket], []
                dist.all_reduce(flat)
                yield from map(Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes)

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        """A graph from before the twins, or through a critic, has hooks that only `autograd.grad` avoids."""
        if any("DDPSink" in node.name() for node in graph_nodes(loss)):
            raise CannotMeasureError(
                "with DDP's static_graph or find_unused_parameters, group_loss must call the model itself"
            )
        own = set(self.parameters)
        if all(leaf in own or not isinstance(leaf, nn.Parameter) for leaf in graph_leaves(loss)):
            super()._backward(loss, retain_graph)
            return
        inputs = [*self.parameters, *self._originals]
        parts = torch.autograd.grad(loss, inputs, retain_graph=retain_graph, allow_unused=True)
        for twin, part in zip(2 * self.parameters, parts, strict=True):
            if part is not None:
                twin.grad = part if twin.grad is None else twin.grad + part

    def _require_equal_weights(self) -> None:
        """Under any other kind of parallelism the ranks hold different numbers."""
        if any(hasattr(p, "placements") or hasattr(p, "ds_id") for p in self.parameters):
            raise CannotMeasureError("the weights are split over ranks, and only DDP and FSDP2 are supported")
        with torch.no_grad():
            samples = torch.cat([p.flatten()[:8].float().cpu() for p in self.parameters]).nan_to_num()
        first, *others = self.ranks.gather(samples)
        if not all(each.shape == first.shape and torch.allclose(each, first, 1e-2, 1e-4) for each in others):
            raise CannotMeasureError("the ranks hold different weights, and only DDP and FSDP2 are supported")


class Shards(Layout):
    """Each rank holds a slice of every parameter, under FSDP2. Its backward pass adds up over the ranks."""

    lockstep = True

    def __init__(self, model: nn.Module, ranks: Ranks, stack: ExitStack) -> None:
        modules: list[Any] = [module for module in model.modules() if _is_fsdp2(module)]
        if not hasattr(modules[0], "reset_iter_state"):
            raise CannotMeasureError(
                f"FSDP2 in torch {torch.__version__} cannot recover from a failed pass; it can in torch 2.13"
            )
        self._groups = [group for module in modules for group in module._get_fsdp_state()._fsdp_param_groups]
        accumulating = not all(group.reduce_grads and group.all_reduce_grads for group in self._groups)
        if accumulating or not modules[0]._get_fsdp_state()._state_ctx.is_last_backward:
            raise CannotMeasureError(
                "FSDP2 is between micro-batches; call the probe while gradient sync is on"
            )
        for module in modules:
            module.reshard()
        super().__init__(model, ranks, stack)
        self.weight = 1 / _copies(self.parameters, ranks.size)
        divisors = {group.gradient_divide_factor or ranks.size for group in self._groups}
        if len(divisors) > 1:
            raise CannotMeasureError("FSDP2 divides the gradients of different modules by different factors")
        self._divisor = divisors.pop()
        # A reference model or a critic that the loss calls must be put back too.
        called = dict.fromkeys(modules)
        stack.callback(_reshard, model, called)
        stack.enter_context(
            nn.modules.module.register_module_forward_pre_hook(
                lambda module, _: called.setdefault(module) if _is_fsdp2(module) else None
            )
        )

    def gradient(self, losses: Iterable[Tensor], scale: float, retain_graph: bool) -> Gradient:
        parts = super().gradient(losses, scale, retain_graph)
        return [None if part is None else part.mul_(self._divisor) for part in parts]

    def local(self, tensor: Any) -> Tensor:
        return tensor.detach().to_local()

    def total(self, sums: Tensor) -> Tensor:
        return self.weight * torch.stack(self.ranks.gather(sums)).sum(0)

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        own = {getattr(p, "_unsharded_param", None) for group in self._groups for p in group.fsdp_params}
        if any(isinstance(leaf, nn.Parameter) and leaf not in own for leaf in graph_leaves(loss)):
            raise CannotMeasureError("under FSDP2 the loss must train this model alone; detach the critic")
        super()._backward(loss, retain_graph)


@contextmanager
def borrowed(model: nn.Module, ranks: Ranks) -> Iterator[Layout]:
    """The model for extra passes, which leave no trace on it however the block ends."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise CannotMeasureError("FSDP1 holds the gradients itself; FSDP2 is supported")
    kind = Shards if any(map(_is_fsdp2, model.modules())) else Replicas if ranks.size > 1 else Layout
    with isolated(model), ExitStack() as stack:
        yield kind(model, ranks, stack)


def _is_fsdp2(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _copies(parameters: Sequence[Any], size: int) -> int:
    """How many ranks hold each slice: more than one under hybrid sharding."""
    copies = set()
    for parameter in parameters:
        *outer, inner = getattr(parameter, "placements", [None])
        plain = inner is not None and inner.is_shard() and all(each.is_replicate() for each in outer)
        copies.add(math.prod(parameter.device_mesh.shape[:-1]) if plain else 0)
        if not plain or parameter.device_mesh.size() != size or len(copies) > 1:
            raise CannotMeasureError(
                "FSDP2 must shard every trainable parameter over all ranks, with no other parallelism"
            )
    return copies.pop()


def _reshard(model: nn.Module, modules: Iterable[Any]) -> None:
    """A pass that failed leaves whole parameters behind, with part of a gradient on them."""
    model.zero_grad()
    for module in modules:
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()
