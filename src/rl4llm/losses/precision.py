"""Running code that is written for half precision in float32, so that its formula shows through.

bfloat16 keeps three digits: too few to tell one ratio rule from another, or a fault from rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_HALVES = (torch.bfloat16, torch.float16)
_CASTS = (torch.Tensor.bfloat16, torch.Tensor.half)


class Lifted(TorchFunctionMode):
    """Inside it, float32 stands in for half precision."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _CASTS:
            func = torch.Tensor.float
        args, kwargs = _lifted(args), {key: _lifted(x) for key, x in (kwargs or {}).items()}
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)


def _lifted(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_lifted, value))
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if not isinstance(dtype, torch.dtype) or dtype not in _HALVES:
        return value
    return torch.float32 if value is dtype else value.float()
