"""Random integer expressions whose parts a compiler can tell to be small, such as 0 or -1.

Drivers narrow such values to fewer bits, and have faults there that programs on data seldom reach.
"""

import random

import numpy as np

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"]
#: A 64-bit division is a branch, so values beside it cross blocks.
_SURROUNDINGS = [
    "{}",
    "xp.stack([{}, x // three])",
    "xp.stack([{}, y % three])",
    "xp.where(y > three, {}, x // three)",
    "({}).astype('float32')",
    "xp.max({}, axis=0, keepdims=True)",
    "xp.minimum(xp.minimum({}, y), three)",
]


def _term(choices, depth):
    if depth == 0:
        return choices.choice(["x", "x", "y", "zero", "one", "(-one)", "three"])
    a, b = _term(choices, choices.randrange(depth)), _term(choices, depth - 1)
    left = choices.choice(["x", "y", a])
    test = f"({left} {choices.choice(['<', '>', '==', '<='])} {choices.choice(['zero', 'one'])})"
    terms = [
        f"xp.where({test}, {a}, {b})",
        f"xp.where({test}, zero, -one)",
        f"{test}.astype(dtype)",
        f"({choices.choice(['', 'zero '])}-{test}.astype(dtype))",
        f"{choices.choice(['xp.sign', 'abs'])}({b})",
        f"{choices.choice(['xp.sign', 'abs', '-', '~'])}({b})",
        f"({b} {choices.choice(['+', '-', '*', '|', '&', '^', '//', '%'])} {a})",
        f"({b} {choices.choice(['<< one', '>> one', '// three'])})",
        f"xp.{choices.choice(['maximum', 'minimum'])}({a}, {b})",
        f"({b}).astype({choices.choice(INTEGERS)!r}).astype(dtype)",
    ]
    return f"({choices.choice(terms)})"


def generate(seed):
    """An expression, the dtype that its `x` is stored in, and the dtype that it works in."""
    choices = random.Random(seed)
    term = _term(choices, choices.randint(2, 3))
    dtype = choices.choice([*INTEGERS, "int32", "int64", "int64", "int64"])
    return choices.choice(_SURROUNDINGS).format(term), choices.choice(INTEGERS[:5]), dtype


def evaluate(xp, expression, stored, dtype):
    """Its value as a list, with NumPy or lazyml for `xp`."""
    x = xp.asarray(np.array([-128, -6, -1, 1, 5, 127, 0, 3]).astype(stored)).astype(dtype)
    y = xp.asarray(np.array([4, -(2**40) - 7, 0, 9, -1, 2, 1, 7]).astype(dtype))
    numbers = {"zero": xp.zeros_like(x), "one": xp.ones_like(x), "three": xp.full_like(x, 3)}
    with np.errstate(all="ignore"):
        return eval(expression, {"xp": xp, "x": x, "y": y, "dtype": dtype, **numbers}).tolist()
