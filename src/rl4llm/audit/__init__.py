"""What a real loss optimises, and whether it has a silent bug. torch is imported only by an audit."""

from rl4llm.audit.changes import diff
from rl4llm.audit.report import AuditReport
from rl4llm.audit.run import audit, audit_all
from rl4llm.losses.script import Layout, Outcome, Script
from rl4llm.losses.target import CannotShow, Description, Feature, Target, Traits

__all__ = [
    "AuditReport",
    "CannotShow",
    "Description",
    "Feature",
    "Layout",
    "Outcome",
    "Script",
    "Target",
    "Traits",
    "audit",
    "audit_all",
    "diff",
]
