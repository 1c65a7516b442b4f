#!/usr/bin/env bash
# A verl launch script as people keep them. The audit reads it, and runs nothing in it.
#
#     rl4llm audit verl --config examples/verl_grpo.sh
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
group_size=8
prompts=$((32 * 4))

ACTOR=(
    actor_rollout_ref.actor.optim.lr=1e-6
    actor_rollout_ref.actor.ppo_mini_batch_size=$prompts
    actor_rollout_ref.actor.use_dynamic_bsz=True
    actor_rollout_ref.actor.clip_ratio_high=0.28
    actor_rollout_ref.actor.use_kl_loss=True
    actor_rollout_ref.actor.kl_loss_coef=0.001
    actor_rollout_ref.actor.kl_loss_type=low_var_kl
    actor_rollout_ref.actor.fsdp_config.param_offload=True
)

python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=data/maths/train.parquet \
    data.train_batch_size=$prompts \
    data.max_response_length=2048 \
    actor_rollout_ref.model.path="$MODEL" \
    "${ACTOR[@]}" \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=$group_size \
    actor_rollout_ref.rollout.temperature=0.8 \
    trainer.logger='["console"]' \
    trainer.experiment_name="grpo-$(date +%F)" \
    trainer.n_gpus_per_node=8 \
    "$@"
