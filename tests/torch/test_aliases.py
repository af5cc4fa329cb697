"""Random programs of views and of writes through them, on the CPU and on our device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyml.torch  # noqa: F401

DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)


def a_view(draw, x):
    """A function that makes a view of a tensor like `x`, or that PyTorch refuses."""

    def number(low, high):
        return draw(st.integers(low, max(low, high)))

    kinds = "slice select transpose expand unfold diagonal as_strided dtype split flatten"
    kind = draw(st.sampled_from(kinds.split())) if x.dim() else "expand"
    axis, other = number(0, x.dim() - 1), number(0, x.dim() - 1)
    extent = x.shape[axis] if x.dim() else 1
    at, step = number(0, extent - 1), number(1, 3)
    match kind:
        case "slice":
            key = (slice(None),) * axis + (slice(at, extent - number(0, 1), step),)
            return lambda x: x[key]
        case "select":
            return lambda x: x.select(axis, at)
        case "transpose":
            return lambda x: x.transpose(axis, other)
        case "expand":
            return lambda x: x.expand(step, *x.shape).movedim(0, axis)
        case "unfold":
            return lambda x: x.unfold(axis, at + 1, step)
        case "diagonal":
            return lambda x: x.diagonal(step - 2, axis, axis - 1)
        case "as_strided":
            shape = [number(1, 4) for _ in range(step)]
            strides, offset = [number(0, 9) for _ in shape], number(0, 9)
            return lambda x: x.as_strided(shape, strides, offset)
        case "dtype":
            dtype = draw(st.sampled_from(DTYPES))
            return lambda x: x.view(dtype)
        case "split":
            return lambda x: x.unflatten(axis, (step + 1, -1))
    return lambda x: x.view(-1)


def overlaps_itself(x):
    elements = torch.arange(x.untyped_storage().nbytes())
    return elements.as_strided(x.shape, x.stride()).unique().numel() < x.numel()


def a_write(draw, x):
    """Only one value is well defined for places that repeat, and no arithmetic for any bits."""
    number = draw(st.integers(1, 100))
    values = (torch.arange(x.numel()).view(x.shape) + number).to(x.dtype)
    writes = {"fill": lambda x: x.fill_(number), "zero": lambda x: x.zero_()}
    if x.dim() and x.numel() and not overlaps_itself(x):
        row = torch.tensor([number % len(x)])
        writes |= {
            "copy": lambda x: x.copy_(values),
            "flip": lambda x: x.copy_(x.flip(0)),
            "mask": lambda x: x.__setitem__((values % 3 == 0).to(x.device), number),
            "index": lambda x: x.__setitem__(row, values[:1].to(x.device)),
            "index_fill": lambda x: x.index_fill_(0, row.to(x.device), number),
        }
        if not x.is_floating_point():
            writes["add"] = lambda x: x.add_(x.roll(1, -1))
            writes["out"] = lambda x: torch.mul(values.to(x.device), 3, out=x)
    return writes[draw(st.sampled_from(sorted(writes)))]


def assert_same(pairs):
    for expected, x in pairs:
        assert (x.shape, x.stride(), x.dtype) == (expected.shape, expected.stride(), expected.dtype)
        assert x.storage_offset() == expected.storage_offset()
        assert x.cpu().numpy().tobytes() == expected.numpy().tobytes()


def run_a_program(draw, reads_each_step):
    shape = draw(st.sampled_from([(24,), (4, 6), (4, 4), (2, 3, 4), (3, 5)]))
    base = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    pairs = [(base, base.to("lazyml"))]
    for _ in range(12):
        expected, x = pairs[-1 - draw(st.integers(0, len(pairs) - 1))]
        if expected.numel() > 200 or draw(st.integers(0, 2)) == 2:
            write = a_write(draw, expected)
            write(expected)
            write(x)
            assert_same(pairs if reads_each_step else [])
            continue
        view = a_view(draw, expected)
        try:
            made = view(expected)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                view(x)
        else:
            pairs.append((made, view(x)))
            assert_same(pairs[-1:] if reads_each_step else [])
    assert_same(pairs)


@settings(max_examples=20)
@given(st.data(), st.booleans())
def test_every_alias_sees_every_write(data, reads_each_step):
    run_a_program(data.draw, reads_each_step)


@pytest.mark.slow
@settings(max_examples=8)
@given(data=st.data())
def test_writes_that_share_a_plan_keep_their_order(device, data):
    run_a_program(data.draw, reads_each_step=False)
