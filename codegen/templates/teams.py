"""Teams: the threads of a workgroup that work on one row, and how they combine their values."""

from __future__ import annotations

from dataclasses import dataclass

from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import power_of_two_below

#: Up to this many partial results, every thread reads them all, which saves a tree's barriers.
_READ_ALL = 16


@dataclass
class Teams:
    """`count` teams of `size` threads each. Both are powers of two."""

    builder: KernelBuilder
    size: int
    count: int
    #: Whether a team's threads are neighbours. Otherwise neighbours belong to neighbouring teams.
    adjacent: bool

    def __post_init__(self) -> None:
        self._scratch: dict[DType, Memory] = {}

    @property
    def threads(self) -> int:
        return self.size * self.count

    @property
    def team(self) -> Value:
        """Which of the workgroup's teams this thread is in."""
        thread = self.builder.thread
        if self.count == 1:
            return self.builder.coerce(0)
        return thread // self.size if self.adjacent else thread % self.count

    @property
    def member(self) -> Value:
        """This thread's number in its team."""
        thread = self.builder.thread
        if self.size == 1:
            return self.builder.coerce(0)
        return (
            thread % self.size
            if self.adjacent and self.count > 1
            else thread // (1 if self.adjacent else self.count)
        )

    @property
    def is_first_member(self) -> Value | None:
        return self.member.equals(0) if self.size > 1 else None

    @property
    def _spacing(self) -> int:
        return 1 if self.adjacent else self.count

    @property
    def shuffled(self) -> int:
        """How many consecutive members share a subgroup."""
        subgroup = self.builder.capabilities.subgroup_size
        if self.threads % subgroup:
            return 1
        return max(1, min(self.size, subgroup // self._spacing))

    def share_out(self, partial: Memory) -> Memory:
        """Sum each element of an array over the team, and divide the sums among its members.

        With `n = min(length, shuffled)`, element `i` of a member's result is the team's sum of
        element `i * n + member % n`. Each shuffle halves what a thread holds, so this takes fewer
        than `combine`. The length is a power of two. An adjacent team that spans several subgroups
        must be the only one in its workgroup.
        """
        builder, shuffled = self.builder, self.shuffled
        if shuffled == 1:
            self.combine("add", partial)
            return partial
        values = [builder.load(partial, at) for at in range(partial.length or 1)]
        for step in range(shuffled.bit_length() - 1):
            if len(values) == 1:
                pairs = [(values[0], values[0])]
            else:
                odd = (self.member & 1 << step).differs(0)
                pairs = [
                    (builder.select(odd, second, first), builder.select(odd, first, second))
                    for first, second in zip(values[::2], values[1::2], strict=True)
                ]
            mask = self._spacing << step
            values = [kept + builder.shuffle_xor(sent, mask) for kept, sent in pairs]
        result = builder.local("totals", partial.type, len(values))
        for at, value in enumerate(values):
            builder.store(result, at, value)
        if shuffled < self.size:
            assert self.count == 1 or not self.adjacent
            across = Teams(builder, self.size // shuffled, self.count * shuffled, adjacent=False)
            across.combine("add", result)
        return result

    def combine(self, how: str, partial: Memory) -> None:
        """Reduce each element of a thread's array over the team, in place and for every member."""
        builder, length = self.builder, partial.length or 1
        spacing, shuffled = self._spacing, self.shuffled
        if shuffled > 1:
            with builder.loop(length, unroll=True) as at:
                value = builder.load(partial, at)
                for step in range(shuffled.bit_length() - 1):
                    value = combine(how, value, builder.shuffle_xor(value, spacing << step))
                builder.store(partial, at, value)
        if shuffled < self.size:
            assert isinstance(partial.type, DType)
            slots = self.count * (self.size // shuffled) * max(partial.type.itemsize, 4)
            # Half of the shared memory is left for the scratch arrays of other dtypes.
            batch = min(
                length, power_of_two_below(builder.capabilities.max_shared_bytes // 4 // slots)
            )
            for start in range(0, length, batch):
                self._through_shared(
                    how, partial, range(start, min(start + batch, length)), shuffled
                )

    def scan(self, how: str, value: Value, start: Value) -> tuple[Value, Value]:
        """Combine the values of the members before this one, from `start`, and those of them all.

        Groups of members double at each step, until there are few enough to read each one's total.
        The team must be adjacent.
        """
        builder, dtype = self.builder, value.dtype
        stored = dtypes.uint32 if dtype is dtypes.bool else dtype
        before, total, group = start, value, 1

        def published() -> Memory:
            scratch = self._scratch_array(stored, self.threads // group)
            with builder.when((builder.thread % group).equals(0) if group > 1 else None):
                builder.store(scratch, builder.thread // group, total.to(stored))
            builder.barrier()
            return scratch

        while group < self.shuffled or self.size // group > _READ_ALL:
            if group < self.shuffled:
                other = builder.shuffle_xor(total, group)
            else:
                other = builder.load(published(), builder.thread // group ^ 1).to(dtype)
            follows = (self.member & group).differs(0)
            before = builder.select(follows, combine(how, other, before), before)
            total, group = combine(how, total, other), 2 * group
        if (parts := self.size // group) > 1:
            scratch, total, earlier = published(), start, start
            for part in range(parts):
                earlier = builder.select((self.member // group).equals(part), total, earlier)
                other = builder.load(scratch, self.team * parts + part).to(dtype)
                total = combine(how, total, other)
            before = combine(how, earlier, before)
        return before, total

    def _through_shared(self, how: str, partial: Memory, elements: range, shuffled: int) -> None:
        builder, parts, dtype = self.builder, self.size // shuffled, partial.type
        assert isinstance(dtype, DType)
        stored = dtypes.uint32 if dtype is dtypes.bool else dtype
        scratch = self._scratch_array(stored, len(elements) * parts * self.count)
        part = self.member // shuffled
        leads = (self.member % shuffled).equals(0) if shuffled > 1 else None

        def slot(element: Value, part: Value | int) -> Value:
            return (element * parts + part) * self.count + self.team

        def read(element: Value, part: Value | int) -> Value:
            return builder.load(scratch, slot(element, part)).to(dtype)

        with builder.when(leads), builder.loop(len(elements), unroll=True) as at:
            builder.store(
                scratch, slot(at, part), builder.load(partial, at + elements.start).to(stored)
            )
        builder.barrier()
        remaining = parts
        while remaining > _READ_ALL:
            remaining //= 2
            with (
                builder.when(leads, part < remaining),
                builder.loop(len(elements), unroll=True) as at,
            ):
                merged = combine(how, read(at, part), read(at, part + remaining))
                builder.store(scratch, slot(at, part), merged.to(stored))
            builder.barrier()
        with builder.loop(len(elements), unroll=True) as at:
            total = builder.variable("total", read(at, 0))
            with builder.loop(remaining - 1, "part", unroll=True) as other:
                builder.store(total, None, combine(how, builder.load(total), read(at, other + 1)))
            builder.store(partial, at + elements.start, builder.load(total))

    def _scratch_array(self, dtype: DType, length: int) -> Memory:
        if dtype in self._scratch or self.builder.in_loop:
            self.builder.barrier()  # others may still be reading its last contents
        if dtype not in self._scratch:
            self._scratch[dtype] = self.builder.shared("partials", dtype, length)
        scratch = self._scratch[dtype]
        scratch.length = max(scratch.length or 0, length)
        return scratch
