"""The probe's own log, `probe.jsonl`. What it says of signal and noise becomes notes."""

import re
from pathlib import Path

import numpy as np

from rl4llm.diagnose.readers import Head, Known, Reader, each_file
from rl4llm.diagnose.results import Curve
from rl4llm.diagnose.table import RunLog
from rl4llm.probe.log import LOG_NAME, read_probe_log
from rl4llm.probe.summary import gradient_sentences

_LINE = re.compile(r'"kind"\s*:\s*"(start|progress|measurement)"')


def _recognises(head: Head) -> bool:
    return head.path.name == LOG_NAME or ('"format"' in head.text and bool(_LINE.search(head.text)))


def _read(path: Path, known: Known) -> list[RunLog]:
    probed = read_probe_log(path)
    names = ("reward", "loss", "entropy", "no_signal_share", "grad_variance")
    series = {name: values for name in names if (values := probed.series(name))}
    log = RunLog(
        curves={n: Curve.of(np.array(list(v)), np.array(list(v.values()))) for n, v in series.items()}
    )
    if probed.measurements:
        log.notes += [f"The probe: {sentence}" for sentence in gradient_sentences(probed)]
    log.notes += [f"The probe said: {notice}" for notice in probed.notices]
    if probed.damaged_lines:
        log.note(
            f"Lines of {path.name} left out because they are cut off or damaged: {probed.damaged_lines}."
        )
    return [log]


READER = Reader("probe", "the probe's log", 20, _recognises, each_file(_read))
