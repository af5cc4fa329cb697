import subprocess
import sys

import einops
import numpy as np
import pytest

import lazyml as lm
from tests.support.processes import ROOT

CALLS = [
    lambda x: einops.rearrange(x, "b h (w k) -> (k b) w h", k=2),
    lambda x: einops.rearrange([x, x * 2], "n b h w -> b (n h) w"),
    lambda x: einops.rearrange(x[0], "h w -> h 1 w"),
    lambda x: einops.repeat(x, "b h w -> b (h k) n w", k=2, n=3),
    lambda x: einops.einsum(x, x[0], "b h w, k w -> b k h"),
    lambda x: einops.pack([x, x[:, 0]], "b * w")[0],
    lambda x: einops.unpack(x, [[], [3]], "b * w")[1],
    lambda x: einops.reduce(x > 0, "b h w -> w", "any"),
    *(
        lambda x, how=how: einops.reduce(x, "b (h k) w -> w h", how, k=2)
        for how in ("min", "max", "sum", "mean", "prod")
    ),
]


@pytest.mark.parametrize("call", CALLS)
def test_plain_einops_gives_what_it_gives_for_arrays(rng, call):
    array = rng.normal(size=(2, 4, 6)).astype(np.float32)
    result = call(lm.asarray(array))
    assert isinstance(result, lm.Tensor)
    np.testing.assert_allclose(einops.asnumpy(result), call(array), rtol=1e-5, atol=1e-6)


def test_gradients_pass_through_einops_under_capture():
    step = lm.capture(lm.grad(lambda x: einops.repeat(x * x, "n -> n k", k=3).sum()))
    for value in range(5):
        assert step(lm.full(2, float(value))).tolist() == [6 * value] * 2
    assert step.replay_count


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import einops, lazyml as lm",
        "import lazyml as lm; assert 'einops' not in sys.modules; import einops; gc.collect()",
    ],
)
def test_the_order_of_imports_does_not_matter(imports):
    script = (
        f"import gc, sys; {imports}; print(einops.rearrange(lm.ones((2, 3)), 'a b -> b a').shape)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output == "(3, 2)\n"
