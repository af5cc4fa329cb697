"""Files of tensors: `lm.save` and `lm.load`. Nothing here unpickles or runs what it reads."""

from lazyml.io.files import load, save

__all__ = ["load", "save"]
