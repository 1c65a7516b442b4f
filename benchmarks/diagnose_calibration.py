"""How often `rl4llm diagnose` is wrong on runs whose truth is known, beside rldoctor on the same files."""

import importlib.util
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rl4llm
from benchmarks.harness import Result
from benchmarks.made_up_runs import FAULTS, SPREADS, correlated_noise, history, made_up_run
from rl4llm.diagnose import diagnose
from rl4llm.diagnose.checks import CHECKS
from rl4llm.diagnose.pass_rates import Spread

RUNS = 200
LENGTHS = (30, 100, 500)
ALLOWED = 0.05
# Intervals are held to 95% less two standard errors of a rate over RUNS runs.
COVERED = 0.95 - 2 * (0.05 * 0.95 / RUNS) ** 0.5


class Noise(NamedTuple):
    """Of deviation 0.1. The share `slow` of its variance is an AR(1) wander, and the rest is white."""

    decay: float
    slow: float

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The wander, and the whole noise."""
        wander = 0.1 * np.sqrt(self.slow) * correlated_noise(rng, count, self.decay)
        return wander, wander + 0.1 * np.sqrt(1 - self.slow) * rng.normal(size=count)

    def is_a_change(self, count: int) -> bool:
        """Whether the wander's memory, 1/(1 − decay) steps, is over a tenth of the run."""
        return round(1 / (1 - self.decay), 6) > count / 10


NOISES = {
    "independent": Noise(0, 0),
    "AR(1) 0.5": Noise(0.5, 1),
    "AR(1) 0.9": Noise(0.9, 1),
    "AR(1) 0.97": Noise(0.97, 1),
    "half AR(1) 0.95": Noise(0.95, 0.5),
    "half AR(1) 0.99": Noise(0.99, 0.5),
}
ODD_NOISES = {
    "heavy tails": lambda rng, n: 0.06 * rng.standard_t(3, n),
    "one group a step": lambda rng, n: rng.binomial(6, rng.beta(0.4, 0.4, n)) / 6 - 0.5,
}


def _judged(path: Path, rewards: np.ndarray, levels: np.ndarray | None = None) -> dict[str, float]:
    """Rates over runs, from their logged rewards and their true levels, both (run, step)."""
    rows = []
    for index, reward in enumerate(rewards):
        run = diagnose(history(path, reward=reward)).runs[0]
        fifth = round(len(reward) / 5)
        truth = 0 if levels is None else levels[index, -fifth:].mean() - levels[index, :fifth].mean()
        sign = {"rising": 1, "falling": -1, "unclear": 0}[run.verdict]
        rows.append(
            {
                "rising": sign > 0,
                "trend": sign != 0,
                "wrong": sign not in (0, np.sign(truth)),
                "collapse": any(finding.id == "collapse" for finding in run.findings),
                "ruled out": "collapse" in run.checked,
                "covered": run.reward.change.low <= truth <= run.reward.change.high,
                **_peer(path),
            }
        )
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def _peer(path: Path) -> dict[str, bool]:
    """rldoctor calls a run "still learning" or "declining" by a Mann-Kendall test on its latest steps."""
    if importlib.util.find_spec("rl_doctor") is None:
        return {}
    import rl_doctor

    findings = rl_doctor.diagnose(rl_doctor.load_run(str(path))).findings
    plateau = next(each.summary for each in findings if each.detector == "plateau")
    return {
        "peer rising": "Still learning" in plateau,
        "peer alarm": "Still learning" in plateau or "declining" in plateau,
        "peer declining": "declining" in plateau,
        "peer warning": any(each.severity >= rl_doctor.Severity.WARNING for each in findings),
    }


def _beside(rates: dict[str, float], key: str) -> str:
    return f"rldoctor {rates[key]:.1%}" if key in rates else "needs `pip install rldoctor`"


def _trainings(rng: np.random.Generator, steps: int, **options: object) -> tuple[np.ndarray, np.ndarray]:
    """GRPO on the default task: each step's exact reward, and the mean of 64 responses drawn at it."""
    settings = {"seeds": RUNS, "decay": "none", "variance": False, "records": range(steps + 1)} | options
    exact = rl4llm.train("grpo", steps=steps, **settings).runs[0].curve("reward")[:, 1:]
    return exact, rng.binomial(64, exact) / 64


