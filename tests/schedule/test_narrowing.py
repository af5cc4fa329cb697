"""int64 work is done in 32 bits where bounds prove that safe, and nowhere else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.lowering import lower
from lazyml.codegen.printers.glsl import print_glsl
from lazyml.ir.capabilities import Capabilities
from lazyml.models.rotary import RotaryEmbedding
from tests.support.comparing import assert_like_numpy
from tests.support.devices import BACKENDS, require, variant

N = 64


def sources(result):
    plan = lm.schedule(result, capabilities=Capabilities())
    return [print_glsl(lower(kernel.step.kernel, Capabilities())) for kernel in plan.kernels]


def matrix():
    return lm.asarray(np.ones((N, N), np.float32))


NARROW = {
    "mask": lambda x, at: lm.where(at[:, None] + 3 >= at, x, 0),
    "band": lambda x, at: x * (abs(at[:, None] - at) < 5),
    "index": lambda x, at: x[at, (at * 7 + 1) % N],
    "strided": lambda x, at: x[lm.arange(N - 1, 0, -2) // 2],
    "joined": lambda x, at: x[lm.concat([at[1:], at[:1]])],
    "one_hot": lambda x, at: x * F.one_hot(at, N),
    "argmax": lambda x, at: lm.take_along_axis(x, x.argmax(1, keepdims=True) - 1, 1),
    "search": lambda x, at: x[lm.searchsorted(x[0], x[1]) - 1],
    "count": lambda x, at: (x > 0).sum(1) / N,
    "rank": lambda x, at: x[lm.cumsum(x[0] > 0) - 1],
    "rotary": lambda x, at: RotaryEmbedding(N)(x, lm.asarray(5, lm.int32)),
    "angles": lambda x, at: x * lm.sin((at + 1000) * 0.5),
    "dice": lambda x, at: x[lm.random.randint(N, size=N)],
}


@pytest.mark.parametrize("name", NARROW)
def test_work_on_positions_has_no_64_bit_integers(name):
    assert not any("int64" in text for text in sources(NARROW[name](matrix(), lm.arange(N))))


def test_a_gather_by_argsort_reads_its_positions_in_32_bits():
    x = matrix()
    kernels = sources(lm.take_along_axis(x, x.argsort(1), 1))
    assert len(kernels) == len(sources(lm.sort(x)))
    assert not any(" int64_t" in text for text in kernels)  # the keys are unsigned


def test_positions_are_widened_in_the_kernel_that_finds_them():
    assert len(sources(matrix().argmax(1))) == 1


@pytest.mark.parametrize(
    "work", [lambda: lm.arange(100_000) ** 2 > 5, lambda: lm.arange(N) + 2**31 - 5 > 0]
)
def test_what_may_overflow_stays_wide(work):
    assert "int64" in sources(work())[0]


def test_one_plan_serves_scalars_of_one_size_and_a_larger_one_gets_its_own(device):
    def run(factor):
        assert (lm.arange(N) * factor).tolist() == [at * factor for at in range(N)]

    run(3)
    compiled = lm.stats().kernels_compiled
    for factor in (-32768, 32767):
        run(factor)
    assert lm.stats().kernels_compiled == compiled
    for factor in (32768, 2**31 - 1, 2**40):
        run(factor)


@pytest.mark.parametrize("wide_integers", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_results_at_the_edge_of_32_bits_are_numpys(backend, wide_integers):
    cases = [
        lambda xp, x: (xp.arange(100_000) ** 2).sum(),
        lambda xp, x: xp.arange(2**31 - 2, 2**31 + 2),
        lambda xp, x: xp.arange(70_000)[-3:] * 32767,
        lambda xp, x: -x.astype("int64"),
        lambda xp, x: abs(x.astype("int64")),
        lambda xp, x: x.astype("int64") // -1,
        lambda xp, x: x.astype("int64") % -7 * 3,
        lambda xp, x: (x.astype("int64") >> 40) + (xp.arange(4) << 31),
        lambda xp, x: x.astype("uint32").astype("int64") > 5,
        lambda xp, x: x.astype("int64").astype("uint64"),
        lambda xp, x: xp.cumsum(abs(x.astype("int64") // 2) + 5),
        lambda xp, x: (xp.pad(xp.arange(4) + 2**31 - 4, 1) - 2**31) * 2,
        lambda xp, x: x.argmax() * 2**31 + x.argsort(),
    ]
    if require(backend).capabilities.processor and not wide_integers:
        pytest.skip("every CPU has 64-bit integers")
    with lm.default_device(variant(backend, wide_integers=wide_integers)):
        assert_like_numpy(cases, np.int32([-(2**31), 2**31 - 1, -1, 7]))


_NUMBERS = st.sampled_from([0, 1, -1, 5, 32767, -32768, 32768, 2**31 - 1, -(2**31), 2**31])
_TERMS = st.recursive(
    st.sampled_from(["at", "small", "word"]),
    lambda term: st.one_of(
        st.builds(
            "({} {} {})".format,
            term,
            st.sampled_from("+ - * * // % & | ^ >>".split()),
            term | _NUMBERS,
        ),
        st.builds("{}({})".format, st.sampled_from("- ~ abs xp.sign xp.cumsum".split()), term),
        st.builds("xp.{}({}, {})".format, st.sampled_from(["maximum", "fmod"]), term, term),
        st.builds("xp.where({} < {}, {}, {})".format, term, term, term, _NUMBERS),
    ),
    max_leaves=6,
)


@given(st.lists(_TERMS, min_size=3, max_size=3))
def test_any_expression_of_bounded_integers_is_numpys(terms):
    def evaluate(xp):
        small = xp.asarray(np.int16([-32768, 32767, -1, 0, 1, 32767])).astype("int64")
        word = xp.asarray(np.int32([2**31 - 1, -(2**31), -(2**31), 3, 0, -1])).astype("int64")
        names = {"xp": xp, "at": xp.arange(6), "small": small, "word": word}
        with np.errstate(all="ignore"):
            return [eval(term, names).tolist() for term in terms]

    assert evaluate(lm) == evaluate(np)
