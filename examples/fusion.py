"""A computation written step by step, and the two kernels that it becomes."""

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


if __name__ == "__main__":
    main()
