"""A computation written step by step, the two kernels that it becomes, and what fusion saves."""

import timeit

import numpy as np

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.lowering import lower
from lazyml.codegen.printers.glsl import print_glsl
from lazyml.ir.capabilities import Capabilities


def softmax(x, xp):
    exponentials = xp.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def glsl(kernel, device):
    """A Vulkan device's own source. Elsewhere, what the plainest GPU would be given."""
    if device.info.backend == "vulkan":
        return kernel.source
    return print_glsl(lower(kernel.step.kernel, Capabilities()))


def gated(x, gate, xp):
    return softmax(xp.tanh(x) / (1 + xp.exp(-gate)) + x * 0.5, xp)


def race(generator):
    """NumPy passes over memory for each operation. Fused, all of them take one pass."""
    arrays = generator.standard_normal((2, 2000, 1000), np.float32)
    x, gate = map(lm.asarray, arrays)
    np.testing.assert_allclose(gated(x, gate, lm).numpy(), gated(*arrays, np), rtol=1e-4)

    def fused():
        gated(x, gate, lm).realize()
        lm.synchronize()

    ours, theirs = (
        min(timeit.repeat(run, number=1, repeat=10)) for run in (fused, lambda: gated(*arrays, np))
    )
    print(
        f"\nA gated softmax of 2000 x 1000 takes {ours * 1e3:.2f} ms on {x.device}, and "
        f"{theirs * 1e3:.2f} ms in NumPy: {theirs / ours:.1f} times as fast."
    )


def main():
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape, np.float32) for shape in ((64, 32), (32, 16), (16,))]
    x, weight, bias = map(lm.asarray, arrays)

    y = softmax(F.relu(x @ weight + bias), lm)  # nothing has run yet

    plan = lm.visualize(y, path="fusion.html")
    for kernel in plan.kernels:
        print(f"\n{'-' * 30} {kernel.name} {'-' * 30}\n{glsl(kernel, y.device)}")
    print("softmax(relu(x @ weight + bias)) is", plan)
    for number, kernel in enumerate(plan.kernels):
        print(f"Kernel {number} fuses {', '.join(kernel.operations)}.")

    expected = softmax(np.maximum(arrays[0] @ arrays[1] + arrays[2], 0), np)
    difference = np.abs(y.numpy() - expected).max()
    print(f"It differs from NumPy's result by {difference:.1e}. fusion.html draws the graph.")
    race(generator)


if __name__ == "__main__":
    main()
