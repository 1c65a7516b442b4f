from rl4llm.audit.sentences import all_table, findings  # noqa: F401
