"""What `rl4llm diagnose` found in a real run: the data, and its sentences, figure and page."""
