from rl4llm.audit.trials import batches  # noqa: F401
