"""A captured function: decides at each call whether to replay, to trace, or simply to call.

A trace becomes a recording when the state was guarded for all the code that it ran, and an earlier
trace did the same work. Every call runs the function's Python at most once.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from lazyml import ambient
from lazyml.capturing.attempt import Attempt
from lazyml.capturing.call import Call
from lazyml.capturing.footprint import Footprint
from lazyml.capturing.names import Name
from lazyml.capturing.observer import Code, can_observe
from lazyml.capturing.recording import Fingerprint, Recording
from lazyml.capturing.refusal import Refusal, refusal_here
from lazyml.capturing.shelf import MAX_RECORDINGS, Family, Shelf
from lazyml.capturing.tape import same
from lazyml.errors import CaptureError
from lazyml.runtime import settings
from lazyml.runtime.lock import lock
from lazyml.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Report = Callable[[Footprint | None], None]

_has_check = settings.watcher("CHECK")
_has_debug = settings.watcher("DEBUG")


class Captured(Generic[P, R]):
    """A function that `lm.capture` has wrapped. Call it as you would the function.

    `record_count` is the number of different recordings so far, and `replay_count` the number of
    calls that were replays.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"lm.capture takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        name = getattr(function, "__qualname__", type(function).__name__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code else refusal_here("")[1:]
        self._name = Name(name, *place)
        self._shelf = Shelf()
        #: The code that the last trace ran, and whether nothing was found against it.
        self._code: Code | None = None
        self._is_trusted = False
        self._in_a_row = 0
        #: How many different recordings have been made, and how many calls were replays.
        self.record_count = self.replay_count = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def reset(self) -> None:
        """Forget all recordings, and so free what they hold."""
        with lock:
            self._shelf, self._code = Shelf(), None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(args, kwargs, None)

    def _call(self, args: Any, kwargs: Any, report: Report | None) -> R:
        """`report` is given the footprint of the call, unless the function raises."""
        if ambient.trace.get() is not None or ambient.regions.get():
            return self._call_plainly(args, kwargs, report)
        with lock:
            call, shelf, checked = Call(args, kwargs), self._shelf, None
            family = shelf.families.get(call.key)
            for recording in family.recordings if family else ():
                if (inputs := recording.conditions.inputs_for(call.tensors)) is None:
                    continue
                if (registers := recording.program.start(call.values)) is None:
                    continue
                if _has_check() and settings.level("CHECK"):
                    checked = recording
                    break
                recording.used, self._in_a_row = next(shelf.clock), 0
                recording.replays += 1
                family.patience.replays += 1  # type: ignore[union-attr]
                shelf.patience.replays += 1
                self.replay_count += 1
                result: R = recording.run(inputs, registers)
                if report:
                    report(recording.footprint(inputs, len(call.tensors)))
                return result
            family = self._family_to_trace(call, family, checked is not None)
        if family is None:
            return self._call_plainly(args, kwargs, report)
        result, attempt = self._trace(args, kwargs, call, family, checked)
        if report:
            report(attempt.footprint())
        return result

    def _call_plainly(self, args: Any, kwargs: Any, report: Report | None) -> R:
        if report:
            report(None)
        return self._function(*args, **kwargs)

    def _family_to_trace(self, call: Call, family: Family | None, forced: bool) -> Family | None:
        """The family to trace this call for, or None if it should simply be called."""
        shelf = self._shelf
        if not (forced or (family.patience if family else shelf.patience).allows_trace()):
            self._explain((family and family.refusal) or "tracing it has not paid of late")
            return None
        if not can_observe():
            self._explain("a profiler is running that could not be put back")
            return None
        if any(_is_tracked_view(tensor) for tensor in call.tensors):
            self._explain("an argument is a view that requires a gradient")
            return None
        if family is None:
            floats = [None if type(x) is np.ndarray else x for x in call.values]
            family = shelf.add_family(call.key, Family(floats))
        pairs = enumerate(zip(family.floats, call.values, strict=True))
        family.varying.update(at for at, pair in pairs if not same(*pair))
        return family

    def _trace(
        self, args: Any, kwargs: Any, call: Call, family: Family, checked: Recording | None
    ) -> tuple[R, Attempt]:
        def is_wanted(fingerprint: Fingerprint) -> bool:
            return not checked and any(map(fingerprint.agrees, list(family.candidates)))

        with lock:
            why = _has_debug() and _why_not(family)
            self._shelf.drop_outdated()
        expected = self._code if family.code is None else family.code
        attempt = Attempt(self._function, self._name, call, expected, self._is_trusted)
        try:
            result = attempt.run(args, kwargs, family.varying, is_wanted)
        except Exception as error:
            attempt.refusal = Refusal(f"it raises {type(error).__name__}", *self._name[1:3])
            raise
        finally:
            with lock:
                self._learn(attempt, family, expected, counts=checked is None)
            self._explain(attempt.refusal or why or "")
        if checked and attempt.fingerprint and not checked.fingerprint.agrees(attempt.fingerprint):
            raise CaptureError(f"a replay of {self._name.text} would differ from its Python")
        return result, attempt

    def _learn(self, attempt: Attempt, family: Family, expected: Code | None, counts: bool) -> None:
        # Code that only ran once, to set something up, must not go on ruling replays out.
        if attempt.refusal or attempt.expected_too_much or family.code is None or family.refusal:
            family.code = attempt.code
        elif not attempt.is_covered:
            family.code = {**(expected or {}), **attempt.code}
        self._code, self._is_trusted = family.code, attempt.refusal is None
        family.refusal, fingerprint = attempt.refusal, attempt.fingerprint
        if not counts:
            return
        is_promising = not (attempt.refusal or attempt.recording or family.was_promising)
        family.was_promising = is_promising
        family.patience.spend(2 if attempt.refusal else 1, is_promising)
        self._shelf.patience.spend(1)
        if fingerprint is None:
            return
        earlier = [x for x in family.candidates if x.agrees(fingerprint)]
        if attempt.recording:
            self._shelf.add(family, attempt.recording)
            for candidate in earlier:
                family.candidates.remove(candidate)
        elif not earlier:
            family.candidates.append(fingerprint)
            self._count_recording()

    def _count_recording(self) -> None:
        self.record_count += 1
        self._in_a_row += 1
        if self._in_a_row == MAX_RECORDINGS:
            warnings.warn(
                f"{self._name.text} has been recorded {MAX_RECORDINGS} times in a row, so "
                "capturing it gains nothing. A shape, an integer or other state keeps changing",
                RuntimeWarning,
                stacklevel=6,
            )

    def _explain(self, why: Any) -> None:
        if _has_debug():
            why = why if isinstance(why, Refusal) else Refusal(why, *self._name[1:3])
            settings.debug(1, f"{self._name.text} did not replay: {why}")


