"""Every public name has a description and a real signature, and its examples run."""

import doctest
import functools
import importlib
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import lazyml as lm
from tests.support.processes import ROOT
from tools.manual.pages import public_packages

#: These pass on, or ignore, whatever they are given.
TAKE_ANYTHING = {"Identity", "DataParallel.forward", "Model.forward"}

for_each_package = pytest.mark.parametrize("package", public_packages())


def is_ours(kind):
    return kind.__module__.startswith("lazyml")


def function_of(member):
    """The function behind a member of a class; None for plain data."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, classmethod | staticmethod):
        return member.__func__
    return member if callable(member) or isinstance(member, functools.partialmethod) else None


def own_docstring(value):
    """Not that of a base class or of its type, and not what a dataclass or named tuple is given."""
    if inspect.isclass(value):
        text = vars(value).get("__doc__")
        return None if text and text.startswith(f"{value.__name__}(") else text
    return None if value.__doc__ == type(value).__doc__ else value.__doc__


def members(kind):
    """The public methods and properties. An override may rely on its base's docstring."""
    for name in vars(kind) if lm.Tensor in kind.__bases__ else dir(kind):  # Tensor's come once
        versions = [
            vars(base)[name] for base in filter(is_ours, kind.__mro__) if name in vars(base)
        ]
        if versions and not name.startswith("_") and (function := function_of(versions[0])):
            described = (x if isinstance(x, property) else function_of(x) for x in versions)
            texts = (own_docstring(x) for x in described if x is not None)
            yield f"{kind.__name__}.{name}", function, next(filter(None, texts), None)


def definitions(package):
    """The name, value and docstring of the package and all that is public in it, but constants."""
    if package == "lazyml.onnx":
        pytest.importorskip("onnx")
    module = importlib.import_module(package)
    yield package, module, module.__doc__
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value, own_docstring(value)
        if inspect.isclass(value):
            yield from members(value)


def callables(package):
    return ((name, value) for name, value, _ in definitions(package) if callable(value))


@for_each_package
def test_every_public_name_has_a_docstring(package):
    assert [name for name, _, text in definitions(package) if not (text or "").strip()] == []


def is_bare(value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return False
    kinds = [p.kind for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


@for_each_package
def test_every_signature_names_its_arguments(package):
    assert {name for name, value in callables(package) if is_bare(value)} - TAKE_ANYTHING == set()


def is_written_out(value):
    """Whether a `class` or `def` statement has its name, as editors and type checkers need."""
    value = inspect.unwrap(getattr(value, "__func__", value))  # `lm.random` has bound methods
    if inspect.isfunction(value):
        return value.__code__.co_name == value.__name__ and "<" not in value.__qualname__
    return inspect.isclass(value) and "<" not in value.__qualname__


@for_each_package
def test_no_public_name_comes_from_a_factory(package):
    assert [name for name, value in callables(package) if not is_written_out(value)] == []


@for_each_package
def test_the_examples_in_docstrings_run(package, tmp_path, monkeypatch):
    """They may use the names that the manual's pages import."""
    monkeypatch.chdir(tmp_path)
    names = {name: getattr(lm, name) for name in ("nn", "optim", "amp", "data")}
    names |= {"lm": lm, "np": np, "F": lm.nn.functional}
    texts = {text: name for name, _, text in definitions(package) if text}
    runner, report = doctest.DocTestRunner(verbose=False), []
    for text, name in texts.items():
        examples = doctest.DocTestParser().get_doctest(text, dict(names), name, None, None)
        runner.run(examples, out=report.append)
    assert not runner.failures, "".join(report)


SCRIPT = """
import lazyml as lm
import lazyml.nn.functional as F
from lazyml import data, nn, optim


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU("tanh"), nn.MaxPool2d(2))

    def forward(self, x: lm.Tensor) -> lm.Tensor:
        return F.adaptive_avg_pool2d(self.body(x), 1).reshape(len(x), -1)


model: Net = Net().eval()
optimizer = optim.AdamW(model.parameters(), lr=1e-3)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
samples = data.TensorDataset(lm.zeros((2, 1, 8, 8)), lm.arange(2))
for images, labels in data.DataLoader(samples, batch_size=2):
    loss: lm.Tensor = criterion(model(images), labels)
    loss.backward()
    optimizer.step()

nn.GELU(approximate=True)  # wrong: arg-type
nn.GELU(inplace=True)  # wrong: call-arg
nn.Sigmoid(1)  # wrong: call-arg
nn.MaxPool2d()  # wrong: call-arg
nn.RNN(2, 2, batch_first="yes")  # wrong: arg-type
F.conv2d(loss, loss, strides=2)  # wrong: call-arg
count: int = F.avg_pool2d(loss, 2)  # wrong: assignment
"""


@pytest.mark.slow
def test_mypy_accepts_a_users_script_and_finds_its_mistakes(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    config = ["--config-file=", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *config, script]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r":(\d+): error: .*\[([\w-]+)\]$", output, re.M)
    lines = enumerate(SCRIPT.splitlines(), 1)
    assert found == [(str(at), line.split()[-1]) for at, line in lines if "# wrong" in line], output
