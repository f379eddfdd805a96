"""Kernel launches as values: how a plan is compiled for a target, interpreted or launched."""
