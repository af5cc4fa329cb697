"""Writes a captured function over some Python state, and a history of calls and changes."""

import itertools
import random
import re

from tests.support.fuzz.scripts import Script
from tests.support.fuzz.states import KINDS

#: Ways to define the captured function, each with the lines that follow its body.
_FORMS = (
    (["@capture", "def step(x, k):"], []),
    (["@capture", "def step(x, k):"], []),
    (["@capture", "def inner(x, k, s0):"], ["def step(x, k): return inner(x, k, s0)"]),
    (["def inner(x, k):"], ["step = capture(functools.partial(inner))"]),
    (["@capture", "def inner(x, k):"], ["step = capture(lambda *arguments: inner(*arguments))"]),
    (
        ["def inner(self, x, k):"],
        ["class Runner: step = capture(inner)", "step = Runner().step"],
    ),
)


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Generator:
    def __init__(self, rng):
        self.random = rng
        kinds, weights = zip(*KINDS, strict=True)
        self.states = list(enumerate(rng.choices(kinds, weights, k=rng.randint(1, 4))))
        #: Whether the whole program is in a function, so that its variables are closure cells.
        self.is_enclosed = self.chance(0.35)
        #: The usual second argument.
        self.k = self.pick("1", "1.0", "2.0")
        self.helpers = []
        self._numbers = itertools.count(1)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def filled(self, template, number):
        text = template.replace("$s", f"s{number}").replace("$S", f"S{number}")
        return re.sub(r"\$n", lambda _: str(self.random.randint(0, 3)), text)

    def read(self, states=None):
        number, state = self.pick(*(self.states if states is None else states))
        return self.filled(self.pick(*state.reads), number)

    def change(self):
        number, state = self.pick(*self.states)
        return self.filled(self.pick(*state.changes), number)

    def condition(self):
        numbers = [pair for pair in self.states if not pair[1].is_tensor]
        if self.chance(0.06):
            return f"(y + {self.read()}).sum() > 0"
        subject = self.read(numbers) if numbers and self.chance(0.8) else "k"
        return f"{subject} {self.pick('> 1', '== 1', '% 2 == 0', '< 3')}"

    def function(self, header, body):
        """A definition that may assign to the variables of any state."""
        names = sorted(set(re.findall(r"\bs\d+[xy]?\b(?= [-+^]?= )", "\n".join(body))))
        outer = [name for name in names if f"{name})" not in header[-1]]
        scope = "nonlocal" if self.is_enclosed else "global"
        return [*header, *_indented([*(f"{scope} {name}" for name in outer), *body])]

    def statement(self, depth):
        kinds = {"read": 8, "change": 3, "argument": 1.5, "raise": 0.3}
        kinds |= {"branch": 3, "helper": 2, "loop": 0.5} if depth < 2 else {}
        match self.random.choices(list(kinds), list(kinds.values()))[0]:
            case "read":
                return [f"y = y {self.pick('+', '-', '+ x *')} {self.read()}"]
            case "change":
                return [self.change()]
            case "argument":
                return [self.pick("y = y + k", "y = y - x * k", "x[:1] += 1", "x.data.mul_(-1)")]
            case "raise":
                return [f"if {self.condition()}: raise ChosenError(k, y)"]
            case "branch":
                lines = [f"if {self.condition()}:", *_indented(self.block(2, depth + 1))]
                return lines + ["else:", *_indented(self.block(1, depth + 1))] * self.chance(0.4)
            case "loop":
                return ["for _ in range(2):", *_indented(self.block(1, depth + 1))]
        name = f"helper{next(self._numbers)}"
        header = ["@capture"] * self.chance(0.15) + [f"def {name}(x, k, y):"]
        self.helpers += self.function(header, [*self.block(2, depth + 1), "return y"])
        return [f"y = {name}(x, k, y)"]

    def block(self, length, depth):
        count = self.random.randint(1, length)
        return [line for _ in range(count) for line in self.statement(depth)]

    def returned(self):
        """It starts with a tensor that has an axis, to which the history may write."""
        tensors = [pair for pair in self.states if pair[1].is_tensor]
        held = f"({self.read(tensors)})" if tensors else "x"
        first = self.pick("y", "y", "y[1:]", "x[1:]", "x.detach()", f"{held}[None]", f"{held}.data")
        others = ["y", *self.random.sample(["k", "y.data[:2]", held, self.read()], self.pick(0, 1))]
        return f"return {first}, {', '.join(others)}"

    def calls(self):
        x = self.pick("x", "x", "x", "data(i, (3,))", "data(i, (2, 3))[1]", "x.detach()")
        k = self.pick(self.k, self.k, self.k, self.k, "float(i)", "2", "3.0")
        line = f"for i in range({self.pick(1, 2, 4, 5, 6, 8)}): call(step, {x}, {k})"
        return line + self.pick("", "", "; read(results[-1])", f"; read({self.read()})")

    def event(self):
        if self.chance(0.8):
            return self.change()
        writes = "if type(results[-1]) is tuple: results[-1][0].detach().add_(1)"
        return self.pick(writes, writes, "x += 1", f"read({self.read()})")

    def script(self, length):
        lines = ["x = data(0, (3,))"]
        for number, state in self.states:
            lines += [self.filled(line, number) for line in state.setup]
        body = ["y = x * 1", *self.block(max(2, length // 3), 0), self.returned()]
        header, after = self.pick(*_FORMS)
        lines += [*self.helpers, *self.function(header, body), *after]
        lines.append(f"for i in range(5): call(step, x, {self.k})")
        for _ in range(self.random.randint(2, max(2, length // 2))):
            lines += [*(self.event() for _ in range(self.pick(1, 1, 2))), self.calls()]
        lines += ["for result in results: read(result)", "read(x)"]
        for number, state in self.states:
            lines += [f"read({self.filled(read, number)})" for read in state.reads]
        return Script(
            ("def main():", *_indented(lines), "main()") if self.is_enclosed else (*lines,)
        )


def generate(seed, length=12):
    """The program of a seed. `length` bounds its function, and its history."""
    return _Generator(random.Random(seed)).script(length)
