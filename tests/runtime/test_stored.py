"""Plans and sources that one process leaves for the next."""

import dataclasses
import inspect
import os
import shutil
import subprocess
from functools import partial
from unittest import mock

import numpy as np
import pytest

import lazyml as lm
from lazyml import edition
from lazyml.ir import build
from lazyml.ir.node import HostWork, Op
from lazyml.ir.scope import ModuleNames
from lazyml.runtime import compiled, disk_cache, registry, stored, tuning
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.plan_cache import plan_cache
from lazyml.schedule.reports.attribution import lines_of, owners_of
from lazyml.schedule.snapshot import take_snapshot
from lazyml.tensor.building import apply
from tests.support.plans import counting_plans
from tests.support.processes import ROOT, run_script

ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LAZYML_CACHE_PLANS")
    monkeypatch.setattr(stored, "_MIN_NODES", 0)
    return tmp_path / "cache"


def anew(work, device="numpy", **capabilities):
    """Run `work` on a device that knows no plan or kernel. Also gives how many of each it made."""
    info = lm.get_device(device).info
    device = registry.backend_module(info.backend).open_device(info)
    device.capabilities = dataclasses.replace(device.capabilities, **capabilities)
    with (
        lm.default_device(device),
        counting_plans() as plans,
        mock.patch.object(compiled, "lower", wraps=compiled.lower) as lower,
    ):
        return work(), len(plans), lower.call_count


def product():
    x = lm.asarray(ARRAY)
    return (x @ x.T + x.sum(1)).tolist()


PRODUCT = (ARRAY @ ARRAY.T + ARRAY.sum(1)).tolist()


def test_a_later_run_neither_plans_nor_lowers(device):
    first, later = anew(product, device), anew(product, device)
    assert first[:2] == (PRODUCT, 1) and bool(first[2]) == isinstance(device, CompiledDevice)
    assert later == (PRODUCT, 0, 0)


def test_small_plans_are_not_stored(folder, monkeypatch):
    monkeypatch.setattr(stored, "_MIN_NODES", 200)
    assert anew(product) == anew(product) == (PRODUCT, 1, 0)
    assert not folder.exists()


def test_a_setting_turns_it_off(folder, monkeypatch):
    anew(product, "cpu")
    monkeypatch.setenv("LAZYML_CACHE_PLANS", "0")
    assert anew(product, "cpu")[1:] == (1, 2)


def times_constant(x, number):
    return x * lm.Tensor(build.constant(number, x.dtype), x.device)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_graphs_that_differ_in_one_thing_have_their_own_plans(backend):
    square = ARRAY[:, :3] + 1
    cases = [
        (lambda x: times_constant(x, 0.0), square * 0.0),
        (lambda x: times_constant(x, -0.0), square * -0.0),
        (lambda x: x.sum(0), square.sum(0)),
        (lambda x: x.sum(1), square.sum(1)),
        (lambda x: x[:2] - x[1:], square[:2] - square[1:]),
        (lambda x: x[1:] - x[:2], square[1:] - square[:2]),
        (lambda x: x.astype("int8"), square.astype("int8")),
        (lambda x: x.astype("uint8"), square.astype("uint8")),
    ]
    for plans in (1, 0):
        for function, expected in cases:
            found = anew(lambda: function(lm.asarray(square)).numpy().tobytes(), backend)  # noqa: B023
            assert found[:2] == (expected.tobytes(), plans)


def test_the_bodies_of_composites_count_and_scalars_do_not():
    def softmax(axis, scale):
        return lambda: lm.nn.functional.softmax(lm.asarray(ARRAY[:, :3].T) * scale, axis).numpy()

    for axis, scale, plans in ((0, 1.5, 1), (1, 1.5, 1), (0, 0.25, 0), (1, 0.25, 0)):
        powers = np.exp(ARRAY[:, :3].T * scale)
        found, made, _ = anew(softmax(axis, scale))
        np.testing.assert_allclose(found, powers / powers.sum(axis, keepdims=True), 1e-5)
        assert made == plans


def test_an_input_that_is_still_held_is_not_overwritten():
    def doubled(keeps):
        x = lm.asarray(ARRAY)
        kept = x.copy() if keeps else None
        x *= 2
        return x.tolist(), keeps and kept.tolist()

    assert anew(lambda: doubled(False))[0] == ((2 * ARRAY).tolist(), False)
    assert anew(lambda: doubled(True))[0] == ((2 * ARRAY).tolist(), ARRAY.tolist())


def test_other_capabilities_get_other_plans_and_sources():
    assert anew(product, "cpu") == anew(product, "cpu", alignment=512) == (PRODUCT, 1, 2)


def test_a_tuned_variant_takes_the_place_of_a_stored_source(vulkan, monkeypatch):
    def tripled():
        assert (lm.asarray(np.ones(4000, np.float32)) * 3).tolist() == [3] * 4000
        return set(lm.get_device()._binaries._entries)

    (default,) = anew(tripled, vulkan)[0]
    calls = iter(range(100, 0, -10))  # the last variant wins
    time = tuning._Bench.time
    monkeypatch.setattr(tuning._Bench, "time", lambda x, y, _: time(x, y, 0) * 0 + next(calls))
    with mock.patch.dict(os.environ, LAZYML_TUNE="1"):
        anew(tripled, vulkan)
    (tuned,), *made = anew(tripled, vulkan)
    assert tuned != default and made == [0, 0]


