"""Torch losses and installed trainers, run on scripted batches. Importing this package imports no torch."""
