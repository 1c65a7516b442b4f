"""Each experiment's conclusion, by a margin that the effect's absence would miss."""

import numpy as np
import pytest

import rl4llm
from rl4llm import metrics
from rl4llm.experiments import (
    all_methods,
    baselines,
    credit,
    distillation,
    dpo_displacement,
    gae,
    group_size,
    length_bias,
    long_responses,
    off_policy,
    over_optimisation,
    pass_at_k,
)
from rl4llm.experiments.common.words import direction
from tests.experiments.measured import data
from tests.offline import offline_pairs

pytestmark = pytest.mark.slow


def test_a_baseline_cancels_an_offset_but_not_a_scale():
    rows = data("baselines")
    offset, scale = (rows.where(part=part).by("method") for part in ("offset", "scale"))
    assert offset["reinforce"].value("variance", offset=8) > 100 * offset["rloo"].value("variance", offset=8)
    assert np.ptp(offset["rloo"]["variance"]) < 1e-12
    assert scale["rloo"]["variance"] / scale["rloo"]["scale"] ** 2 == pytest.approx(
        offset["rloo"]["variance"][0]
    )
    assert scale["grpo"]["variance"] == pytest.approx(scale["grpo"]["variance"][0], rel=0.01)


def test_the_mean_baseline_does_harm_where_success_is_likely_and_the_optimal_one_never_does():
    rows, rates = data("baselines"), np.array(baselines.RATES)
    cost = baselines.cost(rows, "steps at 1 token")
    assert (cost[rates < 0.45] < 1).all()
    assert (cost[rates > 0.7] > 5).all()
    assert baselines.cost(rows, "default's prompt 0")[rates > 0.5].max() < 0.5
    methods = rows.where(part="pass rate").by("method")
    for other in ("reinforce", "value-baseline", "rloo"):
        assert (methods["optimal-baseline"]["variance"] <= methods[other]["variance"] * (1 + 1e-9)).all()


def test_reward_to_go_helps_only_where_reward_is_paid_along_the_way():
    rows = data("credit")
    for task, gain in (("steps-dense", pytest.approx(3, abs=0.2)), ("chain", pytest.approx(1))):
        whole, to_go = (credit.total(rows, "variance", task, each) for each in ("reinforce", "reward-to-go"))
        assert whole / to_go == gain


def test_credit_is_late_on_chain_and_even_on_steps():
    assert credit.shares(data("credit"), "chain")[-8:].sum() > 0.95
    assert credit.shares(data("credit"), "steps") == pytest.approx(1 / credit.LENGTH)


def test_a_baseline_cuts_the_noise_of_the_choice_and_the_exact_advantage_that_of_what_follows():
    def on_chain(column, method):
        return credit.total(data("credit"), column, "chain", method)

    assert on_chain("choice", "state-value-baseline") < on_chain("choice", "reinforce") / 4
    assert on_chain("follow", "state-value-baseline") == pytest.approx(on_chain("follow", "reinforce"))
    assert on_chain("follow", "exact-advantage") < 1e-12 < 0.05 < on_chain("follow", "reinforce")


def test_gae_trades_bias_for_variance_and_a_worse_critic_wants_a_larger_lambda():
    rows = data("gae")
    assert rows.where(critic_error=0)["bias_squared"].max() < 1e-20
    _, bias = rows.where(critic_error=0.1).curve("lam", "bias_squared")
    assert bias[0] > 0.5 > 1e-20 > bias[-1]
    assert (np.diff(bias) < 0).all()
    low, high = rows.ends("variance", "lam", critic_error=0.1)
    assert high > 3 * low
    assert (np.diff([gae.best_lambda(rows, error) for error in gae.ERRORS]) > 0).all()


def test_at_a_fixed_budget_small_groups_cost_rloo_and_nothing_that_ignores_the_group():
    snr = {
        name: rows["budget_snr"]
        for name, rows in data("group-size").where(part="budget").by("method").items()
    }
    assert snr["value-baseline"] == pytest.approx(snr["value-baseline"][0])
    assert (np.diff(snr["rloo"]) > 0).all()
    assert snr["rloo"][0] < 0.85 * snr["value-baseline"][0]
    assert snr["rloo"][-1] == pytest.approx(snr["value-baseline"][0], rel=0.01)


