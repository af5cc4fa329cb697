"""What a random program can say. Each function proposes text about the variable `x`.

A proposal need not be valid: the generator tries it under NumPy and drops what fails there.
"""

import numpy as np

_COMPARISONS = ("<", "<=", ">", "==", "!=")


def _is_float(array):
    return "float" in array.dtype.name


def _axis(g, x):
    return g.random.randrange(g.values[x].ndim)


def _axes(g, x):
    rank = g.values[x].ndim
    return tuple(sorted(g.random.sample(range(rank), g.random.randint(1, rank))))


def _slice(g, extent):
    steps = (1, 1, 1, 2, 3) if g.differentiable else (1, 1, 1, 1, 2, 3, -1, -2)
    step = g.random.choice(steps)
    if g.chance(0.3):
        return f"::{step}" if step != 1 else ":"
    start, stop = sorted(g.random.randint(0, extent) for _ in range(2))
    if g.chance(0.9):
        start, stop = max(0, min(start, stop - 1)), max(stop, 1)
    if extent % 4 == 0 and g.chance(0.6):  # aligned runs take the vector paths
        start, stop = start // 8 * 8, -(-stop // 4) * 4
    return f"{start}:{stop}:{step}" if step > 0 else f"{stop}:{start or ''}:{step}"


def basic_key(g, x):
    parts = []
    for extent in g.values[x].shape:
        if g.chance(0.08):
            parts.append("None")
        whole = extent == 0 or g.chance(0.75)
        parts.append(_slice(g, extent) if whole else str(g.random.randrange(-extent, extent)))
    return ", ".join([*parts, "..."])


def _index(g, shape, extent):
    dtype = g.random.choice(("int32", "int32", "int64"))
    if g.chance(0.3) and not g.differentiable:
        for name in g.shuffled():
            if g.values[name].shape == shape and g.values[name].dtype.name in ("int32", "int64"):
                return f"{g.use(name)} % {extent}"
    return f"data({g.seed()}, {shape}, {dtype!r}, {-extent}, {extent})"


def advanced_key(g, x, writing=False):
    shape = g.values[x].shape
    axis = _axis(g, x)
    if not g.captured and g.chance(0.2):  # a mask's count has to be read
        mask = f"data({g.seed()}, {shape[axis : axis + g.random.randint(1, 2)]}, 'bool')"
        return ", ".join([":"] * axis + [mask])
    parts = [_slice(g, extent) if g.chance(0.3) else ":" for extent in shape]
    if writing and g.differentiable:  # PyTorch gives a gradient to duplicates that lose
        parts[axis] = str(g.random.sample(range(shape[axis]), min(shape[axis], 3)))
        return ", ".join(parts)
    common = g.shape(g.random.choice((1, 1, 2)))
    g.require_small(shape[:axis] + common + shape[axis + 1 :])
    for at in {axis, _axis(g, x)} if g.chance(0.4) else (axis,):
        parts[at] = _index(g, common if at == axis else common[-1:], shape[at])
    return ", ".join(parts)


# Views, which share writes with `x`


def sliced(g, x):
    return f"{x}[{basic_key(g, x)}]"


def permuted(g, x):
    rank = g.values[x].ndim
    return f"xp.permute_dims({x}, {tuple(g.random.sample(range(rank), rank))})"


def reshaped(g, x):
    left, shape = g.values[x].size, []
    for _ in range(g.random.randint(0, 3)):
        divisors = [n for n in (1, 2, 3, 4, 5, 7, 8, 16, *g.extents) if n and left % n == 0]
        shape.append(g.random.choice(divisors))
        left //= shape[-1]
    shape.insert(g.random.randint(0, len(shape)), left)
    return f"xp.reshape({x}, {tuple(shape)})"


def flipped(g, x):
    text = f"xp.flip({x}, {_axes(g, x)})"
    return f"own(xp.copy({text}))" if g.differentiable else text  # PyTorch's flip copies


