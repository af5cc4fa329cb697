"""Arithmetic and elementary functions in kernel IR, for float32 and float64 alike.

Shader built-ins are loose or undefined over much of their range, so these functions take little
from the device beyond addition, multiplication, division and square roots. None has a loop or a
branch. None needs `fma` to be fused, and the float32 ones need no 64-bit integers.
"""
