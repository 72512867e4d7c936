"""Running a model: steps, sampling, the pure `generate`, and the engine."""
