"""Exact bias, variance and fixed points of the gradient estimators used to post-train language models."""

import lazy_loader

import rl4llm.losses.spellings  # These two add torch losses and trainers to the resolver.
import rl4llm.trainers.spellings  # noqa: F401

__version__ = "0.2.0"

# The public names stand in __init__.pyi. Each is imported when it is first used, so a command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
