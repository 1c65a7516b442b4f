"""What the audit does with each of OpenRLHF's options."""

from __future__ import annotations

from rl4llm.trainers.keys import Accounts

ESTIMATOR = "algo.advantage.estimator"
LOSS_TYPE = "actor.policy_loss_type"
AGGREGATION = "actor.loss_agg_mode"
BETA = "algo.kl.init_coef"
GROUP_SIZE = "rollout.n_samples_per_prompt"
TEMPERATURE = "rollout.temperature"
DYNAMIC = "train.dynamic_batch_enable"
PACKING = "ds.packing_samples"
BATCH_SIZES = ("train.batch_size", "train.micro_batch_size", "actor.num_nodes", "actor.num_gpus_per_node")

#: The options of the loss and the advantage, each of which should move the gradient.
OF_THE_LOSS = (
    r"algo\.advantage\..*|algo\.kl\.(init_coef|estimator|use_loss|unbiased_gradient)"
    r"|actor\.(eps_clip.*|dual_clip|entropy_coef|policy_loss_type|loss_agg_mode)"
)
USED = rf"{OF_THE_LOSS}|reward\.clip_range|rollout\.(temperature|top_p)|{DYNAMIC}|{PACKING}"

#: A bare `estimator` means the advantage's. The others are flags of releases before the dotted names.
ALIASES = {
    "estimator": ESTIMATOR,
    "advantage_estimator": ESTIMATOR,
    "init_kl_coef": BETA,
    "kl_estimator": "algo.kl.estimator",
    "use_kl_loss": "algo.kl.use_loss",
}

ACCOUNTS = Accounts(
    group_size=GROUP_SIZE,
    sizes=BATCH_SIZES,
    of_the_machine=r"ds\.(ring_attn_size|tensor_parallel_size)",
    not_covered={
        r"reward\.(overlong_buffer_len|stop_properly_penalty_coef)": (
            "it penalises responses near the length limit, which the audit's never are"
        ),
        r"reward\.normalize_enable": "it rescales a reward model's output; the audit scripts its rewards",
        r"algo\.dynamic_filtering_enable": "groups are filtered as they are sampled, which the audit scripts",
        r"algo\.kl\.target": "the coefficient follows earlier steps; a fixed one was audited",
        r"actor\.aux_loss_coef": "a mixture-of-experts loss: the audit has no router",
        r"train\.(agent_func_path|async_enable|partial_rollout_enable)": "it changes how the loop samples",
        r"ds\.(ring_attn_size|tensor_parallel_size)": "sequences and weights are not split among ranks",
        r"ds\.lora\.dropout": "it is on in the update and off for the old policy, so ratios differ from 1",
    },
    scaled_down={
        GROUP_SIZE: "groups of several small sizes are run",
        r"(train|rollout)\.(.*batch_size|max_epochs|max_new_tokens|max_tokens_per_gpu)|data\.max_len": (
            "the audit's batches are small, and are tried whole and in micro-batches"
        ),
        r"actor\.num_(nodes|gpus_per_node)": "one rank is run, or as many as --ranks says",
    },
    irrelevant={
        r"actor\.(optim|adam\..*|muon\..*|lr_.*|min_lr_ratio|max_norm)|train\.(enable_ema|ema_beta)": (
            "it acts on the gradient after it is computed"
        ),
        r"critic\..*|ds\.value_head_prefix": "it trains the critic: the audit scripts its values",
        r"actor\.(model_name_or_path|freeze_visual_encoder)|ds\.(lora\..*|load_in_4bit)|use_ms": (
            "it chooses the model or which of its weights train: a table of logits stands in"
        ),
        r"data\..*|reward\.(model_name_or_path|remote_url)": (
            "it chooses the data or the rewards: the audit scripts its own"
        ),
        r"algo\.(dynamic_filtering_range|kl\.horizon)|reward\.overlong_penalty_factor|train\.async_queue_size"
        r"|ds\.ring_attn_head_stride": "it matters only with a switch that is listed by itself",
        r"vllm\..*|(ref|reward)\.(num_.*|offload)|train\.(colocate_.*|seed|full_determinism_enable)|local_rank"
        r"|actor\.gradient_checkpointing_.*|ds\.(zero_stage|zpg|.*_dtype|.*_implementation|adam_offload"
        r"|deepcompile|use_liger_kernel|overlap_comm|enable_sleep)": (
            "it sets where, how fast and how precisely things are computed, not what"
        ),
        r"(logger|ckpt|eval)\..*|ds\.use_universal_ckpt|train\.num_episodes": (
            "it sets logging, saving, evaluation or the length of the run"
        ),
    },
)
