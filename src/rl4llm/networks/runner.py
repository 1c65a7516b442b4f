"""Running a user's Hugging Face model without changing it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl4llm.errors import UsageError
from rl4llm.usercode.loading import describe

Ids: TypeAlias = tuple[int, ...]
# Values that stand in for some of the model's parameters, by name.
Weights: TypeAlias = Mapping[str, Tensor]


class Runner:
    """A model in evaluation mode, under the autocast that was in force when this was made.

    Attributes:
        parameters: the model's own, by name.
        dtype: the narrowest precision in which it holds a weight or multiplies a matrix.
        last_only: the options that spare the head all positions but the last, if the model has them.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.device: torch.device = next(model.parameters()).device
        kind = self.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        trims = "logits_to_keep" in inspect.signature(inner.forward).parameters
        self.last_only = {"logits_to_keep": 1} if trims else {}
        # Accelerate puts its autocast inside the model's `forward`, where only a trial can see it.
        with self.running(), _Products() as products:
            self.try_on((0,))
        held = {each.dtype for each in self.parameters.values() if each.is_floating_point()}
        self.dtype: torch.dtype = max(held | products.dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @contextmanager
    def running(self, gradients: bool = False) -> Iterator[None]:
        """Dropout off. Arithmetic outside the model keeps its digits, whatever the caller's autocast."""
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
                torch.autocast(self.device.type, enabled=False),
            ):
                yield
        finally:
            for module, training in modes:
                module.training = training

    def forward(self, weights: Weights, **inputs: Any) -> Any:
        """The model's output with these stand-ins for its parameters. Call it inside `running`."""
        inputs["return_dict"] = True
        with torch.autocast(
            self.device.type, self._autocast, self._autocast is not None, cache_enabled=False
        ):
            return functional_call(self.model, dict(weights), (), inputs) if weights else self.model(**inputs)

    def frozen(self) -> dict[str, Tensor]:
        """Stand-ins without a gradient for the parameters that have one."""
        return {name: each.detach() for name, each in self.parameters.items() if each.requires_grad}

    def try_on(self, ids: Sequence[int]) -> Tensor:
        """The logits after these tokens from one plain pass, with any failure as one line."""
        try:
            tokens = torch.tensor([ids], device=self.device)
            return self.forward({}, input_ids=tokens, use_cache=False, **self.last_only).logits[0, -1]
        except Exception as error:
            raise UsageError(
                f"the model failed on a prompt of {len(ids):,} tokens ({describe(error)}): "
                "give a causal language model, and prompts that fit its context"
            ) from error

    def free_bytes(self, on_cpu: int) -> int:
        """The memory that one batch may take: a third of what a GPU has free, or else `on_cpu`."""
        return torch.cuda.mem_get_info(self.device)[0] // 3 if self.device.type == "cuda" else on_cpu


class _Products(TorchFunctionMode):
    """Collects the precisions of linear layers' outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (functional.linear, torch.addmm):
            self.dtypes.add(result.dtype)
        return result


def cache_of(output: Any) -> dict[str, Any]:
    """The output's cache, under the keyword by which this version of transformers takes it back."""
    key = "cache" if "cache" in output else "past_key_values"
    return {key: output[key]}


def wide(dtype: torch.dtype) -> torch.dtype:
    """At least float32: sums over thousands of terms need more digits than a 16-bit model's own."""
    return torch.promote_types(dtype, torch.float32)
