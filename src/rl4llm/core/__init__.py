"""Languages, policies, tasks and the passes over them, with the helpers that every room shares."""
