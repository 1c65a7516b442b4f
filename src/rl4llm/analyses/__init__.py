"""The questions that users ask of the engine: comparisons, fixed points, positions, staleness."""
