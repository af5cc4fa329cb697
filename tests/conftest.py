import gc
import os
import shutil
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import lazyml as lm
from lazyml.runtime import stored
from lazyml.runtime.numpy.functions import IMPLEMENTATIONS
from tests.support.devices import BACKENDS, require
from tests.support.plans import audited

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests that name no device must not depend on which GPU the machine has.
os.environ["LAZYML_BACKEND"] = "numpy"
# Tests patch the compiler, which a stored plan would hide. They still try the encoding on plans.
os.environ["LAZYML_CACHE_PLANS"] = "0"
stored.plan_for = audited(stored.plan_for)


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test on each back end, as the default device."""
    with lm.default_device(require(request.param)) as chosen:
        yield chosen


@pytest.fixture
def vulkan():
    with lm.default_device(require("vulkan")) as chosen:
        yield chosen


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def interruptible():
    """A background job inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def without_collector_callbacks():
    """Hypothesis times the garbage collector with one, and Python swallows an interrupt there."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = callbacks


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def replace_on_numpy(monkeypatch):
    """Swaps an elementwise function. Plans keep the one they found, so none may be reused."""

    def replace(name, function):
        monkeypatch.setitem(IMPLEMENTATIONS, name, function)
        lm.empty_cache()

    yield replace
    lm.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """`tools/test` turns the Vulkan validation layer on. Whatever it prints fails the test."""
    report = yield
    output = report.capstdout + report.capstderr
    if report.when == "call" and ("Validation Error" in output or "Validation Warning" in output):
        report.outcome, report.longrepr = "failed", output
    return report
