"""Grows a program one statement at a time, running each under NumPy to learn shapes and values."""

import math
import random

import numpy as np

from tests.support.fuzz import expressions
from tests.support.fuzz.program import Program, Statement, input_statement
from tests.support.fuzz.reference import InexactError, numpy_names, require_exact
from tests.support.fuzz.running import InvalidProgramError, expectations

DTYPES = (
    *("float32",) * 6,
    *("int32",) * 2,
    *("float16", "bfloat16", "bool", "int8", "uint8", "int16", "uint16", "uint32"),
    *("int64", "uint64", "float64"),
)
#: A program draws its extents from a few, so that its tensors fit together in many ways.
_SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8)
_MEDIUM = (9, 12, 16, 17, 24, 31, 32, 33, 40, 64, 65, 128, 130)
_LONG = (257, 515, 1024, 2050, 4100, 8200, 66_000)
_REFUSED = (ArithmeticError, IndexError, TypeError, ValueError)


class _Generator:
    def __init__(self, rng, flavour, dtypes):
        self.random, self.flavour = rng, flavour
        self.differentiable = flavour in ("gradients", "steps")
        self.captured = flavour in ("captures", "steps")
        self.extents = rng.choices(_SMALL, k=rng.randint(1, 3))
        self.largest = 20_000
        if self.chance(0.45):
            self.extents += rng.choices(_MEDIUM, k=rng.randint(1, 2))
        if self.chance(0.12):
            self.extents.append(rng.choice(_LONG))
            self.largest = 300_000
        if self.chance(0.06):
            self.extents.append(0)
        self.dtypes = ["float32"] if self.differentiable else rng.choices(dtypes, k=3)
        self.has_doubles = "float64" in dtypes
        self.statements = []
        self._count = 0
        self._used = []
        self._replay()

    def _replay(self):
        self._names = numpy_names(lambda _: None)
        for statement in self.statements:
            exec(statement.text, self._names)

    @property
    def values(self):
        return {name: value for name, value in self._names.items() if name[0] == "v"}

    def chance(self, probability):
        return self.random.random() < probability

    def seed(self):
        return self.random.randrange(1000)

    def extent(self):
        return self.random.choice(self.extents)

    def dtype(self):
        return self.dtypes[0] if self.chance(0.6) else self.random.choice(self.dtypes)

    def shape(self, rank):
        shape = [self.extent() for _ in range(rank)]
        while math.prod(filter(None, shape)) > self.largest:
            shape[self.random.randrange(rank)] = self.random.choice(_SMALL)
        return tuple(shape)

    def require_small(self, shape):
        """Call it before NumPy is asked for a result that could be far larger than its operands."""
        if math.prod(filter(None, shape)) > self.largest or len(shape) > 5:
            raise ValueError("too large")

    def shuffled(self):
        return self.random.sample(list(self.values), len(self.values))

    def use(self, name):
        self._used.append(name)
        return name

    def evaluate(self, text):
        return eval(text, self._names)

    def _pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def _add(self, statement):
        exec(statement.text, self._names)
        self.statements.append(statement)
        return statement.name

    def _input(self, shape, dtype):
        self.require_small(shape)
        return self._add(input_statement(self._name(), self.seed(), shape, dtype))

    # Operands

    def _fitted(self, name, shape):
        """Text for `name`, or a view of it, with the given shape; or None."""
        have = self.values[name].shape
        ways = [name] * 3 if have == shape else []
        if len(have) > 1 and have[::-1] == shape:
            ways.append(f"xp.permute_dims({name}, {tuple(reversed(range(len(have))))})")
        if have != shape and math.prod(have) == math.prod(shape):
            ways.append(f"xp.reshape({name}, {shape})")
        if shape and len(have) == len(shape) and all(map(int.__ge__, have, shape)):
            starts = [self.random.randint(0, n - m) for n, m in zip(have, shape, strict=True)]
            key = ", ".join(f"{at}:{at + m}" for at, m in zip(starts, shape, strict=True))
            ways.append(f"xp.flip({name}, (0,))" if have == shape else f"{name}[{key}]")
        return self.random.choice(ways) if ways else None

    def exact_operand(self, shape, dtype):
        for name in self.shuffled() if self.chance(0.85) else ():
            same = self.values[name].dtype.name == dtype
            if (same or self.chance(0.3)) and (text := self._fitted(name, shape)):
                self.use(name)
                return text if same else f"xp.astype({text}, {dtype!r})"
        return self.use(self._input(shape, dtype))

    def tensor_operand(self, shape, dtype, may_grow=False):
        """Text for a tensor that broadcasts to `shape` or, if it `may_grow`, with it."""
        if self.chance(0.3):
            shape = shape[self.random.randint(0, len(shape)) // 2 :]
            shape = tuple(1 if self.chance(0.4) else n for n in shape)
        elif may_grow and self.chance(0.4):
            shape = tuple(self.extent() if n == 1 else n for n in shape)
            self.require_small(shape)
        return self.exact_operand(shape, dtype)

    def operand(self, shape, dtype, may_grow=False, copied=False):
        if self.chance(0.25) and dtype != "bfloat16":  # NumPy widens that for a scalar
            return "True" if dtype == "bool" else str(self.random.randint(1, 3))
        text = self.tensor_operand(shape, dtype, may_grow)
        # Neither oracle always copes with a source that overlaps its target.
        return f"own({text})" if copied else text

    # Statements

    def _define(self, text):
        value = np.asarray(self.evaluate(text))
        self.require_small(value.shape)
        name = self._name()
        self._add(Statement(f"{name} = {text}", name, value.shape, value.dtype.name))

    def _value(self, x):
        menu = expressions.DIFFERENTIABLE if self.differentiable else expressions.VALUES
        text = self._pick(menu)(self, x)
        try:
            self._define(f"own({text})")
        except InexactError:
            if self.differentiable or self.values[x].dtype != np.float32:
                raise
            self._define(f"own(({text}) % 7)")

    def _view(self, x):
        text = self._pick(expressions.VIEWS)(self, x)
        if not isinstance(self.evaluate(text), np.ndarray):
            raise TypeError("NumPy made a scalar")
        self._define(text)

    def _write(self, x):
        statement = Statement(self._pick(expressions.WRITES)(self, x))
        if not self.values[x].flags.writeable:
            raise ValueError("a broadcast is read-only")
        try:
            exec(statement.text, self._names)
            require_exact(self.values[x])
        except _REFUSED:
            self._replay()
            raise
        self.statements.append(statement)

    def _run(self, x):
        if self.captured:
            raise TypeError("nothing can be read within a capture")
        together = ", ".join(dict.fromkeys([x, *self.shuffled()[: self.random.randint(0, 2)]]))
        self._add(Statement(f"read({x})" if self.chance(0.5) else f"realize({together})"))

    def _drop(self, name):
        is_input = any(s.name == name and s.is_input for s in self.statements)
        if name in self.values and not (is_input and self.flavour == "captures"):
            self._add(Statement(f"del {name}"))

    def program(self, length):
        rng = self.random
        self._input(self.shape(rng.choice((1, 2, 2, 2, 3, 3, 4))), self.dtypes[0])
        menu = {
            self._value: 10,
            self._view: rng.choice((2, 4, 8)),
            self._write: rng.choice((0, 2, 4, 10)),
            self._run: rng.choice((0, 0.5, 2)),
        }
        dropping = rng.choice((0.05, 0.3, 0.6))
        for _ in range(20 * length):
            names, before = list(self.values), len(self.statements)
            self._used = [rng.choice(names[-2:] if self.chance(0.6) else names)]
            try:
                self._pick(menu)(self._used[0])
            except _REFUSED:
                for unused in self.statements[before:]:
                    del self._names[unused.name]
                del self.statements[before:]
                continue
            for name in self._used:
                if self.chance(dropping) and len(self.values) > 2:
                    self._drop(name)
            if not (length := length - 1):
                break
        names = self.shuffled()
        latest = list(self.values)[-1]
        results = dict.fromkeys([*names[: rng.randint(1, 5)], latest])
        for name in names if self.chance(0.6) else ():
            if name not in results:
                self._drop(name)
        return Program(self.flavour, tuple(self.statements), tuple(results), self.chance(0.7))


def generate(seed, flavour="values", length=12, dtypes=DTYPES):
    """The program of a seed, with at most `length` operations."""
    rng = random.Random(seed)
    while True:
        with np.errstate(all="ignore"):
            program = _Generator(rng, flavour, dtypes).program(rng.randint(2, length))
        try:
            if flavour != "values":
                expectations(program.source())
            return program
        except InvalidProgramError:
            continue