def test_a_plan_runs_the_functions_of_the_program_at_hand():
    def scaled(factor):
        def scale(array):
            array *= factor

        x = lm.asarray(ARRAY) + 1
        return apply(Op.HOST, [x], x.shape, x.dtype, HostWork("scale", scale, ())).tolist()

    assert anew(lambda: scaled(2))[:2] == (((ARRAY + 1) * 2).tolist(), 1)
    assert anew(lambda: scaled(3))[:2] == (((ARRAY + 1) * 3).tolist(), 0)


def test_an_edited_custom_kernel_is_what_runs(vulkan):
    def scaled(factor):
        body = f"void main() {{ uint i = gl_GlobalInvocationID.x; y[i] = x[i] * {factor}; }}"
        kernel = lm.custom_kernel("scale", ["x"], ["y"], glsl=body)
        return kernel(lm.asarray(ARRAY)).tolist()

    for factor, plans in ((2, 1), (3, 1), (2, 0)):
        assert anew(lambda: scaled(factor), vulkan)[:2] == ((ARRAY * factor).tolist(), plans)  # noqa: B023


def test_plans_and_errors_name_the_lines_and_modules_of_the_running_program():
    class Earlier(lm.nn.Module):
        def forward(self, x, index):
            return x[index].sum(1), inspect.currentframe().f_lineno

    class Later(lm.nn.Module):
        def forward(self, x, index):
            return x[index].sum(1), inspect.currentframe().f_lineno

    def run(module):
        result, line = module(lm.asarray(ARRAY), lm.asarray([0, 2]))
        plan = plan_cache.launcher(take_snapshot([result.node]), result.device).plan
        assert result.tolist() == [6, 38]
        assert {x for step in plan.steps for x in lines_of(step.kernel)} == {f"{__file__}:{line}"}
        assert {str(x) for x in owners_of(plan, ModuleNames())} == {type(module).__name__}
        with pytest.raises(IndexError, match=f"line {line}\\b"):
            module(lm.asarray(ARRAY), lm.asarray([0, 3]))[0].tolist()

    assert anew(lambda: run(Earlier()))[1] > 0
    assert anew(lambda: run(Later()))[1] == 0


@pytest.mark.parametrize(
    "content",
    [b"\xff", b"[", b"[" * 100_000, b"7", b"[]", b'[["tuple", "99999"]]', b'[["list", 1, 2]]'],
    ids=range(7),
)
def test_an_entry_of_other_content_is_a_miss_and_is_written_again(content):
    anew(product, "cpu")
    for path, _ in disk_cache.entries():
        if path.parent.name in ("plans", "sources"):
            path.write_bytes(disk_cache._digest(path, content) + content)
    assert anew(product, "cpu") == (PRODUCT, 1, 2)
    assert anew(product, "cpu") == (PRODUCT, 0, 0)


def test_an_entry_under_the_name_of_another_is_a_miss(folder):
    anew(product, "cpu")
    first, second = (folder / "sources").iterdir()
    shutil.copy(first, second)
    assert anew(product, "cpu") == (PRODUCT, 0, 1)


def test_a_folder_that_is_read_only_serves_what_it_has(monkeypatch):
    def refuse(*arguments, **options):  # permissions would not stop root
        raise PermissionError

    anew(product, "cpu")
    monkeypatch.setattr("os.utime", refuse)
    monkeypatch.setattr("tempfile.mkstemp", refuse)
    assert anew(product, "cpu") == (PRODUCT, 0, 0)
    assert anew(product, "cpu", alignment=512) == (PRODUCT, 1, 2)


def test_nothing_is_stored_where_the_files_of_the_compiler_are_unknown(folder, monkeypatch):
    monkeypatch.setattr(edition, "FILES", [])
    assert anew(product)[0] == PRODUCT
    assert not folder.exists()


TRAINING = """
    from lazyml.runtime import plan_cache
    made, make_plan = [], plan_cache.make_plan
    plan_cache.make_plan = lambda *x: made.append(len(x[0].nodes)) or make_plan(*x)
    exec(os.environ.get("MEANWHILE", ""))
    lm.random.seed(0)
    model = lm.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    adam, x = lm.optim.Adam(model.parameters()), lm.asarray(np.eye(8, dtype=np.float32)[:, None])
    for _ in range(2):
        adam.zero_grad()
        (loss := model(x)[..., 0].sum()).backward()
        adam.step()
    print(loss.item(), sum(size > 150 for size in made))
"""


@pytest.mark.slow
def test_processes_share_plans_until_the_checkout_is_edited(tmp_path):
    shutil.copytree(ROOT / "lazyml", tmp_path / "lazyml")
    rules = tmp_path / "lazyml/schedule/rewrites/simplify.py"

    def train(**environment):
        script = f"    assert lm.__file__.startswith({str(tmp_path)!r})" + TRAINING
        with mock.patch("subprocess.Popen", partial(subprocess.Popen, cwd=tmp_path)):
            loss, plans = run_script(script, **environment)[0].split()
        return float(loss), int(plans) > 0

    loss, planned = train(PYTHONHASHSEED="1")
    assert planned and train(PYTHONHASHSEED="2") == (loss, False)
    # An edit that keeps the size and the time of modification, while old code is still running.
    status = rules.stat()
    rules.write_bytes(rules.read_bytes())
    os.utime(rules, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train(MEANWHILE=f"open({str(rules)!r}, 'a').write('#')") == (loss, True)
    assert train() == (loss, True)
