import pytest

import lazyml as lm
from lazyml.runtime import registry


class _Driver:
    """The Vulkan library, with any function that a test sets on this object in place of its own."""

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.fixture
def own_vulkan(vulkan):
    """A handle on the Vulkan device that the test may break, as the default device."""
    with lm.default_device(registry.backend_module("vulkan").open_device(vulkan.info)) as device:
        yield device


@pytest.fixture
def driver(own_vulkan, monkeypatch):
    from lazyml.runtime.vulkan import allocation, pipelines, queue

    replaced = _Driver(queue.lib)
    for module in (allocation, pipelines, queue):
        monkeypatch.setattr(module, "lib", replaced)
    return replaced