def test_the_hard_prompt_mostly_has_no_signal_and_starts_slowly():
    rows = data("group-size")
    silent = rows.where(part="no signal", group_size=8)["no_signal"]
    assert silent == pytest.approx([0.86862, 0.189968, 0.062706, 0.011226], abs=1e-5)
    hard, *others = (group_size.wait(rows, prompt) for prompt in range(4))
    assert np.inf > hard > 4 * max(others)


def test_prompt_weights_follow_their_closed_forms():
    rows = data("prompt-weights")
    assert rows["scale"] == pytest.approx(rows["closed_form"], rel=1e-9)
    weights = rows.where(group_size=8).by("method")
    assert weights["rloo"]["scale"] == pytest.approx(1)
    hard, even, easy = (weights["grpo"].value("scale", pass_rate=rate) for rate in (0.05, 0.5, 0.95))
    assert even == pytest.approx(1.855656, abs=1e-6)
    assert min(hard, easy) > 1.3 * even
    for method in ("maxrl", "pass@k"):
        assert (np.diff(weights[method]["scale"]) < 0).all()


def test_grpo_lengthens_wrong_answers_and_in_training_shortens_right_ones():
    rows = data("length-bias")
    drift = rows.where(part="drift").by("method")
    assert (drift["grpo"]["drift_wrong"] > 5 * np.abs(drift["dapo"]["drift_wrong"])).all()
    assert not drift["dr-grpo"]["drift_wrong"].any()
    assert not drift["dr-grpo"]["drift_right"].any()
    assert set(np.sign(drift["grpo"]["drift_right"])) == {-1, 1}
    ends = rows.where(part="training", step=length_bias.STEPS)
    for column, expected in (("length_right", -1), ("length_wrong", 1)):
        assert direction(*(ends.value(column, method=each) for each in ("dr-grpo", "grpo"))) == expected


def test_lengths_of_right_and_wrong_answers_match_a_list_of_the_responses():
    task = rl4llm.make_task("eos")
    chances, tokens = np.exp(rl4llm.response_logprobs(task)), (task.responses() >= 0).sum(-1)
    right = chances * task.outcomes[..., 0]
    expected = [(each @ tokens / each.sum(-1)).mean() for each in (right, chances - right)]
    assert list(length_bias.lengths(task, task.reference).values()) == pytest.approx(expected)


def test_a_smaller_beta_buys_reward_with_kl():
    optima = data("frontier").where(part="optimum", reward_kind="true")
    for rows in optima.by("prompt").values():
        assert (np.diff(rows["reward"]) > -1e-12).all()
        assert rows["reward"][-1] == pytest.approx(1)
    at_half = optima.where(beta=0.5)
    assert (at_half["reward"].mean(), at_half["kl_to_ref"].mean()) == pytest.approx(
        (0.636423, 0.28856), abs=1e-6
    )


def test_best_of_n_is_on_the_frontier_for_two_rewards_and_below_it_for_many():
    picked = data("frontier").where(part="best-of-n")
    assert np.abs(picked.where(reward_kind="true")["gap"]).max() < 1e-7
    assert picked.where(reward_kind="learned")["gap"][1:].min() > 1e-3
    assert (picked["kl_to_ref"] <= picked["kl_bound"] + 1e-12).all()
    assert (
        picked.value("kl_to_ref", reward_kind="true", n=8)
        < picked.value("kl_bound", reward_kind="true", n=8) / 2
    )


def test_the_reverse_kl_picks_a_mode_and_the_forward_kl_covers_them_all():
    target, reverse, forward = data("frontier").where(part="fit").rows
    assert reverse["entropy"] + 1 < target["entropy"] < forward["entropy"] - 1
    assert reverse["reverse"] < forward["reverse"]
    assert forward["forward"] < reverse["forward"]


def test_k1_and_k3_are_unbiased_values_and_k3_is_the_quieter_only_near_the_reference():
    k1, k2, k3 = data("kl-estimators").where(part="value").by("estimator").values()
    assert np.concatenate([k1["mean"], k3["mean"]]) == pytest.approx(1)
    assert k2["mean"][-1] > 1.2
    assert k3["spread"][0] < k1["spread"][0] / 10
    assert k3["spread"][-1] > k1["spread"][-1] * 10


