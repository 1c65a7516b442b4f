"""Advantages: what multiplies a token's score, before any ratio or aggregation. `base` has the interface."""
