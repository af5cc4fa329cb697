"""A driver whose compiler fails on a valid kernel."""

import numpy as np
import pytest

import lazyml as lm

UNKNOWN, OUT_OF_HOST_MEMORY = -13, -1
SUBSTITUTED = "using a variant that may be slower"


@pytest.fixture
def refuse(driver, own_vulkan, monkeypatch, tmp_path):
    """Makes the driver fail on the sources that a predicate picks. Returns a list of those."""
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path))  # tuning stores its winners
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # the driver is replaced for one at a time
    compile = own_vulkan.compile

    def refuse(picks, code=UNKNOWN):
        refused = []

        def faulty(source, needs):
            with monkeypatch.context() as patch:
                if picks(source):
                    refused.append(source)
                    patch.setattr(driver, "vkCreateComputePipelines", lambda *_: code)
                return compile(source, needs)

        own_vulkan.compile = faulty
        return refused

    return refuse


def has_vectors(source):
    return "vec4" in source


def test_elementwise_work_is_built_again_without_vectors(refuse):
    refused = refuse(has_vectors)
    array = np.array([-7, -6, -1, 0, 5, 9], np.int32)

    def stacked():
        x = lm.asarray(array).astype("int64")
        return lm.stack([lm.sign(x), x * 3])

    with pytest.warns(RuntimeWarning, match=SUBSTITUTED + ".*did not compile") as caught:
        for _ in range(2):
            assert stacked().tolist() == [np.sign(array).tolist(), (array * 3).tolist()]
    assert len(caught) == len(set(refused)) == 1
    assert not has_vectors(lm.schedule(stacked()).kernels[0].source)


def test_kernels_of_shared_sizes_are_replaced_too(refuse):
    refuse(has_vectors)
    with pytest.warns(RuntimeWarning, match=SUBSTITUTED):
        for length in range(4, 40, 4):
            x = lm.asarray(np.arange(length, dtype=np.float32))
            x *= 3
            assert x.tolist() == list(range(0, 3 * length, 3))


@pytest.mark.parametrize(
    ("key", "picks"),
    [(slice(4, 8), has_vectors), (np.array([7, 0, 2, 5]), lambda source: "size_x = 256" in source)],
)
def test_writes_take_another_of_their_variants(refuse, key, picks):
    array, values = np.arange(12, dtype=np.float32), np.ones(4, np.float32)
    x = lm.asarray(array)
    x[key] = lm.asarray(values) * 20
    array[key] = 20
    refuse(picks)
    with pytest.warns(RuntimeWarning, match=SUBSTITUTED):
        assert x.tolist() == array.tolist()


@pytest.mark.parametrize(
    "function", [lambda x: x @ x.T, lambda x: x @ x[0], lambda x: (x * x).sum(1)]
)
def test_other_templates_take_another_of_their_variants(refuse, function):
    array = (np.arange(48 * 40).reshape(48, 40) % 7).astype(np.float32)
    result = function(lm.asarray(array))
    (default,) = (kernel.source for kernel in lm.schedule(result).kernels)
    refuse(default.__eq__)
    with pytest.warns(RuntimeWarning, match=SUBSTITUTED):
        assert result.tolist() == function(array).tolist()


def test_with_no_variant_left_the_error_names_the_kernel_and_nothing_is_lost(refuse):
    x = lm.asarray(np.ones(8, np.float32))
    x += 2
    name = lm.schedule(x).kernels[0].name
    refuse(lambda source: True)
    with pytest.raises(lm.CompileError, match=f"(?s)kernel {name} did not.*error -13"):
        x.realize()
    refuse(lambda source: False)
    assert x.tolist() == [3] * 8


def test_a_want_of_memory_is_not_taken_for_a_refusal(refuse):
    refused = refuse(has_vectors, OUT_OF_HOST_MEMORY)
    with pytest.raises(lm.OutOfMemoryError):
        (lm.asarray(np.ones(8, np.float32)) + 2).realize()
    assert len(refused) == 1


@pytest.mark.parametrize("picks", [has_vectors, lambda source: "local_size_x = 64" in source])
@pytest.mark.filterwarnings(f"ignore:{SUBSTITUTED}")
def test_tuning_passes_over_refused_variants(refuse, monkeypatch, picks):
    monkeypatch.setenv("LAZYML_TUNE", "1")
    refused = refuse(picks)
    assert (lm.asarray(np.ones(4000, np.float32)) * 2).tolist() == [2] * 4000
    assert refused
