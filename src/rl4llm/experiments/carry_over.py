"""The other experiments' rankings and claims about length, in parameters other than a table's."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rl4llm import Policy, Task, make_task, model_task
from rl4llm.experiments.common.claims import CLAIMS, LONG, PER_LENGTH, SHORT, Tasks, Unasked
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import compared, tagged
from rl4llm.experiments.common.panels import GUIDE, count_axis, line
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, moves, times
from rl4llm.networks import needing_torch
from rl4llm.networks.text import Speller
from rl4llm.plumbing.progress import working
from rl4llm.report.style import canvas

MODEL, SEEDS = "HuggingFaceTB/SmolLM2-135M-Instruct", (0, 1, 2)
# The model's pass rates run from 0.02 to 0.86.
QUESTIONS = {"7+8=": "15", "10+10=": "20", "12, 13, ": "14", "11,12,13,": "14"}
LENGTHS = (16, 64, 256, 1024, 4096)
METHODS = ("reinforce", "rloo", "gae")
TABLE, SHARED, TRANSFORMER, SMOL, SMOL_TABLE = POLICIES = (
    "table", "shared positions", "transformer", "SmolLM2", "SmolLM2 as a table",
)  # fmt: skip


def _table(name: str, length: int | None = None, **options: Any) -> Task:
    return make_task(name, length=length, **options)


def _shared(name: str, length: int | None = None) -> Task:
    """default and eos keep their distribution, and get parameters for each (last token, running sum)."""
    if name.startswith("steps") and (length or 0) <= LONG:
        raise Unasked  # Its states come round every five tokens, so a short response shares nothing.
    if name not in ("default", "eos"):
        return make_task(name, length=length, share_positions=True)
    task = make_task(name)
    language, kinds = task.language, np.zeros((task.language.n_states, 2), dtype=int)
    modulus = language.vocab - (language.eos is not None)
    for state, token in zip(*np.nonzero(language.next_state[0] >= 0), strict=True):
        kinds[language.next_state[0, state, token]] = token + 1, (kinds[state, 1] + token) % modulus
    rows = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    params = np.zeros((task.n_prompts, rows.max() + 1, language.vocab))
    return replace(task, reference=Policy(params, rows, task.ref_logits))


def _model_tasks() -> Tasks:
    """The model's nearest to each task: arithmetic for default and eos, and the parity of bits for chain."""
    loading = needing_torch("loading")
    model, speller = (
        loading.model_of(MODEL, None, None, False),
        Speller(lambda: loading.load_tokenizer(None, MODEL, False)),
    )
    on_model = partial(model_task, model, tokenizer=speller.tokenizer)
    answers, digits = [tuple(speller.pieces(each)) for each in QUESTIONS.values()], list("0123456789")
    sums = on_model(
        list(QUESTIONS), tokens=digits, end="\n", length=2, reward=lambda x, ids: ids == answers[x]
    )

    def odd(prompt: int, ids: tuple[int, ...]) -> float:
        return speller.spelled(ids).count("1") % 2

    @cache
    def tasks(name: str, length: int | None = None) -> Task:
        if name in ("default", "eos"):
            return sums
        if name == "steps-dense":
            right = np.array([list(map(int, each)) for each in QUESTIONS.values()])[
                :, sums.language.positions
            ]
            return replace(sums, outcomes=0 * sums.outcomes).paying(np.eye(11)[right] / 2)
        if name == "steps" or length is None:
            raise Unasked
        end = "\n" if name == "chain-eos" else None
        return on_model(["Random bits: "], tokens=digits[:2], end=end, length=length, reward=odd)

    return tasks


def _claims(policy: str, tasks: Tasks, **about: Any) -> Rows:
    with working(policy, len(CLAIMS)) as advance:
        for claim, ratio in CLAIMS.items():
            try:
                yield {"part": "claims", "claim": claim, "policy": policy, **about, "ratio": ratio(tasks)}
            except Unasked:
                continue
            finally:
                advance()


def measure() -> Rows:
    model = _model_tasks()

    def as_table(name: str, length: int | None = None) -> Task:
        return replace(task := model(name, length), reference=Policy(task.ref_logits))

    yield from _claims(TABLE, cache(_table))
    yield from _claims(SHARED, cache(_shared))
    for seed in SEEDS:
        tasks: Tasks = cache(partial(_table, network="transformer", network_seed=seed))
        fits = [about.fit_kl or 0.0 for name in ("default", "eos") if (about := tasks(name).reference.about)]
        yield from _claims(TRANSFORMER, tasks, network_seed=seed, fit_kl=max(fits))
    measured = list(_claims(SMOL, model))
    yield from measured
    yield from (
        row
        for row in _claims(SMOL_TABLE, as_table)
        if any(row["claim"] == each["claim"] for each in measured)
    )
    for policy, tasks in ((TABLE, _table), (SHARED, _shared)):
        for length in LENGTHS:
            for name in ("chain", "steps"):
                yield from tagged(
                    compared(METHODS, tasks(name, length)), "noise", policy=policy, task=name, length=length
                )
            rows = compared(["reinforce", "reward-to-go"], tasks("steps-dense", length))
            yield from tagged(rows, "paid", policy=policy, length=length)
            rows = compared([PER_LENGTH], tasks("chain-eos", length), ["cosine"])
            yield from tagged(rows, "turn", policy=policy, length=length)


