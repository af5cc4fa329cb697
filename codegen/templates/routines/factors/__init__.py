"""The templates of the routines in `lazyml/ir/factors.py`, for real and complex matrices."""
