"""Software drivers run threads in turn, and a GPU may hide a race too. A simulator sees it.

It has neither subgroups nor matrix units, so this covers the templates' portable forms.
"""

import os
from pathlib import Path

import pytest

from tests.support.processes import run_script
from tests.support.simulated import WORK

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OCLGRIND.exists() and not os.environ.get("CI"), reason="no Oclgrind"),
]


@pytest.fixture
def reports(tmp_path):
    """Runs a script on the simulator, and returns what that found."""
    (tmp_path / "oclgrind.icd").write_text(str(OCLGRIND))

    def reports(script):
        return run_script(
            f"from tests.support import simulated\n{script}",
            OCL_ICD_VENDORS=str(tmp_path),
            OCLGRIND_DATA_RACES="1",
            # Its optimiser makes instructions that it cannot run.
            OCLGRIND_BUILD_OPTIONS="-cl-opt-disable",
            LAZYML_CACHE_DIR=str(tmp_path),
        )[1]

    return reports


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("name", WORK)
def test_kernels_have_no_races_and_stay_in_bounds(reports, name, generic):
    assert not reports(f"simulated.run({name!r}, {generic})")


@pytest.mark.parametrize(
    ("statement", "report"), [("y[0] = x[i];", "data race"), ("y[i] = x[i + 1];", "Invalid read")]
)
def test_the_simulator_sees_both_kinds_of_fault(reports, statement, report):
    body = f"size_t i = get_global_id(0); {statement}"
    source = f"kernel void wrong(global const float* x, global float* y) {{ {body} }}"
    assert report in reports(
        f"wrong = lm.custom_kernel('wrong', ['x'], ['y'], opencl={source!r})\n"
        "wrong(lm.asarray(np.arange(5.0), lm.float32, device=simulated.simulator())).numpy()"
    )
