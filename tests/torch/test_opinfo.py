"""PyTorch's OpInfo database on our device, and the tool that runs it.

The database changes settings of PyTorch and Hypothesis on import, so only workers import it.
"""

import os

import pytest
import torch

import lazyml.torch  # noqa: F401
from tools.torch_checks import operators
from tools.torch_checks.calls import Call
from tools.torch_checks.comparing import MismatchError
from tools.torch_checks.outcomes import Verdict, in_workers, new_worker

LACKING = {
    "chalf",
    "linalg.ldl_factor",
    "linalg.ldl_factor_ex",
    "linalg.ldl_solve",
    "sparse.mm",
    "sparse.sampled_addmm",
    "to_sparse",
}


def passing(outcomes):
    outcomes = list(outcomes)
    allowed = dict.fromkeys(LACKING, Verdict.RAISES)
    failed = [x for x in outcomes if x.verdict > allowed.get(x.name, Verdict.PASSES)]
    assert not failed, "\n".join(x.describe(verbose=True) for x in failed)
    return sum(x.verdict is Verdict.PASSES for x in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(("names", "count"), [("[!m-z]*", 269), ("[m-z]*", 332)])
def test_every_float32_sample_agrees_with_the_cpu(names, count):
    passed = passing(operators.outcomes([names]))
    assert passed == count or torch.__version__ < "2.13"  # whose database has fewer names


@pytest.mark.slow
def test_a_sample_agrees_on_vulkan(vulkan, monkeypatch):
    monkeypatch.setenv("LAZYML_BACKEND", "vulkan")
    names = "addmm cumsum fft.rfft index_add linalg.solve nn.functional.conv2d softmax topk".split()
    assert passing(operators.outcomes(names, limit=1)) == len(names)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda x: x * 1.001, "result 0 differs"),
        (lambda x: x.double(), "shapes or dtypes differ"),
        (lambda x: x.cpu(), "on another device"),
        (lambda x: 2 * x - x.detach(), "gradient 0 differs"),
        (lambda x: x + (x.data.as_strided((1,), (1,), 0).zero_()), "storage 0 differs"),
    ],
)
def test_the_tool_notices_a_fault(fault, found):
    sample = torch.arange(1.0, 9.0)[1::2].requires_grad_()
    call = Call(lambda x: x * 1 if x.is_cpu else fault(x), (sample,), {})
    with pytest.raises(MismatchError, match=found):
        call.compare(call.observe("lazyml"), call.observe("cpu"))


def test_a_worker_that_dies_is_reported_by_name():
    found = in_workers(os._exit, [1, 2], [new_worker()])
    assert [(x.name, x.verdict) for x in found] == [(1, Verdict.CRASH), (2, Verdict.CRASH)]
