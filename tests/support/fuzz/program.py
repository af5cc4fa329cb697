"""A program is Python text over a few names, which each library binds in its own way.

xp                   the library
data(seed, shape, dtype, low, high)     a new tensor of whole numbers
wide(seed, shape, dtype), fine(seed, shape, scale)      NumPy arrays that 32 bits do not hold
own(x)               x, which NumPy copies: lazyml's results are row-major and never scalars
read(x), realize(*xs), capture(f), leaf(x), gradients(loss, *leaves), compare(gradients)
"""

from typing import NamedTuple

FLAVOURS = ("values", "gradients", "captures", "steps")
#: What a loss applies to each result, so that its gradient depends on the values.
_SMOOTH = (
    "xp.sin({0})",
    "xp.square({0} / 8)",
    "xp.tanh({0} / 4)",
    "{0} / (xp.square({0}) + 1)",
    "xp.log(xp.square({0}) + 1)",
    "xp.sqrt(xp.square({0}) + 1)",
    "xp.exp(-xp.square({0} / 4))",
)


class Statement(NamedTuple):
    text: str
    #: The variable that it defines, if any.
    name: str | None = None
    shape: tuple = ()
    dtype: str = ""
    is_input: bool = False


def input_statement(name, seed, shape, dtype):
    return Statement(f"{name} = data({seed}, {shape}, {dtype!r})", name, shape, dtype, True)


class Program(NamedTuple):
    flavour: str
    statements: tuple[Statement, ...]
    #: The variables that are compared at the end, if they are still defined.
    results: tuple[str, ...]
    #: Whether those are realised by one plan, or read one by one.
    together: bool

    def source(self):
        defined = {statement.name: statement for statement in self.statements}
        results = [defined[name] for name in self.results if name in defined]
        return "\n".join(getattr(self, f"_{self.flavour}")(results)) + "\n"

    def _values(self, results):
        yield from (statement.text for statement in self.statements)
        if self.together and len(results) > 1:
            yield f"realize({', '.join(result.name for result in results)})"
        yield from (f"read({result.name})" for result in results)

    def _differentiate(self, results, statements):
        """Lines that leave the gradients of a loss, for the float32 inputs, in `found`."""
        leaves = []
        for statement in self.statements:
            if statement in statements:
                yield statement.text
            if statement.is_input and statement.dtype == "float32":
                name = statement.name
                leaves.append(f"d{name}")
                yield f"d{name} = leaf({name}); {name} = d{name} * 1"
        terms = []
        for result in (result for result in results if result.dtype == "float32"):
            number = int(result.name[1:])
            weights = f"data({number}, {result.shape}, 'float32')"
            terms.append(
                f"xp.sum({_SMOOTH[number % len(_SMOOTH)].format(result.name)} * {weights})"
            )
        loss = " + ".join(terms)
        yield (
            f"found = gradients({loss}, {', '.join(leaves)})" if terms and leaves else "found = []"
        )

    def _gradients(self, results):
        yield from self._differentiate(results, self.statements)
        yield "compare(found)"

    def _steps(self, results):
        """The gradients again, from a captured function that gets new inputs at each call."""
        inputs = [statement for statement in self.statements if statement.is_input]
        body = [statement for statement in self.statements if not statement.is_input]
        yield "@capture"
        yield f"def step({', '.join(statement.name for statement in inputs)}):"
        yield from (f"    {line}" for line in self._differentiate(results, body))
        yield "    return found"
        yield f"for n in range(4): compare(step({_new_data(inputs)}))"

    def _captures(self, results):
        """Inputs outlive a call, so what it writes to them is state. Half of them are arguments."""
        inputs = [statement for statement in self.statements if statement.is_input]
        names = [statement.name for statement in inputs]
        arguments = ", ".join(names[::2])
        returned = (
            f"own({result.name} * k)" if result.dtype == "float32" else f"xp.copy({result.name})"
            for result in results
        )
        yield from (statement.text for statement in inputs)
        yield "@capture"
        yield f"def step(k, {arguments}):"
        if names[1::2]:
            yield f"    global {', '.join(names[1::2])}"
        yield from (f"    {s.text}" for s in self.statements if not s.is_input)
        yield f"    return [{', '.join(returned)}]"
        yield f"calls = [step(k, {arguments}) for k in (1.0, 1.0, 1.0, 2.0)]"
        yield f"calls += [step(-1.0, {_new_data(inputs[::2])}) for n in range(1)]"
        yield "for outputs in calls: [read(output) for output in outputs]"
        yield from (f"read({name})" for name in names)


def _new_data(inputs):
    """Arguments like `inputs`, with values that depend on `n`."""
    return ", ".join(f"data({s.name[1:]} + 50 * n, {s.shape}, {s.dtype!r})" for s in inputs)
