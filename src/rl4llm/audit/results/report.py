from rl4llm.audit.report import AuditRow  # noqa: F401
