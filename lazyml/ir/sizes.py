"""Rounding of sizes and counts."""

from __future__ import annotations


def ceil_div(size: int, part: int) -> int:
    """How many parts it takes to cover a size."""
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    """The smallest multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def largest_divisor(size: int, most: int) -> int:
    """The largest divisor of `size` that is at most `most`; 1 if there is none."""
    return next((part for part in range(min(size, most), 1, -1) if size % part == 0), 1)


def power_of_two_above(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def power_of_two_below(size: int) -> int:
    """The largest power of two that is at most `size`; 1 if there is none."""
    return 1 << max(size, 1).bit_length() - 1
