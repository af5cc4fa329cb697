"""One traced call: it has the outcome of a plain call, and may leave a recording as well."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from lazyml import ambient, trees
from lazyml.capturing.call import Call, modes, value_key
from lazyml.capturing.conditions import Conditions
from lazyml.capturing.escapes import take_back
from lazyml.capturing.footprint import Footprint
from lazyml.capturing.kinds import is_value
from lazyml.capturing.names import Name
from lazyml.capturing.observer import Code, call_observed
from lazyml.capturing.reach import Reach
from lazyml.capturing.recorder import Recorder
from lazyml.capturing.recording import Fingerprint, Recording
from lazyml.capturing.refusal import Refusal, Unrepeatable
from lazyml.capturing.trace import Trace
from lazyml.capturing.vocabulary import Vocabulary
from lazyml.errors import CompileError, DeviceLimitError, OutOfMemoryError
from lazyml.ir.node import Op
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.tensor.control import realize
from lazyml.tensor.live import is_stand_in
from lazyml.tensor.tensor import Tensor

_TOO_MUCH = (CompileError, DeviceLimitError, OutOfMemoryError)


class Attempt:
    """Runs the function under a trace, and notes whether a replay could have done the same."""

    def __init__(
        self,
        function: Callable[..., Any],
        at: Name,
        call: Call,
        expected: Code | None,
        trusted: bool,
    ) -> None:
        """`expected` is the code that an earlier trace ran. `trusted` says it was not refused."""
        self._function, self._at, self._call, self._expected = function, at, call, expected
        self._words = self._reach = None
        if expected is not None:
            self._words = Vocabulary(expected)
            self._reach = Reach(self._words, [function, *call.kinds()], call.objects, at)
            trusted = trusted and not self._reach.refusal and not self._words.asks_type
        self._trace = Trace(call.values, lends=trusted and expected is not None)
        self._kept_pending = ambient.keep_pending.get()
        self.code = self._trace.observer.code
        #: Whether the state was guarded for all the code that ran.
        self.is_covered = False
        #: Whether what could not be guarded may only be named by code that no longer runs.
        self.expected_too_much = False
        self.refusal: Refusal | None = None
        self.fingerprint: Fingerprint | None = None
        self.recording: Recording | None = None
        self._inputs: list[Tensor] = []
        #: The tensors besides the arguments that it read and wrote, unless it looked at a `grad`.
        self._touched: tuple[list[Tensor], list[Tensor]] | None = None

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        varying: Collection[int],
        is_wanted: Callable[[Fingerprint], bool],
    ) -> Any:
        """Call the function and return its result. `varying` lists the floats that may change."""
        trace = self._trace
        # Both are in lists, so that stand-ins can be taken back from them.
        given, result = [args, kwargs], list[Any]()
        try:
            try:
                shown = self._run(given, result, varying, is_wanted)
            finally:
                self._close(given, result)
        except BaseException:
            self._close(given, result)  # Ctrl-C may have come as the first began
            raise
        # The steps of optimisers wait for the end of a trace, and a replay would compute all this.
        try:
            # It would also find its inputs stored. With them stored, both have the same plan.
            realize(*self._take_inputs())
            realize(*trace.written, *shown)
        except _TOO_MUCH as error:  # a plain call computes only what is read
            self.recording, self.refusal = None, self._refusal(error)
            realize(*trace.written)
        trace.written.clear()
        return result[0]

    def footprint(self) -> Footprint | None:
        """What the call that has just ended depended on. None if that cannot be told."""
        if self.fingerprint is None or self.refusal or self._touched is None:
            return None
        reach, call = self._reach, self._call
        if reach is None or not self.is_covered:
            roots = [self._function, *call.kinds()]
            reach = Reach(Vocabulary(self.code), roots, call.objects, self._at)
        return None if reach.refusal else Footprint(reach.guards, *self._touched, self.is_covered)

    def _take_inputs(self) -> list[Tensor]:
        inputs, self._inputs = self._inputs, []
        return inputs

    def _close(self, given: list[Any], result: list[Any]) -> None:
        trace = self._trace
        trace.end()
        ambient.trace.set(None)
        ambient.keep_pending.set(self._kept_pending)  # in case Ctrl-C has cut `outside` short
        if trace.refusal:
            self.refusal, self.fingerprint, self.recording = trace.refusal, None, None
        if trace.tape.lent:
            with Uninterrupted():
                trace.tape.converting.clear()
                trees.swap_leaves([given, result], lambda x: x.value if is_stand_in(x) else x)
                take_back(trace.tape.lent)
        trace.observer.shield.take_down()

    def _run(
        self,
        given: list[Any],
        result: list[Any],
        varying: Collection[int],
        is_wanted: Callable[[Fingerprint], bool],
    ) -> list[Tensor]:
        trace, call = self._trace, self._call
        for tensor in call.tensors:
            is_scalar = tensor._node.op is Op.SCALAR and tensor._alias is None
            trace.adopt(tensor, Op.SCALAR if is_scalar else Op.BUFFER)
        for tensor in self._reach.tensors if self._reach else ():
            trace.adopt(tensor)
        self._lend(given, varying)
        before = _Arguments(given)
        trace.begin()
        result.append(call_observed(self._function, *given))
        saw_everything = trace.observer.saw_everything()
        trace.observer.stop()
        if trace.ended:
            return []
        try:
            if not saw_everything:
                raise Unrepeatable("a debugger or a profiler hides what it does")
            before.check(given)
            self._check_state()
            leaves, layout = self._flatten(result[0], before)
            recorder = Recorder(trace, len(call.tensors), leaves)
            self.fingerprint = recorder.fingerprint
            if all(x.had_grad is None for x in recorder.inputs):
                others = recorder.inputs[len(call.tensors) :]
                written = [x.tensor for x in others if x in trace.writes]
                self._touched = [x.tensor for x in others], written
            if self.is_covered and not trace.withheld and is_wanted(self.fingerprint):
                self.recording = recorder.recording(layout, self._conditions(recorder))
        except (Unrepeatable, *_TOO_MUCH) as error:
            self.fingerprint, self.refusal = None, self._refusal(error)
            return []
        except Exception:
            if trace.ended:  # a signal's handler has read a tensor in the meantime
                return []
            raise
        self._inputs = recorder.input_values()
        trace.end(recorder.graph)
        return [x for x in recorder.shown if x._alias is None or x._alias.path is None]

    def _refusal(self, error: Exception) -> Refusal:
        why = error.args[0]
        return why if isinstance(why, Refusal) else Refusal(str(error), *self._at[1:3])

    def _lend(self, given: list[Any], varying: Collection[int]) -> None:
        """Put stand-ins in place of the arguments that a replay takes afresh."""
        trace, call, stand_ins = self._trace, self._call, {}
        for register, (place, value) in enumerate(zip(call.places, call.values, strict=True)):
            is_array = type(value) is np.ndarray
            if trace.lends and (is_array or register in varying):
                stand_ins[place] = trace.tape.stand_in(register)
            elif is_array:
                trace.withheld = True
            else:
                trace.tape.stand_in(register).fixed()
        if stand_ins:
            places = itertools.count()
            trees.swap_leaves(given, lambda leaf: stand_ins.get(next(places), leaf))

    def _check_state(self) -> None:
        trace, reach, words = self._trace, self._reach, self._words
        if trace.tape.converting:
            raise Unrepeatable("it depends on the elements of a NumPy argument")
        if reach is None or words is None or not self.code.keys() <= (self._expected or {}).keys():
            return
        if reach.refusal and len(self.code) < len(self._expected or {}):
            self.expected_too_much = True
            return
        self.is_covered = True
        if reach.refusal:
            raise Unrepeatable(reach.refusal)
        if change := reach.guards.change():
            name = change.name
            raise Unrepeatable(Refusal(f"it changes `{name.text}`", name.file, name.line))
        for entry in trace.tape.late:  # an effect that changed nothing this time may do so later
            scheduler = getattr(entry.function, "__self__", None)
            mentions, state = words.of_instance(type(scheduler)), getattr(scheduler, "__dict__", {})
            for text in state.keys() & mentions.keys():
                if is_value(state[text]) and not (name := mentions[text]).called:
                    reason = f"it steps a scheduler, and names its `{text}`"
                    raise Unrepeatable(Refusal(reason, name.file, name.line))

    def _flatten(self, result: Any, arguments: _Arguments) -> tuple[list[Any], trees.Layout]:
        """Split the result into leaves and layout, and refuse one that a replay cannot rebuild.

        A replay makes new containers, and puts the same objects in them as leaves.
        """
        known = self._reach.objects if self._reach else {}
        leaves: list[Any] = []
        seen = set(arguments.containers)

        def is_leaf(container: Any) -> bool:
            if id(container) in known:
                return True
            if id(container) in seen and not isinstance(container, tuple):
                raise Unrepeatable("it returns a container twice, or one that it was given")
            seen.add(id(container))
            return False

        layout = trees.flatten(result, leaves, is_leaf)
        given = {id(leaf) for leaf in self._call.leaves}
        keys = [key for _, keys in trees.containers(layout) for key in keys]
        if self.is_covered and not all(_is_plain_key(key) or id(key) in known for key in keys):
            raise Unrepeatable("it returns a dict whose keys are objects")
        for leaf in leaves if self.is_covered else ():
            if isinstance(leaf, Tensor) or is_stand_in(leaf) or is_value(leaf):
                continue
            if id(leaf) not in known:
                how = "an argument" if id(leaf) in given else f"a new {type(leaf).__name__}"
                raise Unrepeatable(f"it returns {how}, which a replay could not make")
        return leaves, layout

    def _conditions(self, recorder: Recorder) -> Conditions:
        reach, call = self._reach, self._call
        assert reach is not None
        pinned = [at for at, tensor in enumerate(call.tensors) if tensor in reach.tensors]
        return Conditions(reach.guards, recorder.inputs, pinned, len(call.tensors), call.objects)


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return is_value(key) or isinstance(key, enum.Enum)


class _Arguments:
    """A snapshot of the arguments and the modes, to check that the function leaves them alone."""

    def __init__(self, given: list[Any]) -> None:
        #: The ids of those that can change.
        self.containers: list[int] = []
        self._leaves: list[Any] = []
        self._layout = trees.flatten(given, self._leaves, self._note)
        self._keys, self._modes = list(map(value_key, self._leaves)), modes()

    def _note(self, container: Any) -> None:
        if not isinstance(container, tuple):
            self.containers.append(id(container))

    def check(self, given: list[Any]) -> None:
        now = _Arguments(given)
        if now._modes != self._modes:
            raise Unrepeatable("it leaves the gradient mode, autocast or the device changed")
        if self._summary() != now._summary():
            raise Unrepeatable("it changes an argument")
        if len(set(self.containers)) < len(self.containers):
            raise Unrepeatable("it is given one container twice")
        if not all(_is_plain_key(x) for _, keys in trees.containers(self._layout) for x in keys):
            raise Unrepeatable("it is given a dict whose keys are objects")

    def _summary(self) -> list[Any]:
        return [self._layout, self.containers, list(map(id, self._leaves)), self._keys]