def _is_tracked_view(tensor: Tensor) -> bool:
    """Whether it is a view with gradient history. A trace would replace that history."""
    return tensor._alias is not None and not tensor._alias.detached and tensor.requires_grad


def _why_not(family: Family) -> Refusal | str:
    """Why the latest recording of a family does not serve this call."""
    if not family.recordings:
        return "it is being recorded" if family.code else "such arguments are new to it"
    if change := family.recordings[0].conditions.guards.change():
        return Refusal(f"`{change.name.text}` has changed", change.name.file, change.name.line)
    return "a float that it depends on has changed, or the form or the `grad` of a tensor"


def call_reporting(captured: Captured[..., R], report: Report, *args: Any) -> R:
    """Call a captured function, and give `report` the footprint of that call."""
    return captured._call(args, {}, report)


def capture(function: Callable[P, R]) -> Captured[P, R]:
    """Record a function's work, and replay it in one submission with no Python per operation.

    The result gives what the plain function gives. Where a replay might not, it runs the Python.
    It works as a decorator too. Its `replay_count` and `record_count` say how many calls were
    replays and how many recordings were made, and its `reset()` forgets the recordings.

    >>> scaled = lm.capture(lambda x: x * 2 + 1)
    >>> [scaled(lm.asarray([float(n)])).item() for n in range(4)]
    [1.0, 3.0, 5.0, 7.0]
    >>> scaled.replay_count > 0
    True
    """
    return Captured(function)
