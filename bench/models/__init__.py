"""Models that supply the benchmarks' inputs, and fake engines."""
