import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lazyml.torch  # noqa: F401
from lazyml.torch import autocast
from lazyml.torch.table import operators

#: Each takes a float32 matrix and one in the lower precision. None stands for that precision.
CASES = {
    "linear": (lambda x, h: F.linear(x, x, x[0]), None),
    "a list of operands": (lambda x, h: torch.einsum("ij,jk", x, h), None),
    "convolution": (lambda x, h: F.conv1d(x[None], x[..., None]), None),
    "attention": (lambda x, h: F.scaled_dot_product_attention(*[x[None, None]] * 3, h), None),
    "untouched": (lambda x, h: h.relu() * 2, None),
    "float64": (lambda x, h: x.double() @ x.double(), torch.float64),
    "integers": (lambda x, h: x.long().sum(), torch.int64),
    "exp": (lambda x, h: h.exp(), torch.float32),
    "power of a number": (lambda x, h: 2**h, torch.float32),
    "layer norm": (lambda x, h: F.layer_norm(h, (2,), x[0]), torch.float32),
    "softmax": (lambda x, h: h.softmax(0), torch.float32),
    "softmax with a dtype": (lambda x, h: h.softmax(0, h.dtype), None),
    "sum with a dtype": (lambda x, h: h.sum(0, dtype=h.dtype), None),
    "norm": (lambda x, h: torch.ops.aten.norm(h, 2), torch.float32),
    "cross-entropy": (lambda x, h: F.cross_entropy(h, x[0].long()), torch.float32),
    "mixed operands": (lambda x, h: torch.dot(x[0], h[0]), torch.float32),
    "half operands": (lambda x, h: torch.dot(h[0], h[0]), None),
}


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_results_have_the_dtypes_of_cudas_autocast(name, lower):
    (function, dtype), x = CASES[name], torch.tensor([[1.0, 0.5], [0.25, 2.0]])
    with torch.autocast("lazyml", lower):
        result = function(x.to("lazyml"), x.to("lazyml", lower))
    assert result.dtype == (dtype or lower)
    assert_close(result.cpu().float(), function(x, x).float(), rtol=2**-6, atol=0)


def test_every_operator_with_a_rule_for_cuda_has_one_here():
    theirs = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    theirs = {x for x in theirs if x.startswith("aten::") and "cudnn" not in x}
    ours = {op.name() for op in operators(" ".join(autocast.POLICIES))}
    assert {x for x in theirs - ours if "name" not in x} == set()  # we have no named axes


def test_binary_cross_entropy_is_refused_as_on_cuda():
    x = torch.full((2,), 0.5, device="lazyml")
    with torch.autocast("lazyml"), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(x, x)


def test_each_devices_autocast_leaves_the_other_alone():
    x = torch.ones(2, 2)
    for mode, other in (("lazyml", x), ("cpu", x.to("lazyml"))):
        with torch.autocast(mode, torch.bfloat16):
            assert (other @ other).dtype == torch.float32


def test_a_changed_weight_takes_effect_within_the_block():
    weight = torch.ones(1, 1, device="lazyml", requires_grad=True)
    with torch.autocast("lazyml"):
        (weight @ weight).backward()
        with torch.no_grad():
            weight += weight.grad
        assert (weight @ weight).item() == 9
    assert weight.grad.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_traced_by_torch_compile(inside):
    def function(x):
        with torch.autocast("lazyml", torch.bfloat16, enabled=inside or enabled):
            y = F.linear(x, x)
            return y, y.softmax(0)

    x, enabled = torch.eye(2, device="lazyml", requires_grad=True), not inside
    with torch.autocast("lazyml", torch.bfloat16, enabled=enabled):
        actual = torch.compile(function, backend="lazyml", fullgraph=True)(x)
    assert [y.dtype for y in actual] == [torch.bfloat16, torch.float32]
    assert_close(actual, function(x))
    assert_close(*(torch.autograd.grad(y[1][0, 0], x) for y in (actual, function(x))))
