"""Addressing and arithmetic shared by several kernel families."""
