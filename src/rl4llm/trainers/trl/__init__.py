"""TRL's trainers, run through `trainer.train()`."""
