"""The HTML page, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.cli import main


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens plan.html. An error in its script, or a request for anything else, fails the test."""
    page, errors, requests = browser.new_page(viewport={"width": 1400, "height": 800}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.set_default_timeout(10_000)

    def show(*tensors):
        if tensors:
            lm.visualize(*tensors, path=tmp_path / "plan.html")
        page.goto((tmp_path / "plan.html").as_uri())
        return page

    yield show
    page.close()
    assert errors == [] and len(requests) == 1


def two_kernels():
    x, w = lm.asarray(np.ones((32, 16)), lm.float32), lm.asarray(np.ones((16, 24)), lm.float32)
    hidden = F.relu(x @ w)
    return F.softmax(hidden, -1)


def test_a_kernel_shows_its_work_its_lines_and_why_it_stands_alone(show, vulkan):
    page = show(two_kernels())
    assert page.locator(".card.kernel").count() == 2
    page.locator(".card.kernel", has_text="matmul").click()
    panel = page.locator("#panel").text_content()
    for part in ("hidden = F.relu(x @ w)", "float32[32, 24]", "workgroups", "FLOP", "#version"):
        assert part in panel
    assert "Not fused: a matmul only takes elementwise work" in panel
    assert "peak" in page.inner_text("#charts")


def test_the_graph_pans_zooms_and_is_searched(show):
    page = show(two_kernels())
    card = page.locator(".card.kernel").first
    start = card.bounding_box()
    page.mouse.move(60, 100)
    page.mouse.down()
    page.mouse.move(160, 100, steps=4)
    page.mouse.up()
    assert card.bounding_box()["x"] == pytest.approx(start["x"] + 100, abs=30)
    page.dispatch_event("#graph", "wheel", {"deltaY": 300, "clientX": 400, "clientY": 300})
    assert card.bounding_box()["width"] < start["width"]
    page.fill("#search", "exp")
    page.press("#search", "Enter")
    assert "exp" in page.inner_text("#panel h1")


def test_the_blocks_of_a_training_step_fold_by_module(show):
    model = lm.models.GPT2(lm.models.GPT2Config(64, 16, 16, n_layer=12, n_head=2))
    lm.realize(*model.parameters())
    ids = lm.asarray(np.zeros((2, 16), np.int32))
    F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    page = show(*(parameter.grad for parameter in model.parameters()))
    assert page.locator(".card").count() < 40
    assert page.locator(".card.folded", has_text="GPT2Block").count()
    page.click("#unfold")
    assert page.locator(".card.kernel").count() > 300


def test_a_profile_shows_times_beside_the_devices_peaks(show, tmp_path):
    with lm.profile() as profile:
        two_kernels().realize()
    profile.save_html(tmp_path / "plan.html")
    page = show()
    page.locator(".card.kernel", has_text="matmul").click()
    assert "% of the plan" in page.inner_text("#panel")
    assert "of a large matmul" in page.inner_text("#panel")


def test_names_stay_text(show, vulkan):
    name = '</script><img src=x onerror=alert(1)>"\\{*/'
    model = nn.ModuleDict({name: nn.Linear(16, 16)})
    lm.realize(*model.parameters())
    model.forward = lambda x: model[name](x)
    y = model(lm.asarray(np.ones((16, 16)), lm.float32))
    page = show(y)
    assert name in page.inner_text("#panel") and not page.locator("img").count()
    plan = lm.schedule(y)
    assert "onerror" not in plan.kernels[0].source
    assert "</script>" not in plan._repr_html_()


def test_the_view_command_shows_every_plan_of_a_dump(show, monkeypatch, tmp_path):
    lm.empty_cache()
    monkeypatch.setenv("LAZYML_DUMP", str(tmp_path / "dump"))
    two_kernels().realize().sum().realize()
    assert (
        main(["view", str(tmp_path / "dump"), "--no-open", "-o", str(tmp_path / "plan.html")]) == 0
    )
    assert show().locator("#plans option").count() == 2
