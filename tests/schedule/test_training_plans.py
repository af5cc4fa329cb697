"""What the usual pieces of a training step cost a large GPU, in kernels and stored values."""

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir.capabilities import Capabilities, MatrixUnit
from tools.vendor_checks.unplugged import kernels_of

GPU = Capabilities(
    compute_units=132,
    subgroup_size=32,
    max_shared_bytes=49152,
    matrix_units=(MatrixUnit(lm.bfloat16, 16, 16, 16),),
)


def stored(*shape):
    return lm.zeros(shape, lm.bfloat16).realize().requires_grad_()


def writing(work, size):
    """For each kernel that writes values of this size: whether it is a product, and how many."""
    kernels = (x for x in kernels_of(work, GPU) if x.inputs)
    counts = ((bool(x.leader), sum(y.size == size for y in x.outputs)) for x in kernels)
    return [pair for pair in counts if pair[1]]


def test_an_activation_and_its_gradient_are_epilogues_and_the_bias_is_added_once():
    def work():
        operands = x, up, bias, down = stored(512, 64), stored(320, 64), stored(320), stored(8, 320)
        y = F.linear(F.gelu(F.linear(x, up, bias), approximate="tanh"), down)
        return lm.autograd.grad(y.square().sum(), operands)

    assert writing(work, 512 * 320) == [(True, 2), (True, 1)]
    assert sum(y.shape == (320,) for x in kernels_of(work, GPU) for y in x.inputs) == 1


def test_cross_entropy_stores_nothing_of_the_size_of_the_logits_but_their_gradient():
    def work():
        logits = stored(600, 5000)
        with lm.amp.autocast(dtype=lm.bfloat16):
            loss = F.cross_entropy(logits, lm.zeros(600, lm.int64).realize())
        return [loss.detach(), *lm.autograd.grad(loss, [logits])]

    assert writing(work, 600 * 5000) == [(False, 1)]


def test_a_thin_product_is_split_only_if_its_tiles_would_leave_memory_idle():
    def kernels(columns, depth):
        found = kernels_of(lambda: [stored(16, depth) @ stored(columns, depth).T], GPU)
        return sum(bool(x.inputs) for x in found)

    assert (kernels(512, 2048), kernels(4096, 4096), kernels(14336, 4096)) == (1, 2, 1)
