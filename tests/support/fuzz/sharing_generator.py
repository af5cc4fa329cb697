"""Grows a program of tensors that share storage, running each line under PyTorch to learn shapes.

Tensors are named v1, v2 and so on, modules m3, state dicts s4 and optimisers o5.
"""

import itertools
import math
import random

from tests.support.fuzz.running import InvalidProgramError
from tests.support.fuzz.scripts import Script
from tests.support.fuzz.sharing import Oracle

_KEYS = ("weight", "buffer")


class _Generator:
    def __init__(self, rng):
        self.random, self.lines, self.oracle = rng, [], Oracle()
        self.extents = rng.choices((1, 2, 2, 3, 3, 4), k=2)
        self._numbers = itertools.count(1)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def new(self, kind="v"):
        return f"{kind}{next(self._numbers)}"

    def named(self, kinds):
        return [name for name in self.oracle.names if name[0] in kinds and name[1:].isdigit()]

    def evaluate(self, text):
        return eval(text, self.oracle.names)

    def shape_of(self, text):
        return tuple(self.evaluate(text).shape)

    # Expressions

    def places(self):
        """Text for every tensor that the program holds."""
        return [
            *self.named("v"),
            *(f"{name}.{key}" for name in self.named("m") for key in _KEYS),
            *(f"{name}[{key!r}]" for name in self.named("s") for key in _KEYS),
        ]

    def place(self):
        return self.pick(*self.places())

    def leaves(self):
        tensors = {self.evaluate(place): place for place in self.places()}
        return [place for x, place in tensors.items() if x.is_leaf and x.requires_grad]

    def data(self, shape=None):
        if shape is None:
            shape = tuple(self.random.choices(self.extents, k=self.pick(1, 2, 2, 3)))
        return f"data({self.random.randrange(1000)}, {shape})"

    def key(self, shape):
        """It leaves an axis, since a single element is a copy in lazyml, as in NumPy."""
        parts = []
        for axis, extent in enumerate(shape[: self.random.randint(1, len(shape))]):
            start = self.random.randrange(extent)
            ways = [":", f"{start}:", f":{start + 1}", "::2"]
            parts.append(self.pick(*ways, *[str(start)] * 2 * (axis < len(shape) - 1)))
        return ", ".join(parts)

    def view(self, x):
        shape = self.shape_of(x)
        order = tuple(self.random.sample(range(len(shape)), len(shape)))
        rows = self.pick(*(n for n in range(1, 5) if math.prod(shape) % n == 0))
        ways = [f"[{self.key(shape)}]"] * 4 + [f".permute({order})"] * 2
        ways += [".reshape(-1)", f".reshape({rows}, -1)", "[...]"] + ["[None]"] * (len(shape) < 3)
        return x + self.pick(*ways)

    def alias(self, x, steps):
        for _ in range(steps):
            x = self.view(x) if self.chance(0.5) else x + self.pick(".detach()", ".data")
        return x

    def shaped(self, shape):
        """A tensor of this shape, if possible an alias of one that the program holds."""
        for _ in range(8 if self.chance(0.85) else 0):
            x = self.alias(self.place(), self.pick(0, 0, 1, 2))
            if self.shape_of(x) == shape:
                return x
            if math.prod(self.shape_of(x)) == math.prod(shape):
                return f"{x}.reshape({shape})"
        return self.data(shape)

    def operand(self, shape):
        return str(self.pick(-1, 2, 3)) if self.chance(0.35) else f"own({self.shaped(shape)})"

    # Lines

    def fresh(self):
        data = self.data()
        return f"{self.new()} = {self.pick(data, data, f'Parameter({data})')}"

    def aliased(self):
        return f"{self.new()} = {self.alias(self.place(), self.pick(1, 1, 2, 3))}"

    def computed(self):
        x = self.place()
        ways = (f"{x} {self.pick(*'+-*')} {self.operand(self.shape_of(x))}", f"{x}.clone()")
        return f"{self.new()} = own({self.pick(ways[0], *ways)})"

    def parameter(self):
        return f"{self.new()} = Parameter({self.alias(self.place(), self.pick(0, 1))}.detach())"

    def required(self):
        x = self.alias(self.place(), self.pick(0, 0, 1, 2))
        if not self.evaluate(x).is_leaf:
            raise ValueError("it has a history")
        if x not in self.places():
            return f"{self.new()} = {x}.requires_grad_()"
        frozen, thawed = f"{x}.requires_grad_(False)", f"{x}.requires_grad = True"
        return self.pick(frozen, thawed, thawed, f"{frozen}; {thawed}")

    def written(self):
        x = self.alias(self.place(), self.pick(0, 0, 1, 1, 2))
        shape, key = self.shape_of(x), self.key(self.shape_of(x))
        ways = [
            f"{x}.{self.pick('add_', 'sub_', 'mul_')}({self.operand(shape)})",
            f"{x}.{self.pick('zero_()', 'fill_(2)', 'clamp_(-2.5, 2.5).mul_(2)')}",
            f"{x}.copy_(own({self.shaped(shape)}))",
            f"{x}[{key}] {self.pick('=', '+=', '*=')} {self.operand(self.shape_of(f'{x}[{key}]'))}",
            f"{x}[[{self.random.randrange(shape[0])}]] = {self.operand(shape[1:])}",
            f"{x}[{self.data(shape)} > 0] = 1",
            f"{x}[{tuple(map(self.random.randrange, shape))}].{self.pick('add_(2)', 'zero_()')}",
        ]
        if not x.endswith(")"):
            ways += [f"{x} {self.pick(*'+-*')}= {self.operand(shape)}"] * 2
        is_guarded = self.chance(0.7 if self.evaluate(x).requires_grad else 0.1)
        return "with no_grad(): " * is_guarded + self.pick(*ways)

    def assigned(self):
        x = self.place()
        shape = self.shape_of(x)
        if self.chance(0.2):
            other = self.place()
            return f"{x}.data, {other}.data = {other}.data, {x}.data"
        if self.chance(0.2) and self.evaluate(x).is_leaf:
            return f"{x}.grad = None; {x}.data = {self.alias(self.place(), self.pick(0, 1, 2))}"
        backup = f"{self.new()} = {x}.data; " if self.chance(0.3) else ""
        source = self.shaped(shape) if self.chance(0.7) else f"own({x}.data * 2)"
        return f"{backup}{x}.data = {source}"

    def copied(self):
        names = self.random.sample(self.named("vms"), self.pick(1, 2, 2))
        copies = [self.new(name[0]) for name in names]
        return f"[{', '.join(copies)}] = deepcopy([{', '.join(names)}])"

    def module(self):
        if self.named("m") and self.chance(0.7):
            return f"{self.new('s')} = {self.pick(*self.named('m'))}.state_dict()"
        weight = self.alias(self.place(), self.pick(0, 1)) if self.chance(0.6) else self.data()
        return f"{self.new('m')} = Pair({weight}, {self.shaped(self.shape_of(weight))})"

    def loaded(self):
        module = self.pick(*self.named("m"))
        items = (f"{key}={self.shaped(self.shape_of(f'{module}.{key}'))}" for key in _KEYS)
        others = [f"{name}.state_dict()" for name in self.named("m")]
        state = self.pick(f"dict({', '.join(items)})", *self.named("s"), *others)
        return f"{module}.load_state_dict({state}, assign={self.chance(0.4)})"

    def differentiated(self):
        tracked = [place for place in self.places() if self.evaluate(place).requires_grad]
        terms = self.random.sample(tracked, self.random.randint(1, min(len(tracked), 3)))
        products = (f"({x} * {self.shaped(self.shape_of(x))}).sum()" for x in terms)
        return f"backward({' + '.join(products)})"

    def gradient(self):
        x = self.pick(*(x for x in self.leaves() if self.evaluate(x).grad is not None))
        ways = [f"{x}.grad = None", f"{x}.grad.data.mul_(2)", f"{x}.data -= {x}.grad"]
        if self.evaluate(x).grad.is_contiguous():
            ways += [f"{self.new()} = {x}.grad{self.pick('', '.data', '[:1]')}"] * 2
        return self.pick(*ways)

    def stepped(self):
        if self.named("o") and self.chance(0.7):
            action = self.pick("step()", "step()", "step()", "zero_grad()", "zero_grad(False)")
            return f"{self.pick(*self.named('o'))}.{action}"
        leaves = self.random.sample(self.leaves(), self.random.randint(1, len(self.leaves())))
        name, momentum = self.new("o"), self.pick(0, 1)
        return f"{name} = SGD([{', '.join(leaves)}], lr=1.0, momentum={momentum}); {name}.step()"

    def dropped(self):
        return f"del {self.pick(*self.named('vmso'))}" if len(self.named("v")) > 1 else self.fresh()

    def ran(self):
        return self.pick(f"read({self.place()})", f"realize({self.place()}, {self.place()})")

    def add(self, line):
        try:
            self.oracle.run(line)
        except InvalidProgramError:  # it may have been half done
            self.oracle = Oracle()
            for earlier in self.lines:
                self.oracle.run(earlier)
        else:
            self.lines.append(line)

    def script(self, length):
        self.add(self.fresh())
        training, modules = self.pick(0, 1, 2), self.pick(0, 1, 2)
        menu = {
            self.fresh: 1,
            self.aliased: 5,
            self.computed: 2,
            self.written: 8,
            self.assigned: self.pick(0, 2, 4),
            self.copied: self.pick(0, 1),
            self.dropped: self.pick(0, 2, 4),
            self.ran: self.pick(0, 1, 4),
            self.module: 1.5 * modules,
            self.loaded: 1.5 * modules,
            self.parameter: training,
            self.required: training,
            self.differentiated: 2.5 * training,
            self.gradient: training,
            self.stepped: 2 * training,
        }
        while len(self.lines) < length:
            (make,) = self.random.choices(list(menu), list(menu.values()))
            try:
                line = make()
            except (IndexError, ValueError, RuntimeError):  # there is nothing to do it to
                continue
            self.add(line)
        names = self.named("vms")
        reads = (f"read({name})" for name in self.random.sample(names, len(names)))
        return Script((*self.lines, *reads))


def generate(seed, length=12):
    """The program of a seed. Lines are small steps, so it has up to three times `length`."""
    rng = random.Random(seed)
    return _Generator(rng).script(rng.randint(length, 3 * length))
