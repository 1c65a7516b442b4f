"""verl's trainers, run from a batch of rollouts to the engine's update."""
