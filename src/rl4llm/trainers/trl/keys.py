"""What the audit does with each key of a TRL configuration.

An option of the trainer's own config class reaches the trainer unchanged unless it is listed here,
so a new loss option needs no entry. An option of `transformers.TrainingArguments` that is not listed
is not covered, unless it is at its default.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from rl4llm.trainers.keys import Accounts, Use, reason

_BATCH = "the audit's batches are small, but are cut up in the same way"
SHARDING = ("deepspeed", "fsdp", "fsdp_config")
SCALED_DOWN = {
    **dict.fromkeys(SHARDING, "one rank is run, or with --ranks several, and nothing is sharded"),
    "num_generations": "groups of several small sizes are run",
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "steps_per_generation": _BATCH,
    "generation_batch_size": "read as for one process; with more, set steps_per_generation instead",
    "num_iterations": "one pass over fresh batches, two where a check needs stale ones",
    "max_completion_length": "responses are a few tokens long; the loss still gets this constant",
    "max_length": "pairs are a few tokens long, and none is cut",
}

#: Options that change the gradient, once switched on, in a way that a table model cannot show.
_NOT_COVERED = {
    "neftune_noise_alpha": "noise on the embeddings: the table model has none",
    "router_aux_loss_coef": "a mixture-of-experts loss: the table model has no router",
    "sync_ref_model": "the reference moves during training; the audit holds it still",
    "use_adaptive_entropy": "the coefficient follows earlier steps; a fixed one was audited",
    "repetition_penalty": "it changes what is sampled and not what is scored",
    "vllm_structured_outputs_regex": "it changes what is sampled and not what is scored",
    "vllm_guided_decoding_regex": "it changes what is sampled and not what is scored",
    "max_tool_calling_iterations": "the audit's responses call no tools",
    "padding_free": "packed rows need flash attention; padded rows were audited",
    "is_encoder_decoder": "the table model is a decoder",
}
#: Options of the training loop that reach the trainer all the same.
PASSED_ON = ("use_liger_kernel", "average_tokens_across_devices", "label_smoothing_factor")
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}

#: Whatever a training script calls these, they are no part of a loss.
HARMLESS = re.compile(r"(wandb|swanlab|mlflow|comet|hub|datasets?|tokenizer|lora|bnb)_.*")
_IRRELEVANT = {
    r"learning_rate|lr_scheduler_.*|warmup_.*|adam_.*|optim.*|weight_decay|max_grad_norm|adafactor": (
        "it acts on the gradient after it is computed"
    ),
    r"bf16.*|fp16.*|tf32|(torch_)?dtype|cast_lm_head_to_fp32|load_in_.*|bnb_.*|use_bnb_.*": (
        "it sets rounding only: the audit computes in float32"
    ),
    r"model_.*|ref_model_init_kwargs|ref_adapter_name|trust_remote_code|attn_implementation"
    r"|use_peft|lora_.*|use_rslora|use_dora|force_use_ref_model"
    r"|base_model_attribute_name|pad_token|padding_value|label_pad_token_id": (
        "it chooses the model or which of its weights train: a table of logits stands in"
    ),
    r"datasets?(_.*)?|shuffle_dataset|max_(prompt|completion|target)_length|truncation_mode"
    r"|system_prompt|chat_template.*|reward_funcs|cosine_.*|repetition_(n_grams|max_penalty)"
    r"|code_.*|e2b_.*|morph_.*|ioi_.*|parallel_code_.*|max_completion_len|soft_punish_cache|tools"
    r"|(data_)?seed|dataloader_.*|remove_unused_columns|label_names|group_by_length|length_column_name"
    r"|train_sampling_strategy|ignore_data_skip|preprocessing_num_workers|tokenizer_name_or_path": (
        "it chooses the data or the rewards: the audit scripts its own"
    ),
    r"vllm_(?!importance).*|ds3_.*|cache_implementation|use_transformers_.*|transformers_.*"
    r"|precompute_ref_.*|activation_offloading|use_(num_)?logits_to_keep|ignore_bias_buffers|env"
    r"|(gradient|activation)_checkpointing.*|torch_(compile|empty_cache).*|torchdynamo|jit_mode_eval"
    r"|use_(cpu|cache|ipex|mps_device)|no_cuda|ddp_.*|local_rank|tpu_.*|full_determinism|num_processes"
    r"|auto_find_batch_size|liger_kernel_config|half_precision_backend|mp_parameters|ray_scope": (
        "it sets where and how fast things are computed, not what"
    ),
    r"log_.*|logging_.*|(wandb|swanlab|mlflow|comet)_.*|num_completions_to_print|num_generations_eval|eval.*"
    r"|generate_during_eval|benchmarks|callbacks|.*hub_.*|overwrite_.*|save_.*"
    r"|output_dir|num_train_epochs|max_steps|do_.*|report_to|run_name|project|trackio_.*|disable_tqdm|debug"
    r"|push_to_hub|include_.*|.*_eval_.*|.*_best_model.*|greater_is_better|prediction_loss_only"
    r"|skip_memory_metrics|resume_from_checkpoint|restore_callback_.*|enable_jit_checkpoint": (
        "it sets logging, saving, evaluation or the length of the run"
    ),
    HARMLESS.pattern: "it is no part of the loss",
}
ACCOUNTS = Accounts(_NOT_COVERED, SCALED_DOWN, _IRRELEVANT)

#: Keys of older TRL and transformers releases, and of common training scripts such as open-r1's.
ELSEWHERE = frozenset(
    """
    max_prompt_length max_completion_length max_target_length
    vllm_device vllm_dtype vllm_enable_prefix_caching
    vllm_max_model_len wandb_log_unique_prompts torch_dtype generate_during_eval force_use_ref_model
    ref_model_init_kwargs model_adapter_name ref_adapter_name padding_value label_pad_token_id
    use_logits_to_keep use_num_logits_to_keep base_model_attribute_name trust_remote_code
    overwrite_output_dir warmup_ratio logging_dir save_safetensors group_by_length adafactor no_cuda
    evaluation_strategy include_tokens_per_second half_precision_backend fp16_opt_level
    per_gpu_train_batch_size per_gpu_eval_batch_size jit_mode_eval use_ipex tpu_num_cores tpu_metrics_debug
    past_index fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap tp_size use_legacy_prediction_loop
    include_inputs_for_metrics fp16_backend push_to_hub_organization mp_parameters torchdynamo ray_scope
    num_processes dispatch_batches split_batches push_to_hub_token push_to_hub_model_id use_mps_device
    env datasets dataset_mixer dataset_mixture dataset_configs dataset_splits dataset_prompt_column
    dataset_id_or_path dataset_num_proc preprocessing_num_workers tokenizer_name_or_path
    log_completions system_prompt chat_template reward_funcs benchmarks callbacks hub_model_revision
    overwrite_hub_revision push_to_hub_revision wandb_entity wandb_project wandb_run_group
    cosine_min_value_wrong cosine_max_value_wrong cosine_min_value_correct cosine_max_value_correct
    cosine_max_len repetition_n_grams repetition_max_penalty code_language code_provider
    code_eval_test_batch_size code_eval_scoring_mode e2b_router_url morph_router_url ioi_provider
    parallel_code_exec_per_proc max_completion_len soft_punish_cache
    """.split()  # noqa: SIM905
)
KNOWN_ELSEWHERE = ELSEWHERE | {*_NOT_COVERED, "use_liger_loss"}


def classify(
    name: str, value: Any, own: Collection[str], loop: Collection[str], at_default: bool
) -> tuple[Use, str]:
    """`own` are the options of the trainer's config class, and `loop` all others that we know."""
    if name == "router_aux_loss_coef" and value is None:
        return "not covered", "null means the model's own coefficient: set 0 if yours has no router"
    if name in _NOT_COVERED:
        off = not value or (name == "repetition_penalty" and value == 1)
        return ("irrelevant", "switched off") if off else ("not covered", _NOT_COVERED[name])
    if name == "generation_kwargs" and isinstance(value, Mapping) and set(value) - _SAMPLING:
        return "not covered", f"only {', '.join(sorted(_SAMPLING))} are followed"
    if name not in own and name not in loop and not HARMLESS.fullmatch(name):
        if value is None:
            return "irrelevant", "left unset, and the installed trainer has no such option"
        return "not covered", _why_unknown(name, value, own)
    if name in ELSEWHERE and name not in own and (note := why_irrelevant(name)):
        return "irrelevant", note
    otherwise = "it acts on the training loop in a way that the audit does not follow"
    return ACCOUNTS.use(
        name,
        used=(name in own or name in PASSED_ON) and not ACCOUNTS.lists(name),
        at_default=at_default or (name in KNOWN_ELSEWHERE and not value),
        otherwise=_why_unknown(name, value, own) if name in KNOWN_ELSEWHERE else otherwise,
    )


def why_irrelevant(name: str) -> str | None:
    return reason(name, _IRRELEVANT)


def _why_unknown(name: str, value: Any, own: Collection[str]) -> str:
    if isinstance(value, Mapping) and set(value) & set(own):
        return "the options under it were not read: TRL takes them at the top level"
    nearest = "".join(f"; the nearest is {near}" for near in difflib.get_close_matches(name, own, 1, 0.7))
    return f"the installed trainer has no such option, so its effect is unknown{nearest}"
