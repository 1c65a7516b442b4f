"""Reading a launch script for the commands that it would run. Nothing in it is ever executed."""