def _span(ratios: Any) -> str:
    low, high = Amount(ratios.min()), Amount(ratios.max())
    return str(low) if str(low) == str(high) else f"{low} to {high}"


def answer(data: Data) -> Iterator[str]:
    for claim, rows in data.where(part="claims").by("claim").items():
        ratios = {policy: each["ratio"] for policy, each in rows.by("policy").items()}
        failing = [policy for policy, each in ratios.items() if each.min() <= 1 and policy != SMOL_TABLE]
        verdict = f"fails in {listed(failing)}" if failing else "holds in all"
        each_one = "; ".join(f"{policy} {_span(each)}" for policy, each in ratios.items())
        yield f"{claim}: {verdict} ({each_one})."
    for policy, rows in data.where(part="turn").by("policy").items():
        yield (
            f"With {'a ' * (policy == TABLE)}{policy}, from {LENGTHS[0]} to {LENGTHS[-1]:,} tokens the "
            f"cosine under 1/length {moves(*rows.ends('cosine', 'length'))}."
        )
        for task, own in data.where(part="noise", policy=policy).by("task").items():
            none, mean, gae = (own.value("useful_snr", length=LENGTHS[-1], method=each) for each in METHODS)
            ends = own.ends("useful_snr", "length", method="rloo")
            yield (
                f"There, on {task}, RLOO's useful SNR {moves(*ends)}. "
                f"It ends {times(mean, none)} REINFORCE's and {times(mean, gae)} GAE's."
            )
        paid = data.where(part="paid", policy=policy, length=LENGTHS[-1]).by("method").values()
        whole, to_go = (each.value("useful_snr") for each in paid)
        yield f"There, on steps-dense, that of reward-to-go ends {times(to_go, whole)} REINFORCE's."


_LOOKS: Mapping[str, Mapping[str, Any]] = {
    TABLE: {"color": "#222222", "marker": "x"},
    SHARED: {"color": "#b0764a", "marker": "s", "mfc": "none"},
    TRANSFORMER: {"color": "#0072b2", "marker": "o", "mfc": "none"},
    SMOL: {"color": "#d55e00", "marker": "D"},
}


def _draw_claims(axes: Axes, data: Data) -> None:
    claims = list(data.by("claim"))
    for place, (policy, look) in enumerate(_LOOKS.items()):
        rows = data.where(policy=policy)
        heights = [claims.index(row["claim"]) + 0.16 * (place - 1.5) for row in rows.rows]
        axes.plot(rows["ratio"].clip(min=0.1), heights, linestyle="", markersize=5, label=policy, **look)
    axes.axvline(1, **GUIDE)
    axes.set_yticks(range(len(claims)), claims)
    axes.set(xscale="log", xlabel="ratio: the claim holds above 1", ylim=(len(claims) - 0.4, -0.6))
    axes.set_ylabel("claim")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_LOOKS), borderaxespad=0.2)


def draw(data: Data) -> Figure:
    with canvas(size=(11.5, 11)) as (figure, unused):
        unused.remove()
        top, bottom = np.ravel(np.array(figure.subfigures(2, 1, height_ratios=(2, 1))))
        _draw_claims(top.subplots(), data.where(part="claims"))
        top.axes[0].set_title("(a) Claims", loc="left")
        panels = {
            "(b) 1/length on chain-eos": (data.where(part="turn"), "cosine"),
            "(c) RLOO on chain": (data.where(part="noise", task="chain", method="rloo"), "useful_snr"),
            "(d) RLOO on steps": (data.where(part="noise", task="steps", method="rloo"), "useful_snr"),
        }
        for axes, (title, (rows, name)) in zip(bottom.subplots(1, 3), panels.items(), strict=True):
            for policy, own in rows.by("policy").items():
                line(axes, own, "length", name, _LOOKS[policy])
            count_axis(axes, LENGTHS)
            axes.set_title(title, loc="left")
            axes.set(xlabel="longest response (tokens)", ylabel="cosine with the true gradient")
            if name == "useful_snr":
                axes.set(ylabel="useful SNR", yscale="log")
    return figure


EXPERIMENT = Experiment(
    "Which rankings and claims about length hold in parameters other than a table's?",
    "Exact, for groups of 8, over all prompts unless one is named. Each figure is a ratio, mostly of useful "
    f"SNRs, that is above 1 where the claim holds. Growth with length is from {SHORT} to {LONG} tokens. The "
    "transformer is fitted to each task from three seeds. SmolLM2, in all its parameters, answers four sums, "
    "or writes bits whose parity is paid; as a table it has the same distribution. Its sums stand for "
    "both default and eos. The ratio for lengthening counts prompts, and is 4/3.5 if it happens on all four.",
    measure,
    answer,
    draw,
)