def broadcast(g, x):
    shape = tuple(g.extent() if n == 1 else n for n in g.values[x].shape)
    return f"xp.broadcast_to({x}, {g.shape(g.random.randint(0, 1)) + shape})"


VIEWS = {sliced: 6, permuted: 4, reshaped: 4, flipped: 1, broadcast: 1}


# New values


def operator_for(g, array):
    if array.dtype == bool:
        return g.random.choice("&|^")
    others = () if _is_float(array) else ("//", "%", "&", "|", "^")
    return g.random.choice(("+", "+", "+", "-", "-", "*", "*", *others))


def binary(g, x):
    array = g.values[x]
    other = g.operand(array.shape, array.dtype.name, may_grow=True)
    left, right = (x, other) if g.chance(0.7) else (other, x)
    return f"{left} {operator_for(g, array)} {right}"


def extremum(g, x):
    array = g.values[x]
    other = g.tensor_operand(array.shape, array.dtype.name, may_grow=True)
    return f"xp.{g.random.choice(('maximum', 'minimum'))}({x}, {other})"


def promoted(g, x):
    """An operation on two dtypes, where lazyml's rule is NumPy's."""
    array, dtype = g.values[x], g.dtype()
    names = (dtype, array.dtype.name)
    if "bfloat16" in names or (np.result_type(*names) == np.float64 and "float64" not in names):
        raise TypeError("lazyml does not widen to float64")
    return f"{x} + {g.tensor_operand(array.shape, dtype)}"


def unary(g, x):
    if g.values[x].dtype == bool:  # NumPy squares these as int8, and the Array API not at all
        return f"~{x}"
    return g.random.choice((f"-{x}", f"xp.abs({x})", f"xp.square({x})", f"xp.copy({x})"))


def compared(g, x):
    array = g.values[x]
    return f"{x} {g.random.choice(_COMPARISONS)} {g.operand(array.shape, array.dtype.name)}"


def selected(g, x):
    array = g.values[x]
    other = g.tensor_operand(array.shape, array.dtype.name)
    condition = g.tensor_operand(array.shape, "bool") if g.chance(0.5) else f"{x} > {other}"
    return f"xp.where({condition}, {x}, {other})"


def converted(g, x):
    return f"xp.astype({x}, {g.dtype()!r})"


def approximate(g, x):
    """Costly functions, and chains of reductions over the same rows, rounded to whole numbers."""
    if g.values[x].dtype != np.float32 or not g.values[x].size:
        raise TypeError("only float32 is accurate enough, and nothing has no mean")
    rows = f"axis={_axes(g, x)}, keepdims=True"
    shifted = f"xp.exp({x} - xp.max({x}, {rows}))"
    inner = g.random.choice(
        (
            f"xp.tanh({x} / 3)",
            f"xp.sin({x}) * xp.cos({x})",
            f"xp.log(xp.abs({x}) + 1)",
            f"{shifted} / xp.sum({shifted}, {rows})",
            f"({x} - xp.mean({x}, {rows})) / xp.sqrt(xp.var({x}, {rows}) + 1)",
            f"xp.mean({x}, {rows})",
        )
    )
    return f"xp.round(({inner}) * 9.1)"


def reduced(g, x):
    names = ("sum", "sum", "sum", "max", "min")
    if not g.differentiable:
        names += ("sum", "max", "prod", "any", "all", "argmax", "argmin")
    name = g.random.choice(names)
    axis = None if g.chance(0.15) else _axis(g, x) if name.startswith("arg") else _axes(g, x)
    return f"xp.{name}({x}, axis={axis}, keepdims={g.chance(0.5)})"


def centred(g, x):
    """A reduction that is broadcast back, along its own rows or across them."""
    array, name = g.values[x], g.random.choice(("sum", "max", "min"))
    total = f"xp.{name}({x}, axis={_axes(g, x)}, keepdims={g.chance(0.8)})"
    g.require_small(np.broadcast_shapes(array.shape, g.evaluate(total).shape))
    if name == "sum" and not _is_float(array):
        total = f"xp.astype({total}, {array.dtype.name!r})"
    return f"{g.tensor_operand(array.shape, array.dtype.name)} - {total}"


