"""Evaluates source text with `xp` as NumPy and as lazyml, and compares what comes of it."""

import warnings

import numpy as np
import pytest

import lazyml as lm


def arrays():
    rng = np.random.default_rng(0)
    shapes = {"a": (2, 3, 4), "m": (3, 4), "v": (4,), "s": (5, 5), "w": (101,), "u": (101,)}
    given = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    given["n"] = np.where(np.eye(3, 4, 2), np.float32("nan"), given["m"])
    given["gaps"] = np.where(rng.random((4, 9)) < [[0.3], [0], [1], [0.8]], np.nan, rng.random(9))
    given["t"] = np.cumsum(rng.random(101) + 0.1).astype(np.float32)
    given["d"] = rng.normal(size=(3, 7))
    given["z"] = (given["m"] + 1j * given["a"][0]).astype(np.complex64)
    given["i"] = np.array([3, 1, 3, 0, 6, 1, 3], np.int32)
    given["k"] = rng.integers(-50, 50, (3, 4))
    given["b"] = rng.integers(0, 256, (2, 8)).astype(np.uint8)
    given["e"] = np.zeros(0, np.float32)
    edges = [0, -0.0, 1, -1, 0.5, -2.5, 8, 1e-30, -3e38, np.inf, -np.inf, np.nan]
    given["edge"] = np.array(edges, np.float32)
    return given


def run(xp, text):
    """The value of an expression, or of the last of several statements that semicolons separate."""
    names = {"xp": xp, "np": np, **{name: xp.asarray(x) for name, x in arrays().items()}}
    *statements, last = text.split("; ")
    with warnings.catch_warnings():
        if xp is np:
            warnings.simplefilter("ignore")
        exec("\n".join(statements), names)
        return eval(f"[{last}]", names)


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def assert_like_numpy(text, rtol=2e-5, atol=1e-6):
    """Dtypes must be NumPy's, except that its double precision may be single."""
    results, expected = leaves(run(lm, text)), leaves(run(np, text))
    lm.realize(*(x for x in results if isinstance(x, lm.Tensor)))
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if not isinstance(result, lm.Tensor):
            assert result == wanted, f"result {number}"
            continue
        result, wanted = result.numpy(), np.asarray(wanted)
        single = {"float64": "float32", "complex128": "complex64"}.get(wanted.dtype.name)
        assert result.shape == wanted.shape, f"result {number}"
        assert result.dtype.name in (wanted.dtype.name, single), f"result {number}"
        if result.dtype.kind in "fc":
            scale = 1e-7 if result.real.itemsize == 8 else 1
            np.testing.assert_allclose(
                result, wanted, rtol * scale, atol * scale, err_msg=f"result {number}"
            )
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=f"result {number}")


def assert_refused_like_numpy(text):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError)) as theirs:
        run(np, text)
    kind = next(x for x in type(theirs.value).__mro__ if x.__module__ == "builtins")
    with pytest.raises(kind):
        [x.numpy() for x in leaves(run(lm, text)) if isinstance(x, lm.Tensor)]


def lines(text):
    """A test for each line."""
    cases = [line for line in text.splitlines() if line and line[0] != "#"]
    return pytest.mark.parametrize("text", cases, ids=[line[:40] for line in cases])
