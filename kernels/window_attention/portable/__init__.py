"""Window attention in plain Triton, for every target, dtype and geometry."""
