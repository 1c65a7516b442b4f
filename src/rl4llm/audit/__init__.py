"""What a real loss optimises, and whether it has a silent bug. torch is imported only by an audit."""

from rl4llm.audit.results.changes import diff
from rl4llm.audit.results.report import AuditReport
from rl4llm.audit.run import audit, audit_all

__all__ = ["AuditReport", "audit", "audit_all", "diff"]
