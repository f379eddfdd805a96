"""Attention from a draft block to its sliding window and to itself."""
