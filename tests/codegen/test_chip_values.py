"""The variants that each chip chooses at real sizes give right values on the software driver."""

import os

import pytest

from tests.support.processes import run_script
from tools.vendor_checks.chips import CHIPS
from tools.vendor_checks.workloads import WORKLOADS

pytestmark = pytest.mark.slow

USUAL = [name for name, chip in CHIPS.items() if chip.is_usual]
#: A model's shapes cannot be cut one by one, and nor can the pieces in which blocks are repacked.
NAMES = [name for name in WORKLOADS if not name.startswith(("gpt2", "repack"))]
#: To save time: each step of these formats' decoding is also one of another format's.
NAMES = [name for name in NAMES if not any(x in name for x in ("Q3_K", "IQ4_NL", "Q5_F"))]
#: Their vectors' signs are free, or their products depend on the shape. `tests/linalg` has them.
FACTORED = ("svd", "eigh", "qr", "cholesky", "inverse-64")
NAMES = [name for name in NAMES if not name.startswith(FACTORED)]
SHARES = 12


@pytest.fixture
def faults(vulkan):
    if vulkan.info.kind != "software":
        pytest.skip("only a software driver gives a kernel more shared memory than it reports")

    def faults(names, chips, prelude=""):
        script = f"for name in {names}:\n for fault in faults(name, {chips}): print(fault)"
        output, _ = run_script(
            f"from tests.support.chip_values import faults\n{prelude}\n{script}",
            # The layer would hold kernels to this driver's limits. `tools/vendors` has the chips'.
            VK_INSTANCE_LAYERS="",
            GALLIVM_PERF="nopt",  # compiling takes longer than running
        )
        return output.splitlines()

    return faults


@pytest.mark.parametrize("share", range(SHARES))
def test_workloads_give_what_numpy_does(faults, share):
    # Neighbouring workloads are of one kind, so each kind still meets every chip.
    chips = USUAL if os.environ.get("LAZYML_TEST_ALL_CHIPS") else USUAL[share % 2 :: 2]
    assert faults(NAMES[share::SHARES], chips) == []


def test_a_kernel_that_is_wrong_only_on_wide_subgroups_is_caught_only_there(faults):
    wrong = (
        "from lazyml.codegen.kernel_builder import KernelBuilder as Builder\n"
        "shuffle = Builder.shuffle_xor\n"
        "Builder.shuffle_xor = lambda builder, value, mask: shuffle(builder, value, mask % 32)"
    )
    (fault,) = faults(["sum-rows-float32"], ["iris-xe", "rdna2", "vega"], wrong)
    assert fault.startswith("sum-rows-float32 on vega: result 0 is wrong")
