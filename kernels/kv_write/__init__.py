"""Kernels that apply RMSNorm and RoPE to KV rows and store them."""
