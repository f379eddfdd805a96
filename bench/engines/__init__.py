"""Drafters made of vLLM's and SGLang's own classes, with random weights and no server.

The engine loads each one through its plug-in loader, so `DSPARK_DISABLE` decides whose kernels
it runs. The benchmark of this package and `tests/engines` drive them.
"""