def test_only_the_terms_that_follow_the_whole_kl_rest_at_the_optimum():
    terms = {row["term"]: row for row in data("kl-estimators").where(part="term").rows}
    assert [name for name, row in terms.items() if row["kl_to_optimal"] < 1e-3] == [
        "k1-reward",
        "rao-blackwell",
    ]
    assert terms["k1-reward"]["cosine_reverse"] == pytest.approx(1)
    assert terms["k3-sequence-loss"]["cosine_forward"] == pytest.approx(1)
    assert terms["k3-loss"]["kl_to_optimal"] == pytest.approx(0.58999, abs=1e-5)
    assert (terms["k1-loss"]["follows"], terms["k1-loss"]["converged"]) == ("nothing", False)


def test_the_sequence_ratio_pays_in_variance_and_the_others_in_bias():
    rows = data("staleness")
    assert rows.where(updates=0)["cosine"] == pytest.approx(1)
    assert rows.where(rule="sequence")["scale"] == pytest.approx(1)
    fresh, stale = rows.ends("variance", "updates", rule="sequence")
    assert stale > 100 * fresh
    cosine = {rule: each.value("cosine", updates=16) for rule, each in rows.by("rule").items()}
    assert cosine["clip"] < 0 < cosine["none"] < cosine["token"] < 0.95
    assert (
        rows.value("variance", rule="truncated", updates=32)
        < rows.value("variance", rule="token", updates=32) / 5
    )


def test_most_methods_near_the_optimum_and_those_with_another_target_do_not():
    ends = all_methods.distances(data("all-methods"))
    for method in ("rloo", "ppo", "grpo", "dpo(pairs=100000)", "distill-on-policy", "distill-off-policy"):
        assert ends[method] < 0.025, method
    assert ends["ipo"] == pytest.approx(0.17995, abs=0.01)
    assert min(ends["grpo(kl=k3-loss)"], ends["simpo"]) > 0.4
    assert ends["dpo(pairs=5000)"] > 2 * ends["dpo(pairs=20000)"] > 4 * ends["dpo(pairs=100000)"]


@pytest.mark.parametrize("part", ["optimum", "best-of-n"])
def test_the_true_reward_peaks_and_falls_while_the_proxy_keeps_rising(part):
    rows = data("over-optimisation")
    for own in rows.where(part=part).by("seed").values():
        assert (np.diff(own["reward"]) > 0).all()
    course = over_optimisation.courses(rows, part)
    assert (course["peak"] > course["start"] + 0.3).all()
    assert (course["end"] < course["peak"] - 0.15).mean() > 0.8


def test_dpo_lowers_the_chosen_responses_only_under_shared_features():
    shared, table, flat = data("dpo-displacement").where(step=dpo_displacement.STEPS).by("policy").values()
    assert (shared["chosen"] < -1).all()
    assert (shared["margin"] > 2).all()
    assert (table["chosen"] > 0).all()
    assert not flat["chosen_fell"].any()


def test_the_dpo_pairs_are_a_right_response_and_a_wrong_one_a_token_away():
    task = rl4llm.make_task("loglinear")
    pairs = dpo_displacement.near_misses(task, 0)
    assert (task.outcomes[np.arange(4)[:, None, None], pairs, 0] == [1, 0]).all()
    assert ((np.diff(task.responses()[pairs], axis=2) != 0).sum(-1) == 1).all()


def test_the_experiments_dpo_is_the_librarys():
    method, task = "dpo(pairs=50)", rl4llm.make_task("loglinear")
    *_, (policy, _) = dpo_displacement.dpo(offline_pairs(method, task), 20)
    trained = rl4llm.train(method, task, steps=20, seeds=1, decay="none", records=1, variance=False)[0]
    assert metrics.kl(task, policy, trained.policy()).max() < 1e-10 < metrics.kl_to_ref(task, policy).min()


def test_only_the_summed_reward_is_both_accurate_and_calibrated():
    rows = data("calibration")
    outcome, brier, both = rows.where(part="optimum").rows
    assert (outcome["accuracy"], both["accuracy"]) == pytest.approx((0.653808, 0.653808), abs=1e-5)
    assert brier["accuracy"] < rows.value("accuracy", part="training", reward="Brier", step=0) - 0.05
    assert outcome["miscalibration"] > 4 * max(brier["miscalibration"], both["miscalibration"])
    outcome, brier, both = rows.where(part="training", step=600).by("reward").values()
    assert both.value("miscalibration") < outcome.value("miscalibration") - 0.1
    assert both.value("accuracy") > brier.value("accuracy") + 0.05


