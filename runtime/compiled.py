"""The base of the back ends that compile kernels: lowering, caching, and when to specialise.

A kernel is first built for its exact sizes. Once a plan has been seen with a few sets of sizes,
further sizes share *generic* builds, which take their sizes as arguments, until they have run often
enough to be worth exact ones. Generic kernels add in another order, so their results can differ in
the last bits. Sizes are counted for whole plans and not for kernels, so a loop with fixed shapes
never gets generic builds, whatever else the process has run.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lazyml.codegen.custom import CustomProgram, is_custom, lower_custom
from lazyml.codegen.kernel_builder import Chooser, take_default
from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.lowering import lower
from lazyml.errors import CompileError, DeviceLimitError
from lazyml.ir.capabilities import Capabilities
from lazyml.runtime import settings, stored
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Device, DeviceInfo, Executable
from lazyml.runtime.diagnostics import compile_error
from lazyml.runtime.dispatch import Dispatch, Source
from lazyml.runtime.host_steps import on_host
from lazyml.runtime.lru import LruCache
from lazyml.runtime.progress import with_progress
from lazyml.runtime.spills import TOLERATED, SmallerVariants
from lazyml.runtime.tuning import Tuner
from lazyml.runtime.variants import named, variants
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan, Step
from lazyml.schedule.reports.cost import bytes_moved, flops

_EXACT_SIZES = 3
_MAX_KERNELS = 4096
#: A plan gets exact kernels after this many runs, or sooner if they would take about this long.
_HOT_RUNS = 24
_HOT_SECONDS = 0.01

T = TypeVar("T")
#: Pairs of positions among a kernel's buffers: an input, and an output that is the same bytes.
Aliases = tuple[tuple[int, int], ...]
#: A kernel's signature and aliases.
Key = tuple[Hashable, Aliases]


class CompiledDevice(Device):
    """A device that runs generated source code. A back end prints, compiles and records."""

    #: Names the driver's version, for which tuning results hold.
    driver: Hashable = None
    #: What `lower`, `print` and `needs` depend on besides the model, driver and capabilities.
    dialect: Hashable = None
    #: Whether `spills` knows.
    reports_spills = False
    #: The bytes and the operations of a second, to within a factor of ten.
    rough_rates = 1e12, 5e13

    def __init__(self, info: DeviceInfo, capabilities: Capabilities) -> None:
        super().__init__(info, capabilities)
        #: The builds for exact sizes, by a kernel's signature and aliases.
        self._exact: LruCache[Hashable, Dispatch] = LruCache(_MAX_KERNELS)
        #: What `compile` returned, by source text.
        self._binaries: LruCache[str, Any] = LruCache(_MAX_KERNELS)
        #: How many sets of sizes a plan has been built for, by the families of its kernels.
        self._sightings: LruCache[Hashable, int] = LruCache(_MAX_KERNELS)
        #: By signature, the variants that stand in for kernels that did not compile.
        self._substitutes: LruCache[Hashable, Chooser] = LruCache(_MAX_KERNELS)

    @abc.abstractmethod
    def print(self, program: Program) -> str:
        """The source text of a program, in this back end's language."""

    def needs(self, program: Program) -> Any:
        """What `compile` must know besides the text. It is plain data, which is kept on disk."""
        return None

    @abc.abstractmethod
    def compile(self, source: str, needs: Any) -> Any:
        """Build a kernel. Several threads call this at once."""

    @abc.abstractmethod
    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        """Make a plan ready to run, given the compiled kernel of each step."""

    def spills(self, dispatch: Dispatch) -> int:
        """How many values a compiled kernel stores to memory for want of registers."""
        return 0

    def software(self) -> dict[str, str]:
        parts = self.driver if isinstance(self.driver, tuple) else (self.driver,)
        return {"driver": ", ".join(map(str, parts))}

    def aliases(self, step: Step) -> Aliases:
        """The inputs that share memory with outputs, if the back end must compile for that."""
        return ()

    def lower(
        self,
        kernel: Kernel,
        generic: bool = False,
        aliases: Aliases = (),
        chooser: Chooser | None = None,
    ) -> Program:
        """Turn a kernel into kernel IR.

        `chooser` picks a variant. Without one, it is the substitute for a kernel that did not
        compile, or else the tuner's winner, or else the default, made smaller if that has spilled.
        """
        if is_custom(kernel):
            return lower_custom(kernel, self.info.backend, self.capabilities)
        if chooser := chooser or self._substitutes.get(kernel.signature):
            return lower(kernel, self.capabilities, generic, chooser)
        if not generic and (winner := self.tuner.chooser(kernel)) is not take_default:
            with contextlib.suppress(DeviceLimitError):  # a winner at other sizes may not fit these
                return lower(kernel, self.capabilities, False, winner)
        program = lower(kernel, self.capabilities, generic)
        if self.reports_spills and (budget := self._smaller.budget(self.print(program))):
            return self._lower_within(kernel, generic, budget)
        return program

    def _lower_within(self, kernel: Kernel, generic: bool, registers: int) -> Program:
        return lower(kernel, dataclasses.replace(self.capabilities, registers=registers), generic)

    @functools.cached_property
    def _smaller(self) -> SmallerVariants:
        return SmallerVariants((self.info.backend, self.info.model, self.driver), self.spills)

    @functools.cached_property
    def tuner(self) -> Tuner:
        return Tuner(self, self.driver, self._build_variants, self.record)

    def _build_variants(self, kernel: Kernel) -> dict[str, Dispatch]:
        """The variants of a kernel that the driver compiles, by name. The default is first."""
        built = self.build(dict(variants(functools.partial(self.lower, kernel, False, ()))))
        return {name: made for name, made in built.items() if not isinstance(made, CompileError)}

    def compiles(self, kernel: Kernel) -> bool:
        """Whether a kernel becomes a program, and is not run by Python."""
        return not on_host(kernel)

    def source(self, kernel: Kernel) -> str:
        if on_host(kernel):
            return f"// {kernel.name} runs on the host\n"
        return self.text_of(self.lower(kernel))

    def text_of(self, program: Program) -> str:
        """The source text of a generated or a custom program."""
        return program.source if isinstance(program, CustomProgram) else self.print(program)

    def _printed(self, program: Program) -> Source:
        sizes = tuple(size for _, size in program.sizes)
        custom = program if isinstance(program, CustomProgram) else None
        launch = program.extents, program.checks_indices, sizes
        return Source(program.name, self.text_of(program), self.needs(program), *launch, custom)

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        keys = [(step.kernel.signature, self.aliases(step)) for step in plan.steps]
        kernels = {key: step.kernel for key, step in zip(keys, plan.steps, strict=True)}
        dispatches = {key: found for key in kernels if (found := self._exact.get(key))}
        new = {key: kernel for key, kernel in kernels.items() if key not in dispatches}
        family = frozenset(kernel.family for kernel in kernels.values())
        seen = self._sightings.get(family) or 0
        generic = set(new) if seen >= _EXACT_SIZES and not specialise else set()
        if new and settings.level("TUNE"):
            self.tuner.tune(new[key] for key in new if key not in generic)
        dispatches.update(self._build_kernels(new, generic))
        for key in new.keys() - generic:
            self._exact.put(key, dispatches[key])
        self._sightings.put(family, seen + bool(new))

        executable = self.record(plan, [dispatches[key] for key in keys])
        if generic:
            seconds = sum(self.rough_seconds(kernels[key]) for key in keys if key in generic)
            executable.specialise_after = max(2, min(_HOT_RUNS, int(_HOT_SECONDS / seconds)))
        return executable

    def _build_kernels(self, kernels: dict[Key, Kernel], generic: set[Key]) -> dict[Key, Dispatch]:
        """Build kernels from stored sources, or else lower them and store those that serve."""
        lowered: dict[Key, tuple[Source, stored.Entry | None]] = {}

        def source_of(key: Key) -> Source:
            entry = None if key in generic else self._entry(kernels[key], key[1])
            if entry and (found := entry.read()):
                return Source(*found)
            lowered[key] = self._printed(self.lower(kernels[key], key in generic, key[1])), entry
            return lowered[key][0]

        dispatches = {}
        for key, built in self._build(kernels, source_of).items():
            if isinstance(built, CompileError):
                built = self._substitute(kernels[key], key in generic, key[1], built)
            elif key in lowered:
                first, (source, entry) = built, lowered[key]
                if self.spills(built) > TOLERATED and not source.custom:
                    built = self._shrink(kernels[key], key in generic, source.text, built)
                if entry and built is first:
                    entry.write(tuple(source))
            dispatches[key] = built
        return dispatches

    def _entry(self, kernel: Kernel, aliases: Aliases) -> stored.Entry | None:
        """Where the source for a kernel's exact sizes is stored, under all that decides it."""
        if is_custom(kernel) or self._substitutes.get(kernel.signature):
            return None
        device = self.info.backend, self.info.model, self.driver, self.dialect
        choices = aliases, self.tuner.winner(kernel)
        return stored.entry("sources", kernel, self.capabilities, device, choices)

    def rough_seconds(self, kernel: Kernel) -> float:
        bandwidth, speed = self.rough_rates
        return max(bytes_moved(kernel) / bandwidth, flops(kernel) / speed, 1e-6)

    def _substitute(
        self, kernel: Kernel, generic: bool, aliases: Aliases, error: CompileError
    ) -> Dispatch:
        """Build another variant of a kernel that did not compile, or raise `error`.

        Drivers' compilers have bugs, which another variant may avoid.
        """
        for name, program in variants(functools.partial(self.lower, kernel, generic, aliases)):
            if not isinstance(built := self.build({name: program})[name], CompileError):
                self._substitutes.put(kernel.signature, named(name))
                message = f"using a variant that may be slower, {name}, since {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return built
        raise error

    def _shrink(self, kernel: Kernel, generic: bool, text: str, built: Dispatch) -> Dispatch:
        """Build a smaller variant of a kernel that spills, unless `text` was a choice itself."""
        source = self.print(lower(kernel, self.capabilities, generic))
        is_tuned = not generic and self.tuner.chooser(kernel) is not take_default
        if is_tuned or source != text or self._smaller.budget(source) == 0:
            return built
        smaller = self._smaller.replace(
            source,
            built,
            self.capabilities.registers,
            functools.partial(self._lower_within, kernel, generic),
            lambda variant: self.build({0: variant})[0],
        )
        counts = f"{self.spills(built)} values; the variant that is used, {self.spills(smaller)}"
        settings.debug(1, f"{kernel.name} spilled {counts}")
        return smaller

    def build(self, programs: dict[T, Program]) -> dict[T, Dispatch | CompileError]:
        """Compile programs. Errors are returned."""
        return self._build(programs, lambda key: self._printed(programs[key]))

    def _build(
        self, keys: Collection[T], source_of: Callable[[T], Source]
    ) -> dict[T, Dispatch | CompileError]:
        """Drivers are slow, so each source goes to a thread while the next is being made."""
        sources: dict[T, Source] = {}
        binaries: dict[str, Any] = {}
        started: dict[str, Callable[[], Any]] = {}
        pool = ThreadPoolExecutor(os.cpu_count() or 1) if len(keys) > 1 else None
        try:
            for key in keys:
                sources[key] = source = source_of(key)
                if binary := self._binaries.get(source.text):
                    binaries[source.text] = binary
                elif source.text not in started:
                    compile = functools.partial(self._timed_compile, source)
                    started[source.text] = pool.submit(compile).result if pool else compile
            for text in with_progress(started, len(started), "compiling kernels"):
                binaries[text] = started[text]()
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)
        for text in started:
            if not isinstance(binaries[text], CompileError):
                self._binaries.put(text, binaries[text])
                totals.kernels_compiled += 1
        return {key: _dispatch(binaries[source.text], source) for key, source in sources.items()}

    def _timed_compile(self, source: Source) -> Any:
        """Compile one source. Returns the binary, or the CompileError."""
        settings.debug(3, f"source of {source.name}\n{source.text}")
        start = time.perf_counter()
        try:
            binary = self.compile(source.text, source.needs)
        except CompileError as error:
            return compile_error(source.name, source.custom, str(self), str(error))
        settings.debug(1, f"compiled {source.name} in {(time.perf_counter() - start) * 1e3:.0f} ms")
        return binary


def _dispatch(binary: Any, source: Source) -> Dispatch | CompileError:
    if isinstance(binary, CompileError):
        return binary
    return Dispatch(binary, source.extents, source.checks_indices, source.sizes)
