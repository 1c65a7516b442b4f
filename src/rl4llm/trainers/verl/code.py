"""The parts of the installed verl that the audit calls, imported without the packages of its servers."""

# ruff: noqa: F401

from __future__ import annotations

from importlib.util import find_spec

from rl4llm.trainers.versions import importing
from rl4llm.usercode.stubs import stubbed_for

#: What verl imports for its data loaders, servers, queue and models. An installed one is left real.
_UNUSED = (
    *("aiohttp", "cachetools", "datasets", "fastapi", "hydra", "peft", "PIL", "starlette", "torchdata"),
    *("transfer_queue", "uvicorn", "zmq"),
)

with importing("verl"):
    import verl.utils.transferqueue_utils  # first, as it has a fallback of its own for a missing queue

with importing("verl"), stubbed_for("verl", [name for name in _UNUSED if not find_spec(name)]):
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from tensordict import NonTensorStack, TensorDict
    from verl import DataProto
    from verl.plugin.platform import platform_manager
    from verl.plugin.platform.platform_cuda import PlatformCUDA
    from verl.trainer.config import RolloutCorrectionConfig
    from verl.trainer.ppo import core_algos, ray_trainer
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.trainer.ppo.v1 import trainer_base
    from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
    from verl.utils import tensordict_utils
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
    from verl.workers.engine_workers import TrainingWorker
    from verl.workers.utils import padding
    from verl.workers.utils.losses import ppo_loss
