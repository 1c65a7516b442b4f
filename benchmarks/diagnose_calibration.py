"""How often `rl4llm diagnose` is wrong on runs whose truth is known, beside rldoctor on the same files."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import rl4llm
from benchmarks.harness import Result
from benchmarks.made_up_runs import SPREADS, correlated_noise, healthy_run, history
from rl4llm.diagnose import diagnose
from rl4llm.diagnose.pass_rates import Spread

RUNS = 200
LENGTHS = (30, 100, 500)
# "About 5%": 5% and two standard errors of a rate over RUNS runs.
ALLOWED = 0.05 + 2 * (0.05 * 0.95 / RUNS) ** 0.5
NOISES: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "independent": lambda rng, n: 0.1 * rng.normal(size=n),
    "AR(1) 0.5": lambda rng, n: 0.1 * correlated_noise(rng, n, 0.5),
    "AR(1) 0.9": lambda rng, n: 0.1 * correlated_noise(rng, n, 0.9),
    "AR(1) 0.97": lambda rng, n: 0.1 * correlated_noise(rng, n, 0.97),
    "half AR(1) 0.95": lambda rng, n: 0.1 * correlated_noise(rng, n, 0.95, 0.5),
    "heavy tails": lambda rng, n: 0.06 * rng.standard_t(3, n),
    "one group a step": lambda rng, n: rng.binomial(6, rng.beta(0.4, 0.4, n)) / 6 - 0.5,
}


def _judged(path: Path, rewards: np.ndarray, truths: np.ndarray | None = None) -> dict[str, float]:
    """Rates over runs, from their logged rewards and the expected ones, both (run, step)."""
    rows = []
    for index, reward in enumerate(rewards):
        run = diagnose(history(path, reward=reward)).runs[0]
        fifth = round(len(reward) / 5)
        truth = 0 if truths is None else truths[index, -fifth:].mean() - truths[index, :fifth].mean()
        collapse = any(finding.id == "collapse" for finding in run.findings)
        rows.append(
            {
                "rising": run.verdict == "rising",
                "collapse": collapse,
                "alarm": collapse or run.verdict != "unclear",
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
    def result(name: str, rates: dict[str, float]) -> Result:
        measured = f"{rates['alarm']:.1%} (collapse {rates['collapse']:.1%})"
        met = rates["alarm"] <= ALLOWED
        return Result(
            f"trend or collapse: flat, {name}", measured, _beside(rates, "peer alarm"), "about 5%", met
        )

    for name, noise in NOISES.items():
        for count in LENGTHS:
            rewards = 0.5 + np.array([noise(rng, count) for _ in range(RUNS)])
            yield result(f"{name}, {count} steps", _judged(path, rewards))
    # At a constant learning rate a training comes to wander about one level.
    exact, logged = _trainings(rng, 1300)
    yield result("settled GRPO, 300 steps", _judged(path, logged[:, -300:]))
    yield result("settled GRPO, exact reward, 300 steps", _judged(path, exact[:, -300:]))


def _moving(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    time = np.linspace(0, 1, 300)

    def made_up(truth: np.ndarray, noise: str) -> dict[str, float]:
        rewards = truth + np.array([NOISES[noise](rng, len(time)) for _ in range(RUNS)])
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
        yield Result(f"interval covers: {name}", f"{covered:.1%}", "", "95%", covered >= 1 - ALLOWED)
        yield Result(f"called rising: {name}", f"{rates['rising']:.1%}", _beside(rates, "peer rising"))
    for noise in ("AR(1) 0.5", "AR(1) 0.9", "one group a step"):
        rates = made_up(np.where((time > 0.4) & (time < 0.65), 0.2, 0.7), noise)
        name = f"collapse found: 0.7 to 0.2 for 75 steps, {noise}"
        yield Result(name, f"{rates['collapse']:.1%}", _beside(rates, "peer declining"))


def _healthy(path: Path, rng: np.random.Generator) -> Iterator[Result]:
    for count in (100, 300):
        found, peers = [], []
        for _ in range(RUNS):
            found.append(bool(diagnose(history(path, **healthy_run(rng, count))).runs[0].findings))
            peers += [peer["peer warning"]] if (peer := _peer(path)) else []
        beside = _beside({"warning": np.mean(peers)} if peers else {}, "warning")
        rate = np.mean(found)
        yield Result(
            f"any finding: healthy, {count} steps", f"{rate:.1%}", beside, "about 5%", rate <= ALLOWED
        )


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
                met=min(ties, weights) >= 1 - ALLOWED,
            )


def run() -> list[Result]:
    flat, moving, healthy, forecasts = np.random.default_rng(0).spawn(4)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trainer_state.json")
        return [*_flat(path, flat), *_moving(path, moving), *_healthy(path, healthy), *_forecasts(forecasts)]
