"""The CPU's templates on large shapes: against NumPy, on any number of threads, and for Arm."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyml as lm
from lazyml.codegen.lowering import lower
from lazyml.codegen.printers.llvm import print_llvm
from lazyml.ir.node import Op
from lazyml.runtime import compiled
from tests.support.cpu_workloads import WORKLOADS
from tests.support.devices import open_cpu, require
from tests.support.fences import fenced

each_workload = pytest.mark.parametrize("name", WORKLOADS)
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-13}


@functools.cache
def cpu(name, cores):
    return fenced(open_cpu(cores, require(name).compiler.target))


def results(name, device):
    with lm.default_device(device):
        tensors = WORKLOADS[name]()
        lm.realize(*tensors)
        return [x.numpy() for x in tensors]


def assert_as_on_numpy(name, device):
    for found, expected in zip(results(name, device), results(name, "numpy"), strict=True):
        if tolerance := TOLERANCES.get(expected.dtype.name):
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
        else:
            assert_array_equal(found, expected)


@pytest.fixture(autouse=True)
def exact_kernels(monkeypatch):
    monkeypatch.setattr(compiled, "_EXACT_SIZES", 1000)


@each_workload
@pytest.mark.parametrize("target", ["cpu", "avx2"])
def test_results_are_numpys(name, target):
    assert_as_on_numpy(name, cpu(target, 2))


@each_workload
def test_kernels_that_take_their_sizes_as_arguments_agree(name, monkeypatch):
    monkeypatch.setattr(compiled, "_EXACT_SIZES", 0)
    assert_as_on_numpy(name, cpu("cpu", 3))


@each_workload
@pytest.mark.parametrize("cores", [pytest.param(1, marks=pytest.mark.slow), 13])
def test_no_bit_depends_on_the_number_of_threads(name, cores):
    for found, usual in zip(*(results(name, cpu("cpu", n)) for n in (cores, 2)), strict=True):
        assert found.tobytes() == usual.tobytes()


@functools.cache
def arm_compiler(triple, processor):
    require("cpu")
    import llvmlite.binding as llvm

    from lazyml.runtime.cpu.compiler import Compiler
    from lazyml.runtime.cpu.targets import Target

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return Compiler(Target(triple, processor, "-sve"))


ARM = [("aarch64-unknown-linux-gnu", "cortex-a72"), ("arm64-apple-darwin", "apple-m1")]


def assembly(compiler, source):
    return compiler.machine.emit_assembly(compiler.optimised(source))


@each_workload
@pytest.mark.parametrize("chip", [ARM[0], pytest.param(ARM[1], marks=pytest.mark.slow)], ids=str)
def test_kernels_compile_for_arm_and_call_no_library(name, chip):
    compiler = arm_compiler(*chip)
    from lazyml.runtime.cpu.device import capabilities

    limits = capabilities(compiler.target, 4)
    for kernel in lm.schedule(*WORKLOADS[name](), capabilities=limits).kernels:
        leader = kernel.step.kernel.leader
        if leader is None or leader.op is not Op.ROUTINE:
            text = assembly(compiler, print_llvm(lower(kernel.step.kernel, limits)))
            assert "ret" in text and not re.search(r"\tbl\t", text)
            if leader is not None and leader.op is Op.MATMUL and leader.dtype is lm.float32:
                assert re.search(r"fmla.*\.4s", text)


@pytest.mark.parametrize("chip", ARM, ids=str)
def test_the_pool_compiles_for_arm(chip):
    compiler = arm_compiler(*chip)
    from lazyml.runtime.cpu import workers

    assert "isb" in assembly(compiler, workers.source(compiler.target.architecture))


@pytest.mark.parametrize(("name", "instruction"), [("product nt", "vfmadd"), ("pairs", "vpmaddwd")])
def test_avx2_kernels_use_its_vectors_and_no_wider_ones(name, instruction):
    with lm.default_device(require("avx2")) as device:
        (kernel,) = lm.schedule(*WORKLOADS[name]()).kernels
    text = assembly(device.compiler, kernel.source)
    assert re.search(rf"{instruction}.*ymm", text) and "zmm" not in text


@pytest.mark.parametrize("name", ["broadcast", "stencil", "padding", "softmax", "Q4_K vector"])
def test_views_along_lines_load_whole_vectors(name):
    with lm.default_device(require("cpu")):
        kernels = lm.schedule(*WORKLOADS[name]()).kernels
    gathers = sum(kernel.source.count("masked.gather") for kernel in kernels)
    assert gathers <= (2 if "vector" in name else 0)  # a declaration, and the packing of the vector


def test_attention_stores_no_scores():
    with lm.default_device(require("cpu")):
        query = lm.ones((1, 2, 4096, 16)).realize()
        result = lm.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
        (kernel,) = lm.schedule(result).kernels
    assert sum(node.size for node in kernel.step.kernel.outputs) == query.size
