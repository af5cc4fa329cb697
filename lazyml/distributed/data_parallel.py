"""Training one model on several devices, each with its own part of the batch."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lazyml import ops, world
from lazyml.distributed import replicas
from lazyml.distributed.buckets import grouped
from lazyml.distributed.collectives import as_devices, broadcast, from_words, words_of
from lazyml.distributed.reduction import Bucket, reduced
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.nn.module import Module
from lazyml.nn.parameter import overwrite
from lazyml.ops.conversion import cast
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.history import Leaf
from lazyml.tensor.tensor import Tensor

_LAST_BUCKET_BYTES = 1 << 20


class DataParallel(Module):
    """Trains a module on several devices, each with its own part of the batch.

    Under MPI, every rank starts from rank 0's parameters and buffers, and calls the wrapper on its
    own batch. After `backward`, each has the mean of all ranks' gradients, and rank 0's persistent
    buffers. With `find_unused_parameters`, a parameter that a rank did not use counts as having a
    zero gradient.

    With `devices`, one process drives them all, and the module moves to the first. A call splits
    its tensor arguments along their first axis, and joins the results on that device.

    Tensors travel in buckets of up to `bucket_cap_mb` MiB. Under MPI, each leaves while the
    backward pass goes on, and `exchange_dtype=lm.bfloat16` halves the bytes of gradients that would
    travel as float32. The module stays available as `module`.
    """

    exchange_dtype = dtypes.float32  # for pickles that have none

    def __init__(
        self,
        module: Module,
        devices: Sequence[DeviceLike] | None = None,
        *,
        bucket_cap_mb: float = 25,
        find_unused_parameters: bool = False,
        exchange_dtype: DTypeLike = dtypes.float32,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"DataParallel wraps a Module, not {type(module).__name__}")
        if not bucket_cap_mb > 0:
            raise ValueError(f"bucket_cap_mb must be positive, not {bucket_cap_mb}")
        self.exchange_dtype = dtypes.as_dtype(exchange_dtype)
        if self.exchange_dtype not in (dtypes.float32, dtypes.bfloat16):
            raise ValueError(
                f"exchange_dtype must be float32 or bfloat16, not {self.exchange_dtype}: "
                "they have one range, so no gradient overflows or vanishes on its way"
            )
        if devices is not None and self.exchange_dtype is not dtypes.float32:
            raise ValueError("exchange_dtype is for MPI ranks; leave it out with `devices`")
        self.module = module
        self.devices = None if devices is None else as_devices(devices)
        self.find_unused_parameters = find_unused_parameters
        self._bucket_bytes = int(bucket_cap_mb * (1 << 20))
        self._exchanges = True
        if self.devices:
            module.to(self.devices[0])
            return
        tensors = dict([*module.named_parameters(), *module.named_buffers()])
        world.current().agree(f"wrapping a module with {_summary(tensors)}")
        for tensor in tensors.values():
            broadcast(tensor)
        self._watch_gradients()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module with these arguments, shared out among `devices` if there are several."""
        if not self.devices:
            self._watch_gradients()
        elif self.devices[1:]:
            return replicas.call(self.module, self.devices, self._bucket_bytes, args, kwargs)
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which gradients add up on each rank without being exchanged.

        The first `backward` after the block averages the totals.
        """
        before, self._exchanges = self._exchanges, False
        try:
            yield
        finally:
            self._exchanges = before

    def _watch_gradients(self) -> None:
        """Have `backward` exchange gradients. Unfrozen or replaced parameters need it again."""
        for parameter in self.module.parameters():
            if isinstance(leaf := parameter._history, Leaf):
                leaf.after_backward = self._exchange

    def _exchange(self) -> None:
        """Average the gradients and share the buffers.

        This is done after `backward`, which all ranks run, and not in `forward`, which one may call
        alone.
        """
        if not self._exchanges or world.world_size() == 1:
            return
        parameters: dict[str, Tensor] = {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad
            and (self.find_unused_parameters or parameter.grad is not None)
        }
        doing = f"averaging the gradients of {_summary(parameters)}"
        if not self.find_unused_parameters:
            doing += " (if ranks use different parameters, set find_unused_parameters=True)"
        gradients = {x: self._to_send(x) for x in parameters.values()}
        # The backward pass ends at the first parameters. Nothing is left to hide their exchange
        # behind, so their buckets are the small ones.
        trained = self._buckets(gradients, "sum", doing, _LAST_BUCKET_BYTES)[::-1]

        buffers = _persistent_buffers(self.module)
        doing = (
            f"sharing buffers, {_summary(buffers)} "
            "(register a buffer that is each rank's own with persistent=False)"
        )
        words = {x: words_of(x._snapshot()) for x in buffers.values()}
        pairs = self._buckets(words, "first", doing) + trained

        results = reduced([bucket for _, bucket in pairs], _losses(parameters.values()))
        for (owners, bucket), totals in zip(pairs, results, strict=True):
            for x, total in zip(owners, totals, strict=True):
                if bucket.op == "first":
                    overwrite(x, from_words(total, x.dtype))
                else:  # the device divides: for the host, that would be another pass over the bytes
                    wide = cast(total, dtypes.accumulator(x.dtype))
                    x.grad = cast(wide / world.world_size(), x.dtype)

    def _to_send(self, parameter: Tensor) -> Tensor:
        dtype = dtypes.accumulator(parameter.dtype)
        if dtype is dtypes.float32:
            dtype = self.exchange_dtype
        gradient = ops.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return cast(gradient._snapshot(), dtype)

    def _buckets(
        self, values: dict[Tensor, Tensor], op: str, doing: str, first: int | None = None
    ) -> list[tuple[list[Tensor], Bucket]]:
        """The keys of each bucket, and the bucket of their values.

        They follow from shapes and dtypes alone, so ranks agree on them whatever their graphs are.
        """
        keys = [key for key in values if key.size]
        groups = grouped([values[key] for key in keys], self._bucket_bytes, first)
        members = ([keys[at] for at in group] for group in groups)
        return [
            (own, Bucket([values[key] for key in own], op, f"{doing}, bucket {n} of {len(groups)}"))
            for n, own in enumerate(members, 1)
        ]


def _losses(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Those that an optimiser would compute with its step. Left pending, they hold the logits."""
    leaves = ((x._history, x.device) for x in parameters)
    found = {
        loss: Tensor(loss, device)
        for leaf, device in leaves
        if isinstance(leaf, Leaf)
        for loss in leaf.losses or ()
    }
    return list(found.values())


def _persistent_buffers(module: Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds and that a step can change."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, part in module.named_modules()
        for name, buffer in part._buffers.items()
        if buffer is not None and name not in part._transient and not buffer.quantization
    }


def _summary(tensors: dict[str, Tensor]) -> str:
    listed = repr([(name, x.shape, str(x.dtype)) for name, x in tensors.items()])
    digest = hashlib.blake2b(listed.encode(), digest_size=4).hexdigest()
    return f"{len(tensors)} tensors, whose names and shapes hash to {digest}"
