"""Kernels that update the slots' counters, and derive masks and indices from them."""