def scanned(g, x):
    name = "cumsum" if g.differentiable or g.chance(0.85) else "cumprod"
    return f"xp.{name}({x}, axis={_axis(g, x)})"


def product(g, x):
    array = g.values[x]
    dtype, batch = array.dtype.name, array.shape[:-2] if g.chance(0.5) else ()
    extent = g.extent()
    if g.chance(0.5):
        g.require_small((*array.shape[:-1], extent))
        shape = (*batch, array.shape[-1], extent) if g.chance(0.85) else array.shape[-1:]
        return f"xp.matmul({x}, {g.exact_operand(shape, dtype)})"
    depth = array.shape[-2 if array.ndim > 1 else 0]
    g.require_small((*array.shape[:-2], extent, array.shape[-1]))
    return f"xp.matmul({g.exact_operand((*batch, extent, depth), dtype)}, {x})"


def joined(g, x):
    array, axis, stacking = g.values[x], _axis(g, x), g.chance(0.3)
    pieces = [x]
    for _ in range(g.random.choice((1, 1, 2, 3, 8))):
        shape = list(array.shape)
        if not stacking and g.chance(0.5):
            shape[axis] = g.extent()
        pieces.append(g.exact_operand(tuple(shape), array.dtype.name))
    g.random.shuffle(pieces)
    return f"xp.{'stack' if stacking else 'concat'}([{', '.join(pieces)}], axis={axis})"


def padded(g, x):
    widths = [tuple(g.random.choices((0, 0, 1, 2, 4), k=2)) for _ in g.values[x].shape]
    g.require_small([n + sum(pair) for n, pair in zip(g.values[x].shape, widths, strict=True)])
    if not g.differentiable and g.chance(0.25):
        return f"xp.pad({x}, {widths}, {g.random.choice(('edge', 'reflect', 'wrap'))!r})"
    return f"xp.pad({x}, {widths}, constant_values={g.random.choice((0, 0, 1))})"


def gathered(g, x):
    return f"{x}[{advanced_key(g, x)}]"


def taken(g, x):
    shape, axis = list(g.values[x].shape), _axis(g, x)
    extent, shape[axis] = shape[axis], g.extent()
    g.require_small(shape)
    if g.chance(0.5):
        return f"xp.take({x}, {_index(g, (shape[axis],), extent)}, axis={axis})"
    return f"xp.take_along_axis({x}, {_index(g, tuple(shape), extent)}, axis={axis})"


def ordered(g, x):
    if g.chance(0.5):
        return f"xp.sort({x}, axis={_axis(g, x)})"
    return f"xp.argsort({x}, axis={_axis(g, x)}, stable=True)"


def rearranged(g, x):
    axis, count = _axis(g, x), g.random.randint(1, 3)
    ways = [f"xp.roll({x}, {count}, axis={axis})", f"xp.repeat({x}, {count}, axis={axis})"]
    ways += [f"xp.tile({x}, (1, {count}))"]
    if g.values[x].ndim > 1:
        ways += [f"xp.tril({x}, k={count - 2})", f"xp.triu({x}, k={count - 2})"]
    return g.random.choice(ways)


