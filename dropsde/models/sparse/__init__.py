"""Sparse regression with f = x . (v * v), in which label noise finds the sparse solution.

The model is that of HaoChen, Wei, Lee and Ma, "Shape matters: understanding the implicit bias of
the noise covariance" (2021).
"""
