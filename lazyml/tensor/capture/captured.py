"""A captured function: keeps recordings, and decides at each call whether one can be trusted.

A recording is replayed only after a second call has traced the same work from the same host data.
Every call runs the function's Python at most once, so tracing twice repeats none of its effects.
"""

from __future__ import annotations

import functools
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

from lazyml.errors import CaptureError
from lazyml.runtime import settings
from lazyml.runtime.launcher import Launcher
from lazyml.runtime.lock import lock
from lazyml.tensor import tracing
from lazyml.tensor.capture.call import Call
from lazyml.tensor.capture.recorder import Recorder
from lazyml.tensor.capture.recording import Recording
from lazyml.tensor.capture.tape import same
from lazyml.tensor.capture.trace import Trace, line_of
from lazyml.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

MAX_RECORDINGS = 64
_has_check = settings.watcher("CHECK")


@dataclass
class _Family:
    """The recordings for one key, the most recent first."""

    floats: list[float]
    recordings: list[Recording] = field(default_factory=list)
    #: The float arguments that have been seen with more than one value.
    varying: set[int] = field(default_factory=set)


class Captured(Generic[P, R]):
    """What `lm.capture` returns."""

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"lm.capture takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._families: dict[Hashable, _Family] = {}
        #: Every recording with its key, the least recently used first.
        self._recent: OrderedDict[Recording, Hashable] = OrderedDict()
        self._misses = 0
        #: How many different recordings have been made.
        self.record_count = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def reset(self) -> None:
        """Forget all recordings, as is needed after a change that capture cannot see."""
        with lock:
            self._families.clear()
            self._recent.clear()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.active.get() is not None:
            return self._function(*args, **kwargs)
        with lock:
            call = Call(args, kwargs)
            family, earlier = self._families.get(call.key), None
            for recording in family.recordings if family else ():
                registers = recording.tape.start(call.floats)
                if registers is None or (inputs := recording.inputs_for(call.tensors)) is None:
                    continue
                self._recent.move_to_end(recording)
                self._misses = 0
                if not _can_replay(recording, call):
                    earlier = recording
                    break
                if call.has_views:
                    recording.check_views(inputs, len(call.tensors))
                recording.repeat_effects(registers)
                return recording.run(inputs, registers)[0]  # type: ignore[no-any-return]
            family = family or _Family(call.floats)
            if earlier is None:
                pairs = enumerate(zip(family.floats, call.floats, strict=True))
                family.varying.update(at for at, pair in pairs if not same(*pair))
        return self._trace(call, family, earlier)  # type: ignore[no-any-return]

    def _trace(self, call: Call, family: _Family, earlier: Recording | None) -> Any:
        varying = earlier.varying if earlier else frozenset(family.varying)
        recording, others, leaked = _record(self._function, call, varying)
        inputs = call.tensors + others
        if any(inputs[at] is array for at, _ in recording.writes for array in call.arrays):
            raise CaptureError(f"{self._name} writes to a NumPy argument; pass it a tensor instead")
        if call.has_views:
            recording.check_views(inputs, len(call.tensors))
        with lock:
            if earlier is None or not self._confirms(recording, earlier, call):
                self._keep(recording, family, call)
            result, tensors = recording.run(inputs, recording.tape.registers)
        for kept, computed in zip(reversed(leaked), reversed(tensors), strict=False):
            kept._node = computed._node
            if not kept.is_leaf:
                kept._history = computed._history
        return result

    def _confirms(self, new: Recording, old: Recording, call: Call) -> bool:
        """Whether two traces agree. If not, the new one is to be kept, or this raises."""
        changed = [at for at, ref in old.unproven.items() if ref() is not call.tensors[at]]
        closed = {at: x for at in changed if (x := old.unproven[at]()) in new.closed_set}
        if closed:
            old.pinned |= closed
            return False
        if old.leaks and new.leaks:
            raise CaptureError(
                f"{self._name} keeps a tensor that it made, in a variable, list or attribute, "
                "which a replay cannot do. Return it, or write in place: tensor[...] = value"
            )
        first, second = old.fingerprint, new.fingerprint
        if first.work != second.work or not same(first.host, second.host):
            if old.confirmed or old.disagreements:
                raise CaptureError(
                    f"{self._name} did other work, or used other tensors, than at its last call "
                    "with such arguments. Pass what changes as an argument"
                )
            # A first call often sets things up, so one disagreement is forgiven.
            new.disagreements = 0 if old.leaks else 1
            self._forget(old)
            return False
        for (before, _), (after, origin) in zip(first.data, second.data, strict=True):
            if not same(before, after):
                where = f"that it uses at {line_of(origin)}" if origin else "that it returns"
                raise CaptureError(
                    f"{self._name} makes host data that differs between calls: a value {where}. "
                    "A replay would repeat one value. Pass it as an argument, or use lm.random"
                )
        for at in changed:
            del old.unproven[at]
        old.confirmed = True
        if old.launcher and old.launcher.executable.specialise_after:
            new.launcher = old.launcher = Launcher(old.launcher.plan, old.device, specialise=True)
        return True

    def _keep(self, recording: Recording, family: _Family, call: Call) -> None:
        recording.unproven = dict(enumerate(map(weakref.ref, call.tensors)))
        self._families.setdefault(call.key, family).recordings.insert(0, recording)
        self._recent[recording] = call.key
        if len(self._recent) > MAX_RECORDINGS:
            self._forget(next(iter(self._recent)))
        self.record_count += 1
        self._misses += 1
        if self._misses == MAX_RECORDINGS:
            warnings.warn(
                f"{self._name} has been recorded {self._misses} times in a row, so capturing it "
                "gains nothing. A shape, an integer or an attribute changes at every call",
                RuntimeWarning,
                stacklevel=4,
            )

    def _forget(self, recording: Recording) -> None:
        if (key := self._recent.pop(recording, None)) is not None:
            recordings = self._families[key].recordings
            recordings.remove(recording)
            if not recordings:
                del self._families[key]


def _can_replay(recording: Recording, call: Call) -> bool:
    if not recording.confirmed or (_has_check() and settings.level("CHECK")):
        return False
    for at, reference in recording.unproven.items():
        # A tensor that has died cannot be one that the function closes over.
        if (tensor := reference()) is not None and tensor is not call.tensors[at]:
            return False
    return True


def _record(
    function: Callable[..., Any], call: Call, varying: frozenset[int]
) -> tuple[Recording, list[Tensor], list[Tensor]]:
    """A recording, this call's inputs past its arguments, and the tensors that leaked."""
    trace = Trace(call.floats)
    recorder = Recorder(trace, len(call.tensors))
    try:
        try:
            result = call.trace(function, trace, varying)
            with trace.running():
                recorder.collect(result)
            del result
        finally:
            trace.guards.close()
            trace.restore()
        recording, others = recorder.finish()
    finally:
        trace.tape.open = False
    recording.varying = varying
    return recording, others, recorder.leaked


def capture(function: Callable[P, R]) -> Captured[P, R]:
    """Record a function's work, and replay it in one submission with no Python per operation.

    The result gives what the plain function gives, or raises CaptureError.
    """
    return Captured(function)
