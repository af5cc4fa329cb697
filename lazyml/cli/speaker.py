"""A language model as `generate` and `chat` use it: checked first, and loaded last."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import enum
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import numpy as np

import lazyml as lm
from lazyml.cli import terminal
from lazyml.cli.text_options import SAMPLING
from lazyml.io.gguf_file import GGUFFile
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType
from lazyml.models import LanguageModel, folder, load_tokenizer, until_stop
from lazyml.models.chat_template import variables_of
from lazyml.models.families import half_dtypes
from lazyml.models.pretrained import check_pretrained, download, model_of
from lazyml.models.sampling import check_generation
from lazyml.models.stopping import stop_strings
from lazyml.models.text import tokenizer_of
from lazyml.tensor.realize import Array

Message = dict[str, str]


class End(enum.Enum):
    FINISHED = enum.auto()
    #: It has as many tokens as were asked for.
    LENGTH = enum.auto()
    #: The model has no position left.
    CONTEXT = enum.auto()
    INTERRUPTED = enum.auto()


class Answer(NamedTuple):
    text: str
    end: End


class Speaker:
    """Making one checks the options, the model and its tokeniser. Only `load` gets the weights."""

    model: LanguageModel

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._sampling = {name: getattr(arguments, name) for name in SAMPLING}
        check_generation(**self._sampling)
        self._stop = stop_strings(arguments.stop)
        with ThreadPoolExecutor(1) as pool:  # a driver takes about as long as a vocabulary
            opening = pool.submit(contextvars.copy_context().run, lm.get_device, arguments.device)
            self._place = check_pretrained(arguments.model, LanguageModel, arguments.dtype)
            other = arguments.tokenizer
            self.tokenizer = load_tokenizer(other) if other else tokenizer_of(self._place)
        self._device = opening.result()
        self._variables = dict(arguments.variable)
        if self._variables and (template := self.tokenizer.chat_template):
            known = variables_of(template) - {"messages"}
            if unknown := self._variables.keys() - known:
                listed = ", ".join(sorted(known)) or "none"
                raise ValueError(
                    f"the chat template has no variable {min(unknown)}; it has {listed}"
                )

    def load(self) -> None:
        arguments, source = self._arguments, download(self._place)
        if isinstance(source, GGUFFile):
            family = source.setting("general.architecture")
        else:
            family = folder.read_settings(source).get("model_type")
        dtype = arguments.dtype or default_dtype(self._device.capabilities, family)
        self.model = cast(LanguageModel, model_of(source, dtype, self._device))
        if arguments.quantize:
            self.model.quantize(arguments.quantize)
        if arguments.seed is not None:
            lm.random.seed(arguments.seed)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of the system message, if there is one, and then of `messages`."""
        system = self._arguments.system
        first = [] if system is None else [{"role": "system", "content": system}]
        return self.tokenizer.encode_chat([*first, *messages], **self._variables)

    def answer(self, prompt: list[int], count: int, echo: str | None = None) -> Answer:
        """Show up to `count` tokens after `prompt`, then their speed. `echo` is a text to go on."""
        model, tokenizer, declared = self.model, self.tokenizer, self.model.eos_token_id
        ends = [*np.ravel(() if declared is None else declared).tolist(), *tokenizer.end_tokens]
        options = {"eos_token_id": ends, "stop": self._stop, "tokenizer": tokenizer}
        try:
            stream = model.stream(prompt, count, **options, **self._sampling)  # type: ignore
        except IndexError as error:
            raise ValueError(f"the tokeniser does not belong to this model: {error}") from None
        tokens, pieces = _TimedTokens(stream, ends), []
        text = tokenizer.decode_stream(tokens, () if echo is None else prompt)
        try:
            with lm.default_device(self._device), contextlib.closing(stream):
                terminal.show(echo or "")
                for piece in until_stop(text, self._stop):
                    pieces.append(piece)
                    terminal.show(piece)
        except KeyboardInterrupt:
            end = End.INTERRUPTED
        else:
            is_full = len(prompt) + count == model.max_positions
            is_cut = tokens.ran_out and tokens.count == count
            end = (End.CONTEXT if is_full else End.LENGTH) if is_cut else End.FINISHED
        finally:
            terminal.show("\n")
        weight = model.lm_head.weight
        report = f"{len(prompt)} prompt tokens and {tokens.report()}"
        terminal.note(f"{report}; {weight.dtype} on {weight.device}")
        return Answer("".join(pieces), end)


def default_dtype(device: Capabilities, family: str) -> DType:
    """Half precision only pays on a GPU that loads and converts it by itself."""
    is_gpu = device.is_gpu and not device.emulated
    if is_gpu and device.narrow_storage and device.half_conversion:
        return next((dtype for dtype in half_dtypes(family) if dtype in device.dtypes), lm.float32)
    return lm.float32


class _TimedTokens:
    """The tokens of a stream before the one that ends it."""

    def __init__(self, stream: Iterable[Array], ends: Sequence[int]) -> None:
        self._stream, self._ends, self._times = stream, ends, [time.perf_counter()]
        #: Whether all of the stream was taken, and had no end token.
        self.ran_out = False

    def __iter__(self) -> Iterator[int]:
        for token in map(int, self._stream):
            self._times.append(time.perf_counter())
            if token in self._ends:
                return
            yield token
        self.ran_out = True

    @property
    def count(self) -> int:
        return len(self._times) - 1

    def report(self) -> str:
        """The first three wait for the prompt, for compiles and for the recording of a step."""
        times, first = self._times, 3 if self.count > 3 else 0
        total = f"{self.count} new in {times[-1] - times[0]:.2f} s"
        if times[-1] == times[first]:
            return total
        rate = f"{(self.count - first) / (times[-1] - times[first]):.1f} tokens/s"
        return f"{total}; {rate} after the first three" if first else f"{total}; {rate}"
