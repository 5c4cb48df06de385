"""Tensors in, tensors out: the detector, its heads, and its starting weights."""
