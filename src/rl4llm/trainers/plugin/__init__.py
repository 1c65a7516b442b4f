"""Training with any estimator in TRL and verl.

An estimator's update is defined on a whole batch of groups, and a trainer computes it in micro-batches on
several ranks. So a `rounds.Round` first works out all that depends on the whole batch, and then gives each
micro-batch its exact part. `trl` and `verl` connect that to a trainer.
"""

from __future__ import annotations

from typing import Any

from rl4llm.estimators import resolver
from rl4llm.trainers.versions import importing, require_for_plugin

__all__ = ["register_verl", "trl_trainer"]


def trl_trainer(estimator: resolver.EstimatorLike, /, *, base: type | None = None, **options: Any) -> type:
    """A subclass of TRL's `GRPOTrainer` that trains with this estimator. It takes the same arguments.

    The gradient of a step is the estimator's on the whole generation batch, however that is cut into
    micro-batches and ranks. A response for which every reward function gave None is left out of its group.
    Under `dynamic=true`, groups whose rewards are all equal are dropped and are not drawn again.

    `beta`, `mask_truncated_completions` and vLLM's importance correction keep their meaning, unless the
    estimator has its own. Any other loss option of the config, such as `loss_type` or `epsilon`, is refused.
    A learned control's table, and any state of your function, is saved with each checkpoint and resumed.

    Where a response's weights depend on the other responses' log-probabilities or entropies, as with a KL
    term in the reward, each step first scores the whole batch once more, without gradients. Estimators that
    need a critic, a greedy response, an environment's observations or the whole vocabulary are refused.

    Args:
        estimator: a catalogue spelling such as `"grpo(control=learned)"`, `file.py:function`, a torch loss
            or a NumPy advantage, as `rl4llm.compare` takes them.
        base: a subclass of `GRPOTrainer` to build on.
        **options: the estimator's, as for `rl4llm.estimator`.

    Returns:
        The class. Its `estimator` attribute is the estimator.
    """
    built = resolver.estimator(estimator, **options)
    require_for_plugin("trl")
    with importing("trl"):
        from rl4llm.trainers.plugin import trl
    return trl.subclass(built, base)


def register_verl(estimator: resolver.EstimatorLike, /, *, name: str = "rl4llm", **options: Any) -> list[str]:
    """Register this estimator with verl, as an advantage estimator and as a policy loss.

    Call it in a module that verl imports through `actor_rollout_ref.model.external_lib`. The gradient is then
    the estimator's on the whole batch, however that is cut into micro-batches and ranks. The actor's
    `clip_ratio` and `loss_agg_mode` do not act on it. verl's own KL terms, entropy bonus and rollout
    correction still apply, the first two under its `loss_agg_mode`, so an estimator with its own is refused.
    Each row counts as a response.

    verl gives a policy loss no rewards, and one number for each token. So a `control`, and a torch loss that
    takes both rewards and `old_logprobs`, need one update for each batch: `ppo_mini_batch_size` equal to
    `train_batch_size`, and one epoch. A rule on the ratio to the sampler needs `bypass_mode`. A learned
    control sees no log-probabilities there, so it weighs responses by their lengths, and saves less variance
    than in TRL.

    Args:
        estimator: as for `trl_trainer`.
        name: under which both are registered.
        **options: the estimator's, as for `rl4llm.estimator`.

    Returns:
        The overrides that select it on verl's command line. With a learned control, they include the
        checkpoint callback that saves its table.
    """
    built = resolver.estimator(estimator, **options)
    require_for_plugin("verl")
    with importing("verl"):
        from rl4llm.trainers.plugin import verl
    return verl.register(built, name)
