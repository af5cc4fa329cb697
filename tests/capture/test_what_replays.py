"""The steps that the project itself shows do replay. Running their Python would hide a fault."""

import runpy
import sys

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.capturing.captured import Captured
from lazyml.ir.node import Op
from lazyml.runtime import plan_cache
from tests.support.plans import counting_plans
from tests.support.processes import ROOT
from tests.test_docs import PAGES, code_of


@pytest.fixture
def traced(monkeypatch):
    """For each captured function, how many of its calls were no replays."""
    counts, call = {}, Captured._call

    def counting(self, *args, **kwargs):
        replays = self.replay_count
        result = call(self, *args, **kwargs)
        counts[self] = counts.get(self, 0) + (self.replay_count == replays)
        return result

    monkeypatch.setattr(Captured, "_call", counting)
    return counts


def assert_all_replay(traced, after=2):
    assert traced and all(f.replay_count and n <= after for f, n in traced.items()), traced


@pytest.mark.parametrize("name", ["tutorial.md", "coming-from-pytorch.md"])
def test_the_step_of_a_page_replays(name, traced, tmp_path, monkeypatch):
    (page,) = (page for page in PAGES if page.name == name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    runpy.run_path("page.py", run_name="__main__")
    assert_all_replay(traced)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["digits_mlp", "train_gpt text --steps 6 --batch 2 --length 8 --layers 1 --heads 1"],
    ids=lambda command: command.split()[0],
)
def test_the_step_of_an_example_replays(command, traced, tmp_path, monkeypatch):
    name, *arguments = command.split()
    (tmp_path / "text").write_text("the tide comes in and the tide goes out. " * 5)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    # Its one call of `generate` reads a prompt only once.
    assert_all_replay({f: n for f, n in traced.items() if f.replay_count or n > 1})


def gpt2():
    return lm.models.GPT2(lm.models.GPT2Config(16, 32, 8, 1, 2, resid_pdrop=0.1))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return lm.models.Llama(lm.models.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_k": 4, "top_p": 0.9}])
@pytest.mark.parametrize("make", [gpt2, llama])
def test_generating_replays(make, options, traced):
    model = make().eval()
    for first in range(3):
        model.generate([first, 2, 3], 6, eos_token_id=(), **options)
    assert_all_replay(traced)


@pytest.mark.parametrize("algorithm", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_a_step_with_every_aid_replays(algorithm, traced, rng):
    model = gpt2()
    optimizer = getattr(lm.optim, algorithm)(model.parameters(), lr=0.01)
    schedule = lm.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    scaler = lm.amp.GradScaler()

    @lm.capture
    def step(windows, weight):
        with lm.amp.autocast(dtype=lm.float16):
            logits = model(windows[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        scaler.scale(loss * weight).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        model.zero_grad()
        return loss

    for n in range(1, 6):
        step(rng.integers(16, size=(2, 5)), 1 / n)
    assert_all_replay(traced)
    assert (step.record_count, schedule.last_epoch) == (1, 5)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 3, 2), (3, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), (3, 2, 4)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
        (lambda: lm.models.ResNet(18, 2, width=4).eval(), (1, 3, 32, 32)),
        (lambda: nn.Linear(32, 32).quantize("q8_0"), (2, 32)),
    ],
)
def test_layers_replay(make, shape, traced):
    captured = lm.capture(make())
    with lm.no_grad():
        for _ in range(3):
            captured(lm.ones(shape))
    assert_all_replay(traced)


def test_an_onnx_model_replays(traced):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 0, 0, 2}> {
            p = MatMul(x, w)
            shape = Shape(x)
            y = Reshape(p, shape)
        }"""
    captured = lm.capture(lm.onnx.load(onnx.parser.parse_model(text)))
    with lm.no_grad():
        for n in range(4):
            assert captured(x=np.full((1, 2), n, np.float32))[0].tolist() == [[n, 2 * n]]
    assert_all_replay(traced, after=3)  # a model's first call takes another path


def test_the_traces_and_the_replays_of_a_step_share_one_plan(monkeypatch):
    model, sizes = lm.nn.Sequential(*(lm.nn.Linear(3, 3) for _ in range(3))), []
    optimizer, make_plan = lm.optim.Adam(model.parameters()), plan_cache.make_plan

    def spy(snapshot, capabilities):
        sizes.append(sum(node.op is Op.COMPOSITE for node in snapshot.nodes))
        return make_plan(snapshot, capabilities)

    @lm.capture
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    lm.empty_cache()
    monkeypatch.setattr(plan_cache, "make_plan", spy)
    for _ in range(5):
        step(lm.ones((2, 3)))
    assert step.replay_count and sum(size > 3 for size in sizes) == 1


def test_the_traces_and_the_replays_share_one_plan_with_quantised_weights():
    weight = lm.quantize(lm.asarray(np.eye(32, dtype=np.float32)), "Q8_0")
    project, x = lm.capture(lambda x: x @ weight.T), lm.asarray(np.zeros((1, 32), np.float32))
    lm.empty_cache()
    with counting_plans() as plans:
        assert not any(project(x).numpy().any() for _ in range(4))
    assert project.replay_count and len(plans) == 1
