import _thread
import os
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyml as lm
import lazyml.torch
from lazyml.runtime.plan_cache import plan_cache
from lazyml.torch.private import native


@pytest.fixture(params=["native guard", "Python guard"])
def guard(request):
    leaf(1.0).backward()
    native.answer_natively(request.param == "native guard")
    yield
    native.answer_natively(True)


def leaf(*values):
    return torch.tensor(values, device="lazyml", requires_grad=True)


def fail(*_):
    raise KeyError("from the hook")


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(fail)


@pytest.mark.parametrize("last", ["lazyml", "cpu"])
def test_backward_runs_on_the_calling_thread(last):
    x, threads = leaf(1.0, 2.0), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (x * x).to(last).sum().backward()
    assert threads == [threading.current_thread()]
    assert x.grad.tolist() == [2, 4]
    assert torch.autograd.is_multithreading_enabled()


HOOKS = {
    "tensor": lambda x, y: y.register_hook(fail),
    "leaf": lambda x, y: x.register_hook(fail),
    "accumulated": lambda x, y: x.register_post_accumulate_grad_hook(fail),
    "before a node": lambda x, y: y.grad_fn.register_prehook(fail),
    "after a node": lambda x, y: y.grad_fn.register_hook(fail),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_an_exception_in_a_hook_reaches_the_caller(hook, guard):
    x = leaf(1.0)
    HOOKS[hook](x, y := x * 2)
    with pytest.raises(KeyError, match="from the hook") as caught:
        y.sum().backward()
    assert caught.traceback[-1].name == "fail"
    z = leaf(3.0)
    assert torch.autograd.grad(z * z, z)[0].item() == 6


def test_exceptions_in_functions_unpacking_and_nested_passes_reach_the_caller(guard):
    def hooked(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(fail)
        return y + 1

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, fail):
        unpacked = leaf(1.0).exp()
    for y in (
        Failing.apply(leaf(1.0)),
        unpacked,
        checkpoint(hooked, leaf(1.0), use_reentrant=True),
    ):
        with pytest.raises(KeyError, match="from the hook"):
            y.sum().backward()


def test_an_exception_in_a_kernel_reaches_the_caller(guard):
    table = nn.Embedding(3, 2, sparse=True).to("lazyml")
    with pytest.raises(NotImplementedError, match="sparse"):
        table(torch.tensor([1], device="lazyml")).sum().backward()


@pytest.mark.skipif(not native.IS_POSSIBLE, reason="only for Linux on x86-64")
def test_an_interrupt_that_is_due_while_pytorch_asks_the_guard_is_raised_later(interruptible):
    results = []
    steps = _thread.interrupt_main, torch._C._accelerator_getDeviceIndex
    with pytest.raises(KeyboardInterrupt):
        results.extend(map(next, [iter(step, ...) for step in steps]))  # no Python in between
    assert results == [None, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA's backward threads forbid it")
def test_backward_works_after_a_fork():
    (leaf(1.0) * 2).sum().backward()
    if not (child := os.fork()):
        try:
            x = torch.ones(1, requires_grad=True)
            (x * 7).backward()
            os._exit(int(x.grad))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    model(torch.ones(3)).sum().backward()
    expected = 2 * weight.grad
    model.to("lazyml")(torch.ones(3, device="lazyml")).sum().backward()
    assert weight.device == weight.grad.device == torch.device("lazyml", 0)
    model.cpu()
    assert model[0].weight is weight and model[1].weight is weight
    assert_close(weight.grad, expected)


def test_a_module_leaves_the_meta_device():
    layer = nn.Linear(2, 2, device="meta").to_empty(device="lazyml")
    assert layer.weight.device.type == "lazyml"
    assert layer.to("meta").weight.is_meta


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_dropout_and_autocast(reentrant):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to("lazyml")
    results = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = torch.ones(4, 8, device="lazyml", requires_grad=True)
        with torch.autocast("lazyml", torch.bfloat16):
            y = run(x)
        y.sum().backward()
        results.append((x.grad.cpu(), torch.rand(3, device="lazyml").cpu()))
    assert_close(*results, rtol=0, atol=0)


def peak_and_plans(depth, run):
    """Of a step through blocks whose activations are 32 times as large as their inputs."""
    blocks = [nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)) for _ in range(depth)]
    x = torch.ones(512, 8).to("lazyml").requires_grad_()
    blocks = [block.to("lazyml") for block in blocks]
    torch.lazyml.reset_peak_memory_stats()
    lm.empty_cache()
    before = torch.lazyml.memory_allocated()
    for block in blocks:
        x = run(block, x)
    x.sum().backward()
    return torch.lazyml.max_memory_allocated() - before, len(set(plan_cache._entries.values()))


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_saves_memory_with_plans_that_are_alike(reentrant, preserve):
    def run(block, x):
        return checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=preserve)

    (_, few), (peak, plans) = peak_and_plans(4, run), peak_and_plans(12, run)
    assert peak < peak_and_plans(12, nn.Module.__call__)[0] / 2
    assert plans == few


def _loss(weight, x):
    return (x @ weight).tanh().sum()


TRANSFORMS = {
    "vmap of grad": lambda w, x: torch.func.vmap(torch.func.grad(_loss), (None, 0))(w, x),
    "jvp": lambda w, x: torch.func.jvp(_loss, (w, x), (w, x)),
    "jacrev": lambda w, x: torch.func.jacrev(lambda w: (x @ w).sin())(w),
    "hessian": torch.func.hessian(_loss),
    "functionalize": torch.func.functionalize(lambda w, x: (x @ w).view(-1).add_(1)),
    "inference": torch.inference_mode()(lambda w, x: (x @ w).t().mul_(2)[1:]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_cpu(name):
    inputs = torch.linspace(-1, 1, 6).view(3, 2), torch.linspace(0, 1, 12).view(4, 3)
    actual = TRANSFORMS[name](*(x.to("lazyml") for x in inputs))
    assert_close(actual, TRANSFORMS[name](*inputs), check_device=False)


def test_threads_train_side_by_side():
    results = {}

    def train(start):
        x = leaf(start)
        optimizer = torch.optim.SGD([x], lr=0.25)
        for _ in range(10):
            optimizer.zero_grad()
            (x * x).sum().backward()
            optimizer.step()
        results[start] = x.item()

    threads = [threading.Thread(target=train, args=(1024.0 * n,)) for n in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1024 * n: n for n in range(1, 5)}
