"""All float32 samples of PyTorch's module database pass. `tools/torch-check modules` says more."""

import pytest

from tools.torch_checks import module_db
from tools.torch_checks.outcomes import Verdict

pytestmark = pytest.mark.slow


def test_the_database_is_whole():
    assert len(module_db.ENTRIES) >= 113


@pytest.mark.parametrize("name", module_db.ENTRIES)
def test_module(name):
    outcome = module_db.check(name)
    assert outcome.verdict is Verdict.PASSES, outcome.describe(verbose=True)