def _flat(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    """A verdict is wrong if the level did not change that way. Only a slow wander is a change of level."""

    def result(name: str, rates: dict[str, float], wandering: bool = False) -> Result:
        kind = "wrong sign: wandering" if wandering else "false trend: flat"
        others = f"any trend {rates['trend']:.1%}, " * wandering + f"collapse {rates['collapse']:.1%}"
        met = rates["wrong"] <= ALLOWED
        return Result(
            f"{kind}, {name}", f"{rates['wrong']:.1%} ({others})", _beside(rates, "peer alarm"), "5%", met
        )

    for count in LENGTHS:
        for name, noise in NOISES.items():
            wanders, noises = np.moveaxis([noise.draw(rng, count) for _ in range(RUNS)], 1, 0)
            slow = noise.is_a_change(count)
            yield result(
                f"{name}, {count} steps", _judged(path, 0.5 + noises, wanders if slow else None), slow
            )
        for name, draw in ODD_NOISES.items():
            yield result(
                f"{name}, {count} steps",
                _judged(path, 0.5 + np.array([draw(rng, count) for _ in range(RUNS)])),
            )
    # At a constant learning rate a training comes to wander about one level.
    exact, logged = _trainings(rng, 1300)
    yield result("settled GRPO, 300 steps", _judged(path, logged[:, -300:]))
    yield result("settled GRPO, exact reward, 300 steps", _judged(path, exact[:, -300:]))


def _moving(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    time = np.linspace(0, 1, 300)

    def made_up(truth: np.ndarray, noise: str) -> dict[str, float]:
        draw = ODD_NOISES.get(noise) or (lambda rng, count: NOISES[noise].draw(rng, count)[1])
        rewards = truth + np.array([draw(rng, len(time)) for _ in range(RUNS)])
        return _judged(path, rewards, np.broadcast_to(truth, rewards.shape))

    rises = {
        "a line": 0.3 * time,
        "a fast start": 0.5 - 0.5 * np.exp(-8 * time),
        "a jump": 0.3 * (time > 0.6),
    }
    found = {
        f"{shape}, {noise}": made_up(0.3 + rise, noise)
        for shape, rise in rises.items()
        for noise in ("AR(1) 0.5", "AR(1) 0.9")
        if noise == "AR(1) 0.5" or shape == "a line"
    }
    exact, logged = _trainings(rng, 300, learning_rate=0.01, beta=0)
    found["GRPO"] = _judged(path, logged, exact)
    for name, rates in found.items():
        covered = rates["covered"]
        yield Result(f"interval covers: {name}", f"{covered:.1%}", "", "95%", covered >= COVERED)
        yield Result(f"called rising: {name}", f"{rates['rising']:.1%}", _beside(rates, "peer rising"))
    for noise in ("AR(1) 0.5", "AR(1) 0.9", "one group a step"):
        rates = made_up(np.where((time > 0.4) & (time < 0.65), 0.2, 0.7), noise)
        name = f"collapse found: 0.7 to 0.2 for 75 steps, {noise}"
        yield Result(
            name,
            f"{rates['collapse']:.1%} (ruled out {rates['ruled out']:.1%})",
            _beside(rates, "peer declining"),
        )


# Steps, groups a step, and evaluations.
SETTINGS = ((30, 16, 3), (100, 16, 4), (300, 16, 10), (300, 1, 10))


def _findings(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    """Each finding's rate on healthy runs, and on runs with its fault, in each of `SETTINGS`."""
    alarms: Counter[str] = Counter()
    for count, groups, evaluations in SETTINGS:
        found, peers = [], []
        for _ in range(RUNS):
            curves = made_up_run(rng, count, groups=groups, evaluations=evaluations)
            found.append({each.id for each in diagnose(history(path, **curves)).runs[0].findings})
            peers += [peer["peer warning"]] if (peer := _peer(path)) else []
        alarms.update(name for names in found for name in names)
        beside = _beside({"warning": np.mean(peers)} if peers else {}, "warning")
        rate, name = (
            np.mean(list(map(bool, found))),
            f"any finding: healthy, {count} steps of {groups} groups",
        )
        yield Result(name, f"{rate:.1%}", beside, "5%", rate <= ALLOWED)
    for name in CHECKS.keys() - {"minor-reward"}:
        alarms[name] += 0
    for name, seen in sorted(alarms.items()):
        rate = seen / RUNS / len(SETTINGS)
        yield Result(f"false alarm: {name}", f"{rate:.1%}", target="5%", met=rate <= ALLOWED)
    for words, fault in FAULTS.items():
        rates, cleared = [], []
        for count, groups, evaluations in SETTINGS:
            drawn = (
                made_up_run(rng, count, fault, groups=groups, evaluations=evaluations)
                for _ in range(RUNS // 4)
            )
            runs = [diagnose(history(path, **curves)).runs[0] for curves in drawn]
            rates.append(np.mean([any(each.id == fault.finding for each in run.findings) for run in runs]))
            cleared.append(np.mean([fault.finding in run.checked for run in runs]))
        measured = (
            f"found {', '.join(f'{r:.0%}' for r in rates)}; ruled out "
            f"{', '.join(f'{r:.0%}' for r in cleared)}"
        )
        yield Result(f"{fault.finding}: {words}", measured)


def _teaching(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    """Dumps of 20 steps of 16 groups of 8, with a reward of correctness plus half of format."""
    for words, correct, formed in (("false alarm", 0.45, 0.9), ("found", 0.03, 0.5)):
        found = []
        for _ in range(RUNS // 4):
            right = rng.random((320, 8)) < rng.beta(2 * correct, 2 - 2 * correct, (320, 1))
            neat = rng.random((320, 8)) < formed
            rows = (
                {
                    "step": at // 128,
                    "input": f"p{at // 8}",
                    "output": "",
                    "score": a + b / 2,
                    "acc": a,
                    "format": b,
                }
                for at, (a, b) in enumerate(zip(right.ravel().tolist(), neat.ravel().tolist(), strict=True))
            )
            path.write_text("\n".join(map(json.dumps, rows)))
            run = diagnose(path, group_sizes=[8], estimators=()).runs[0]
            found.append(any(each.id == "minor-reward" for each in run.findings))
        name = f"minor-reward, {words}: correctness {correct:.0%}, format {formed:.0%}"
        yield Result(name, f"{np.mean(found):.0%}")


def _forecasts(rng: np.random.Generator) -> Iterator[Result]:
    """The truth is that of the spread itself, from which each run draws its prompts."""
    training = rl4llm.train("grpo", steps=30, seeds=100, beta=0, variance=False).runs[0]
    trained = training.curves["reward"][:, 1:].ravel()
    for name, spread in (SPREADS | {"GRPO's policies": lambda rng, n: rng.choice(trained, n)}).items():
        rates = spread(rng, 10**6)
        tied, push = (rates**16 + (1 - rates) ** 16).mean(), rates * (1 - rates)
        hard = push[rates < 1 / 3].sum() / push.sum()
        for groups in (200, 4000):
            rows = []
            for _ in range(RUNS):
                forecast = Spread(np.bincount(rng.binomial(4, spread(rng, groups)), minlength=5)).forecast(
                    16, ["rloo"]
                )
                share, weight = forecast.no_signal_share, forecast.weights[0].hard
                covered = (share.low <= tied <= share.high, weight.low - 1e-3 <= hard <= weight.high + 1e-3)
                rows.append((*covered, abs(share.value - tied), share.high - share.low))
            ties, weights, error, width = np.mean(rows, 0)
            yield Result(
                f"groups of 16 from {groups} of 4: {name}",
                f"ties covered {ties:.1%} (error {error:.3f}, width {width:.2f}), hard weight {weights:.1%}",
                target="95%",
                met=min(ties, weights) >= COVERED,
            )


def run() -> list[Result]:
    *seeds, forecasts = np.random.default_rng(0).spawn(5)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trainer_state.json")
        parts = zip((_flat, _moving, _findings, _teaching), seeds, strict=True)
        return [*(result for part, rng in parts for result in part(path, rng)), *_forecasts(forecasts)]
