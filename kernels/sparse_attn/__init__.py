"""Sparse attention: each query has its own list of key indices."""