def test_pass_at_1_rises_and_pass_at_k_falls_only_on_the_shared_policy():
    rows = data("pass-at-k")
    assert pass_at_k.change(rows, "shared", "rloo", 1) == pytest.approx((0.2, 0.4), abs=0.01)
    before, after = pass_at_k.change(rows, "shared", "rloo", 256)
    assert after < 0.7 < 0.99 < before
    assert pass_at_k.change(rows, "shared", "pass@k", 256)[1] > 0.9
    assert all(direction(*pass_at_k.change(rows, "separate", "rloo", k)) >= 0 for k in pass_at_k.KS)


def test_on_chain_no_baseline_stops_variance_growing_with_length_and_bootstrapping_does():
    rows = data("long-responses")
    for method in long_responses.METHODS[:5]:
        assert long_responses.power(rows, "chain", method) == pytest.approx(1, abs=0.01)
    assert long_responses.power(rows, "chain", "gae") == pytest.approx(0, abs=0.01)
    assert long_responses.power(rows, "chain", "gae(noise=0.05)") > 0.5


def test_on_steps_the_mean_baseline_loses_more_the_longer_the_response():
    snr = data("long-responses").where(part="noise", task="steps").by("method")
    loss = snr["reinforce"]["useful_snr"] / snr["rloo"]["useful_snr"]
    assert (np.diff(loss) > 0).all()
    assert loss[-1] > 1000


@pytest.mark.parametrize("task", long_responses.TASKS)
def test_dividing_by_length_turns_the_gradient_only_where_lengths_differ(task):
    fixed, ended = data("long-responses").where(part="turn", task=task).by("lengths").values()
    assert fixed["cosine"] == pytest.approx(1)
    assert ended["cosine"][0] > 0.95 > 0.2 > ended["cosine"][-1]


def test_steps_with_an_end_pays_for_flawless_content():
    task = long_responses.steps_with_an_end(5)
    responses = task.responses()
    paid = (responses[:, 0] == 0) & ~(responses == 1).any(-1)
    assert metrics.expected_reward(task) == pytest.approx(np.exp(rl4llm.response_logprobs(task)) @ paid)


def test_distillation_leads_by_under_twofold_on_short_responses():
    for length in (4, 6):
        assert 1.2 < distillation.advantage(data("distillation"), "default", length, "usual") < 2


@pytest.mark.parametrize("task", ["chain", "steps"])
def test_distillations_lead_grows_with_length_far_more_at_one_rate_than_at_the_best(task):
    rows = data("distillation")
    short, long = (distillation.advantage(rows, task, length, "usual") for length in (6, 256))
    assert long > 10 * short
    assert long / 10 > distillation.advantage(rows, task, 256, "best") > 2


def test_distillations_exact_lead_grows_on_chain_and_not_on_steps():
    chain, steps = (
        distillation.advantage(data("distillation"), task, 256, "start") for task in ("chain", "steps")
    )
    assert chain > 100
    assert 1 < steps < 1.5


@pytest.mark.parametrize("task", ["chain", "chain-eos"])
def test_where_prompts_share_nothing_a_lag_stalls_clips_and_no_correction_beats_none(task):
    lag, noise = (
        off_policy.kept(data("off-policy"), task, *at) for at in (("lag", 64), ("sampler_noise", 1))
    )
    assert max(lag["clip"], lag["gspo"]) < 70 < 85 < min(lag["token"], lag["cispo"])
    assert lag["dppo-tv"] > 80
    assert max(noise["sequence"], noise["geometric-mask"]) < noise["truncated"] - 15
    for shares in (lag, noise):
        assert direction(shares["no ratio"], max(shares.values())) == 0


def test_where_prompts_share_parameters_a_lag_still_stalls_clips_and_noise_needs_the_sequence_weight():
    lag, noise = (
        off_policy.kept(data("off-policy"), "loglinear-shared", *at)
        for at in (("lag", 64), ("sampler_noise", 1))
    )
    assert max(lag["clip"], lag["gspo"]) < 40 < 70 < lag["token"]
    assert noise["no ratio"] < 30 < 70 < noise["sequence"]
