"""The built-in tasks, and the ways to make your own."""
