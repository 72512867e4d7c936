"""Device pools, page addressing, and the description of a step's batch."""
