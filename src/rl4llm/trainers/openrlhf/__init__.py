"""OpenRLHF's trainer, run from a batch of rollouts to the actor's update."""
