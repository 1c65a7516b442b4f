"""The probe's own log."""

import re
from pathlib import Path

from rl4llm.diagnose.readers import Head, Reader, each_file
from rl4llm.diagnose.table import RunLog
from rl4llm.probe.log import LOG_NAME, read_probe_log
from rl4llm.probe.summary import gradient_sentences

_LINE = re.compile(r'"kind"\s*:\s*"(start|progress|measurement)"')


def _recognises(head: Head) -> bool:
    return head.path.name == LOG_NAME or ('"format"' in head.text and bool(_LINE.search(head.text)))


def _read(path: Path) -> RunLog:
    probed = read_probe_log(path)
    names = ("reward", "loss", "entropy", "no_signal_share", "grad_variance")
    log = RunLog(figures={name: probed.series(name) for name in names})
    if probed.measurements:
        log.notes += [f"The probe: {sentence}" for sentence in gradient_sentences(probed)]
    log.notes += [f"The probe said: {notice}" for notice in probed.notices]
    if probed.damaged_lines:
        log.note(
            f"Lines of {path.name} left out because they are cut off or damaged: {probed.damaged_lines}."
        )
    return log


READER = Reader("probe", "the probe's log", 20, _recognises, each_file(_read))
