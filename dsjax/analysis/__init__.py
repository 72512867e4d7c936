"""Plans, benchmarks, profiles and device checks."""
