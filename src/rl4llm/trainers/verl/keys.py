"""What the audit does with each of verl's options."""

from __future__ import annotations

from rl4llm.trainers.keys import Accounts

ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
POLICY_LOSS = f"{ACTOR}.policy_loss"
CORRECTION = "algorithm.rollout_correction"
LOSS_CORRECTION = f"{POLICY_LOSS}.rollout_correction"
ESTIMATOR = "algorithm.adv_estimator"
LOSS_MODE = f"{POLICY_LOSS}.loss_mode"
AGGREGATION = f"{ACTOR}.loss_agg_mode"
SCALE_FACTOR = f"{ACTOR}.loss_scale_factor"
GROUP_SIZE = f"{ROLLOUT}.n"
TEMPERATURE = f"{ROLLOUT}.temperature"
DYNAMIC = f"{ACTOR}.use_dynamic_bsz"
REMOVE_PADDING = "actor_rollout_ref.model.use_remove_padding"
USE_V1 = "trainer.use_v1"
MAX_LENGTH = "data.max_response_length"
MICRO_BATCH = (f"{ACTOR}.ppo_micro_batch_size", f"{ACTOR}.ppo_micro_batch_size_per_gpu")
EXTERNAL = "actor_rollout_ref.model.external_lib"
SIZES = {GROUP_SIZE, MAX_LENGTH, *MICRO_BATCH}

#: The options of the loss and the advantage, each of which should move the gradient.
OF_THE_LOSS = "|".join(
    [
        rf"{ACTOR}\.(clip_ratio.*|tau_pos|tau_neg|loss_agg_mode|loss_scale_factor|entropy_coeff)",
        rf"{ACTOR}\.(use_kl_loss|kl_loss_coef|kl_loss_type|policy_loss\..*)",
        r"algorithm\.(adv_estimator|gamma|lam|norm_adv_by_std_in_grpo|rollout_correction\..*)",
        r"algorithm\.(use_kl_in_reward|kl_penalty|kl_ctrl\.kl_coef)",
    ]
)
USED = "|".join(
    [
        OF_THE_LOSS,
        r"algorithm\.gdpo_reward_.*|critic\.enable|trainer\.(use_v1|balance_batch)",
        rf"{ACTOR}\.(use_dynamic_bsz|calculate_entropy|calculate_sum_pi_squared|shuffle|data_loader_seed)",
        rf"{ACTOR}\.(entropy_from_logits_.*|entropy_checkpointing|pad_to_length)|{REMOVE_PADDING}",
        rf"{ROLLOUT}\.(temperature|top_k|top_p|calculate_log_probs)",
    ]
)

_MODELS = r"actor_rollout_ref\.(actor|ref)"
ACCOUNTS = Accounts(
    group_size=GROUP_SIZE,
    sizes=(MAX_LENGTH, *MICRO_BATCH),
    of_the_machine=r".*\.ulysses_sequence_parallel_size",
    not_covered={
        r"algorithm\.filter_groups\.enable": "groups are filtered in sampling, which the audit scripts",
        r"algorithm\.use_pf_ppo": "it resamples the batch at random",
        r"algorithm\.kl_ctrl\.type": "the coefficient follows earlier steps; a fixed one was audited",
        rf"{ROLLOUT}\.(do_sample|ignore_eos|logprobs_mode|over_sample_rate|quantization.*|engine_kwargs.*)": (
            "it can change what the sampler hands over, which the audit scripts"
        ),
        rf"{ROLLOUT}\.(multi_turn\.enable|agent\.(default_)?agent_loop.*)": (
            "the agent loop builds the mask; the audit scripts one, with masked tokens inside"
        ),
        r"actor_rollout_ref\.(model|rollout)\.mtp\.enable.*|distillation\.enabled": "it adds a further loss",
        rf"model_engine|{_MODELS}\.(megatron|veomni|torchtitan)\..*": "only the FSDP engine is run",
        rf"{_MODELS}\.(fsdp_config\.)?ulysses_sequence_parallel_size": "sequences are not split among ranks",
        r"actor_rollout_ref\.(model|actor)\.use_fused_kernels": "GPU kernels then give the log-probabilities",
        r"actor_rollout_ref\.model\.(external_lib|override_config.*dropout.*|lora\.dropout)": (
            "it can change how tokens are scored, and a table of logits stands in for the model"
        ),
        r"trainer\.v1\.trainer_mode": "the synchronous trainer was audited",
        r".*\.qat\.enable": "quantised weights: a table of logits stands in for the model",
        r"~.*": "removing an option is not followed: it kept its default",
    },
    scaled_down={
        GROUP_SIZE: "groups of several small sizes are run",
        rf"data\.((train|gen)_batch_size|max_response_length)|{ACTOR}\.ppo_.*|{ROLLOUT}\.response_length": (
            "the audit's batches are small, and are tried whole and in micro-batches"
        ),
        r"trainer\.(nnodes|n_gpus_per_node)": "one rank is run, or as many as --ranks says",
        rf"{_MODELS}\.(fsdp_config\.)?strategy": "fsdp and fsdp2 share one engine; several ranks use fsdp2",
    },
    irrelevant={
        rf"{ACTOR}\.(optim\..*|grad_clip)": "it acts on the gradient after it is computed",
        r"critic\..*|trainer\.critic_warmup": "it trains the critic: the audit scripts its values",
        r"actor_rollout_ref\.model\..*|.*\.freeze_vision_tower": (
            "it chooses the model or which of its weights train: a table of logits stands in"
        ),
        r"(data|reward|reward_model|custom_reward_function|sandbox_fusion)\..*": (
            "it chooses the data or the rewards: the audit scripts its own"
        ),
        r"algorithm\.(filter_groups\..*|kl_ctrl\.(horizon|target_kl)|pf_ppo\..*)|distillation\..*"
        rf"|{ROLLOUT}\.multi_turn\..*|.*\.(qat|mtp)\..*": "it matters only with a switch of its own",
        rf"{_MODELS}\.(use_torch_compile|fsdp_config\.(.*offload.*|fsdp_size|.*dtype|forward_prefetch|wrap_policy.*"
        r"|reshard_after_forward|use_orig_params|use_torch_compile|seed|full_determinism))"
        r"|actor_rollout_ref\.(ref\.(log_prob_|entropy_).*|hybrid_engine|nccl_timeout)"
        rf"|{ROLLOUT}\.(name|mode|dtype|seed|gpu_memory_utilization|.*_parallel_size|log_prob_.*|max_num_.*"
        r"|max_model_len|prompt_length|enable_chunked_prefill|enable_prefix_caching|enforce_eager|load_format"
        r"|free_cache_engine|layered_summon|cudagraph_capture_sizes|checkpoint_engine\..*|agent\.num_workers"
        r"|multi_stage_wake_up|nnodes|n_gpus_per_node)"
        r"|(ray_kwargs|ray_init|transfer_queue|hydra)\..*|trainer\.(device|ray_wait_.*)": (
            "it sets where, how fast and how precisely things are computed, not what"
        ),
        r"trainer\.(checkpoint_callback_class|logger|project_name|experiment_name|total_.*|.*_freq|(log_)?val_.*|.*_dir|resume_.*|.*ckpt.*)"
        rf"|.*profiler.*|{ACTOR}\.checkpoint\..*"
        rf"|{ROLLOUT}\.((val_kwargs|trace|prometheus)\..*|disable_log_stats)": (
            "it sets logging, saving, evaluation or the length of the run"
        ),
    },
)