def hosted(g, x):
    """Large float64 or int64 host data, as an argument or as an operand."""
    array = g.values[x]
    real = g.has_doubles and (_is_float(array) or g.chance(0.4))
    if not real and (_is_float(array) or array.dtype == np.uint64):
        raise TypeError("NumPy would widen to float64")
    shape = array.shape[g.random.randint(0, array.ndim) // 2 :]
    host = f"wide({g.seed()}, {shape}, {'float64' if real else 'int64'!r})"
    ways = (
        f"xp.asarray({host})",
        f"xp.asarray([{host}, {host}])",
        f"xp.astype({host}, {'float64' if real else 'int64'!r})",
        f"{x} {g.random.choice('+-*')} {host}",
        f"{host} {g.random.choice('+-*')} {x}",
        f"{x} + {host} {g.random.choice(_COMPARISONS)} {host}",
        f"xp.where({x} > 0, {x}, {host})",
        f"xp.maximum({host}, {x})",
        f"xp.concat([xp.reshape({x}, (-1,)), xp.reshape({host}, (-1,))])",
    )
    return g.random.choice(ways)


def precise(g, x):
    """Fractions and huge numbers, of which the leading 40 bits are kept as a whole number."""
    if not g.has_doubles:
        raise TypeError("it needs float64")
    shape, seed = g.values[x].shape[-1:], g.seed()
    if g.chance(0.2):
        return f"xp.floor(xp.asarray(fine({seed}, {shape}, 1e39)) * 2.0**-90)"
    other = f"fine({seed}, {shape})"
    if g.chance(0.6) and 0 not in shape:  # these have no dtype, and are exact beside float64
        x = f"xp.astype({x}, 'float64')"
        other = g.random.choice((f"{other}.tolist()", "0.1", "np.float64(0.7)"))
    ways = (f"{x} + {other}", f"xp.where({x} > 0, {other}, {x})", f"xp.minimum({x}, {other})")
    return f"xp.floor(({g.random.choice(ways)}) * 2.0**40)"


def positional(g, x):
    """Arithmetic on positions, on either side of what 32 bits hold."""
    array = g.values[x]
    starts = [f"xp.arange({array.shape[-1]})", f"xp.argmax({x}, axis=-1, keepdims=True)"]
    text = g.random.choice([*starts, f"xp.sum({x} > 0, axis=0)", f"({x} > 0) * 1"])
    for _ in range(g.random.randint(1, 4)):
        number = g.random.choice((1, 3, -7, 32767, -32768, 70000, 2**31 - 1, -(2**31), 2**40))
        operator = g.random.choice(("+", "-", "*", "*", "//", "%", "&", "|", "^"))
        left, right = (text, number) if g.chance(0.8) else (number, text)
        text = f"({left} {operator} {right})"
    return text


def stored(g, x):
    return f"xp.contiguous({x})"


DIFFERENTIABLE = {
    binary: 12,
    extremum: 1,
    unary: 2,
    selected: 2,
    reduced: 6,
    centred: 3,
    scanned: 1,
    product: 4,
    joined: 2,
    padded: 2,
    gathered: 2,
    taken: 1,
    stored: 1,
}
VALUES = {
    **DIFFERENTIABLE,
    promoted: 1,
    compared: 1,
    converted: 2,
    approximate: 4,
    ordered: 0.5,
    rearranged: 1.5,
    hosted: 2.5,
    precise: 1,
    positional: 1.5,
}


# Writes


def _assigned(g, x, key):
    target = g.evaluate(f"{x}[{key}]")
    return f"{x}[{key}] = {g.operand(target.shape, target.dtype.name, copied=True)}"


def assign_slice(g, x):
    return _assigned(g, x, basic_key(g, x))


def assign_indexed(g, x):
    return _assigned(g, x, advanced_key(g, x, writing=True))


def assign_masked(g, x):
    return f"{x}[{x} > {g.random.randint(0, 2)}] = {g.random.randint(0, 1)}"


def update(g, x):
    target = g.random.choice((x, x, f"{x}[{basic_key(g, x)}]"))
    if g.chance(0.1):
        target = f"{x}[{advanced_key(g, x, writing=True)}]"
    array = g.evaluate(target)
    operand = g.operand(array.shape, array.dtype.name, copied=True)
    return f"{target} {operator_for(g, array)}= {operand}"


WRITES = {assign_slice: 5, assign_indexed: 2, assign_masked: 1, update: 7}
