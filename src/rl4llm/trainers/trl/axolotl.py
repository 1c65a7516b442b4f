"""An axolotl configuration as TRL's options: its `trl:` block, and the few others that reach TRL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.losses.target import Key
from rl4llm.trainers.config_values import show
from rl4llm.trainers.trl import keys

_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("GRPO", {}),
    "gdpo": ("GRPO", {"multi_objective_aggregation": "normalize_then_sum"}),
    "dpo": ("DPO", {}),
    "ipo": ("DPO", {"loss_type": "ipo"}),
}
_RENAMED = {
    "rl_beta": "beta",
    "micro_batch_size": "per_device_train_batch_size",
    **{f"dpo_{name}": name for name in ("beta", "loss_type", "label_smoothing", "use_weighting")},
    **{name: name for name in ("gradient_accumulation_steps", "lora_dropout", "neftune_noise_alpha")},
}
_IRRELEVANT = (
    r"base_model.*|(model|tokenizer|processor)_type|special_tokens|tokens|adapter|peft_.*|strict|vllm"
    r"|(test_)?datasets?(_.*)?|val_set_size|sequence_len|pad_to_sequence_len|skip_prepare_dataset|train_on_inputs"
    r"|num_epochs|optimizer|lr_scheduler|(evals|saves)_per_epoch|(flash|flex|sdp|xformers)_attention"
    r"|float16|bfloat16|early_stopping_patience|loss_watchdog_.*|use_(wandb|tensorboard|mlflow|comet)"
    r"|auto_resume_from_checkpoints|reward_processing_classes|reward_num_workers"
)


def recognises(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("trl"), Mapping) or ("rl" in config and "base_model" in config)


def translate(config: Mapping[str, Any]) -> tuple[str, dict[str, Any], tuple[Key, ...]]:
    """The family of TRL's trainer, its options, and an account of the keys that are axolotl's own."""
    method = str(config.get("rl") or "grpo").lower()
    if method not in _METHODS:
        raise UsageError(f"rl: {method} cannot be audited: choose from {', '.join(_METHODS)}")
    family, options = _METHODS[method][0], dict(_METHODS[method][1])
    accounted = [Key("rl", method, "used", f"TRL's {family}Trainer ran, without axolotl's subclass of it")]
    for name, value in config.items():
        if name in ("rl", "trl") or value is None:
            continue
        if name in _RENAMED:
            options[_RENAMED[name]] = value
        elif note := keys.why_irrelevant(name) or (re.fullmatch(_IRRELEVANT, name) and "no part of the loss"):
            accounted.append(Key(name, show(name, value), "irrelevant", note))
        elif name in keys.SHARDING:
            accounted.append(Key(name, show(name, value), "scaled down", keys.SCALED_DOWN[name]))
        elif value is False:
            accounted.append(Key(name, "false", "irrelevant", "switched off"))
        else:
            note = "outside the trl: block, where the audit does not know what axolotl does with it"
            accounted.append(Key(name, show(name, value), "not covered", note))
    for name, value in (config.get("trl") or {}).items():
        if re.fullmatch(_IRRELEVANT, str(name)):
            accounted.append(Key(name, show(name, value), "irrelevant", "no part of the loss"))
        elif value is not None:
            options["use_liger_kernel" if name == "use_liger_loss" else str(name)] = value
    return family, options, tuple(accounted)
