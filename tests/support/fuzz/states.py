"""Kinds of state that a captured function can depend on, as templates of source.

`$s` is the state's variable, `$S` a name for its class or helper, and `$n` a small number. Each
change keeps every read valid. Many leave the state as it is the second time, which allows replays.
"""

import textwrap
from typing import NamedTuple


class State(NamedTuple):
    setup: list[str]
    #: Expressions for a number. Some, such as a draw, change the state too.
    reads: list[str]
    changes: list[str]
    #: Whether the reads give tensors, of shape () or (3,).
    is_tensor: bool


def _state(setup, reads, changes, is_tensor=False):
    """Reads and changes are separated by `|` with a space on each side."""
    lines = textwrap.dedent(setup).strip().splitlines()
    return State(lines, reads.split(" | "), changes.split(" | "), is_tensor)


_ATTRIBUTE = "$s.a = $n | $s.a += 1 | $s.a = float($n) | setattr($s, 'a', $n)"
_IN_DICT = "$s['a'] = $n | $s['a'] += 1 | $s.update(b=$n) | $s.pop('b', 0) | $s.setdefault('b', $n)"
_OF_DICT = "$s['a'] | $s.get('b', 0) | len($s) | sum($s.values()) | ('b' in $s) | [*$s.values()][0]"
_IN_LIST = "$s[0] = $n | $s[-1] += 1 | $s.append($n) | $s.reverse() | $s.sort() | del $s[2:]"
_OF_LIST = "$s[0] | $s[-1] | len($s) | sum($s) | max(item for item in $s) | $s.count(1)"

VARIABLES = [
    _state("$s = $n", "$s", "$s = $n | $s += 1 | $s = float($n) | $s = $s == 0 | $s = -$s"),
    _state("$s = 0.5", "$s", "$s = $n / 2 | $s += 1.0 | $s = np.float32($n)"),
    _state("$s = 'ab'", "len($s) | ($s == 'ab')", "$s = 'a' * $n | $s += 'b' | $s = 'ab'"),
    _state("$s = (1, [2])", "$s[0] | $s[1][0]", "$s = ($n, $s[1]) | $s[1][0] = $n"),
    _state("$s = abs", "$s(-2)", "$s = operator.neg | $s = abs | $s = lambda a: $n"),
    _state(
        """
        def $S(a):
            def put(b):
                nonlocal a
                a = b
            return (lambda: a), put
        $s = $S($n)
        """,
        "$s[0]() | $s[0].__closure__[0].cell_contents",
        "$s[1]($n) | $s[1]($s[0]() + 1) | $s = $S($n)",
    ),
    _state(
        "def $s(a=1, *, b=2, c=[3]): return a + b + c[0]",
        "$s() | $s(b=0) | $s.__defaults__[0]",
        "$s.__defaults__ = ($n,) | $s.__kwdefaults__['b'] = $n | $s.__kwdefaults__['c'][0] += 1",
    ),
    _state(
        "$s = 0.0",
        "int(np.signbit($s)) | isinstance($s, float) | len(str($s))",
        "$s = -0.0 | $s = 0.0 | $s = 0 | $s = False",
    ),
    _state(
        "$S = enum.Enum('$S', 'a b'); $s = $S.a; $sx = fractions.Fraction(1, 2)",
        "$s.value | ($s is $S.b) | float($sx)",
        "$s = $S.a | $s = $S.b | $sx += 1 | $sx = fractions.Fraction($n)",
    ),
    _state(
        "$s = functools.partial(lambda a, b: a + b[0], a=1, b=[1])",
        "$s() | $s.keywords['a']",
        "$s.keywords['a'] = $n | $s.keywords['b'][0] += 1",
    ),
    _state("def $s(): return $s.a\n$s.a = 1", "$s() | $s.a", _ATTRIBUTE),
    _state(
        "$s = contextvars.ContextVar('v', default=1)",
        "$s.get()",
        "$s.set($n) | $s.set($s.get() + 1)",
    ),
]

OBJECTS = [
    _state(
        "$s = types.SimpleNamespace(a=1)",
        "$s.a | getattr($s, 'b', 0) | len(vars($s))",
        f"{_ATTRIBUTE} | $s.b = $n | vars($s).pop('b', 0) | $s = types.SimpleNamespace(a=$n)",
    ),
    _state("$s = threading.local(); $s.a = 1", "$s.a", _ATTRIBUTE),
    _state("$s = ValueError(1); $s.a = 1", "$s.a | $s.args[0]", f"{_ATTRIBUTE} | $s.args = ($n,)"),
    _state(
        """
        class $S: a = 1
        $s = $S(); $sx = weakref.ref($s); $sy = weakref.WeakKeyDictionary({$s: 1})
        """,
        "getattr($sx(), 'a', 0) | $sy.get($s, 0) | len($S.__name__) | $S.__dict__['a']",
        f"{_ATTRIBUTE} | $sy[$s] = $n | $S.a = $n | $S.__name__ = 'a' * $n | $s = $S()",
    ),
    _state(
        """
        class $Sx(type): b = 1
        class $Sy:
            kept = 1
            def __get__(self, instance, owner): return self.kept
            def __set__(self, instance, value): self.kept = value
        class $S(metaclass=$Sx): a = $Sy()
        $s = $S()
        """,
        "$s.a | $S.a | $S.b",
        f"{_ATTRIBUTE} | $Sx.b = $n | $S.b = $n | $Sy.kept = $n | $S.a = $n",
    ),
    _state("$s = types.ModuleType('m'); $s.a = 1", "$s.a | vars($s)['a']", _ATTRIBUTE),
    _state(
        """
        class $S:
            a = b = 1
            def get(self): return self.a + self.b
            def put(self, a): self.a = a
            @property
            def twice(self): return 2 * self.a
            @classmethod
            def shared(cls): return cls.b
        class $Sx($S): pass
        $s = $Sx()
        """,
        "$s.a | $s.get() | $s.twice | $s.shared() | type($s).b | hasattr($s, 'c') | "
        "operator.attrgetter('a')($s) | int('{0.b:.0f}'.format($s)) | (type($s) is $S)",
        f"{_ATTRIBUTE} | $S.a = $n | $Sx.b = $n | $S.b += 1 | $s.put($n) | $s.c = 1 | $s = $S() | "
        "$s.__dict__.clear() | $s.__dict__ = {'b': $n} | $s.__class__ = $S | $s.get = lambda: $n | "
        "$Sx.get = lambda self: $n | $S.twice = property(lambda self: $n) | $S.c = 1",
    ),
    _state(
        """
        class $S:
            __slots__ = ("a", "b")
            def get(self): return self.a
        $s = $S(); $s.a = 1
        """,
        "$s.a | $s.get() | getattr($s, 'b', 0)",
        f"{_ATTRIBUTE} | $s.b = $n | $s.b = 0; del $s.b",
    ),
    _state(
        """
        @dataclasses.dataclass
        class $S:
            a: int = 1
            b: list = dataclasses.field(default_factory=list)
        $s = $S()
        """,
        "$s.a | len($s.b) | ($s == $S()) | dataclasses.replace($s).a | dataclasses.astuple($s)[0]",
        f"{_ATTRIBUTE} | $s.b.append(0) | $s.b.clear() | $s = $S($n)",
    ),
    _state(
        """
        class $S:
            def __init__(self): self.a, self.table = 1, {"b": 2}
            def __getattr__(self, name): return self.table.get(name, 0)
            def __getitem__(self, key): return self.a + key
            def __call__(self): return self.a
            def __bool__(self): return self.a > 1
            def __radd__(self, other): return other + self.a
            def __iter__(self): yield self.a
            def __enter__(self): self.a += 1
            def __exit__(self, *error): self.a -= 1
        $s = $S()
        """,
        "$s.b | $s[1] | $s() | bool($s) | (1 + $s) | sum($s)",
        f"{_ATTRIBUTE} | $s.table['b'] = $n | $s.b = $n | with $s: pass | "
        "$S.__call__ = lambda self: $n | $S.__add__ = $S.__radd__ = lambda self, other: $n",
    ),
    _state(
        """
        class $S:
            a = 1
            def get(self, b=0): return self.a + b
        $sx = $S()
        $s = $sx.get
        """,
        "$s()",
        "$sx.a = $n | $sx.a += 1 | $S.a = $n | $s = $S().get | $s = functools.partial($sx.get, $n)",
    ),
    _state(
        """
        class $S:
            a = 1
            @functools.cached_property
            def b(self): return self.a
        $s = $S()
        """,
        "$s.b",
        f"{_ATTRIBUTE} | vars($s).pop('b', 0) | $s.a = $n; vars($s).pop('b', 0)",
    ),
    _state(
        "$sx = [1]\n$s = functools.lru_cache(lambda: $sx[0])",
        "$s()",
        "$sx[0] += 1 | $s.cache_clear() | $sx[0] = $n; $s.cache_clear()",
    ),
]

CONTAINERS = [
    _state("$s = {'a': 1}", _OF_DICT, f"{_IN_DICT} | $s['a'] = $s.pop('a')"),
    _state("$s = collections.OrderedDict(a=1, c=2)", _OF_DICT, f"{_IN_DICT} | $s.move_to_end('a')"),
    _state("$s = collections.defaultdict(int)", f"{_OF_DICT} | $s['c']", _IN_DICT),
    _state("$s = collections.Counter(a=1)", f"{_OF_DICT} | $s.total()", _IN_DICT),
    _state("$s = collections.ChainMap({}, {'a': 1})", _OF_DICT, _IN_DICT),
    _state(
        """
        class $S(dict):
            __getattr__ = dict.__getitem__
            def __missing__(self, key): return len(self)
        $s = $S(a=1)
        """,
        f"{_OF_DICT} | $s.a | $s['c']",
        _IN_DICT,
    ),
    _state("$sx = {'a': 1}; $s = $sx.values()", "sum($s) | len($s)", _IN_DICT.replace("$s", "$sx")),
    _state("$s = [1, 2]", _OF_LIST, f"{_IN_LIST} | $s += [$n] | $s = [$n, 1]"),
    _state(
        "class $S(list): a = 1\n$s = $S([1, 2])", f"{_OF_LIST} | $s.a", f"{_IN_LIST} | $s.a = $n"
    ),
    _state("$s = [1, 2]; $sx = $s.__getitem__", "$sx(0) | $sx(-1)", _IN_LIST),
    _state("$s = {1}", "len($s) | sum($s) | (2 in $s)", "$s.add($n) | $s.discard($n) | $s ^= {2}"),
    _state(
        "$s = collections.deque([1, 2], 3)",
        _OF_LIST,
        "$s.append($n) | $s.appendleft($n) | $s.rotate() | $s[0] = $n",
    ),
    _state("$s = array.array('i', [1, 2])", _OF_LIST, "$s[0] = $n | $s.append($n)"),
    _state("$sx = bytearray(2); $s = memoryview($sx)", "$s[0]", "$s[0] = $n | $sx[0] += 1"),
    _state("$s = bytearray(2)", "$s[0] | sum($s)", "$s[0] = $n | $s[1] += 1 | $s.append($n)"),
    _state(
        "$s = np.arange(3, dtype='float32'); $sx = $s[1:]",
        "$s[1] | $s.sum() | $sx[0].item() | float(np.max($sx))",
        "$s[1] = $n | $s += 1 | $sx.fill($n) | np.negative($s, out=$s) | $s = $s[::-1]",
    ),
]

STREAMS = [
    _state(
        "$s = itertools.count()", "next($s) | next($s) // 4", "next($s) | $s = itertools.count()"
    ),
    _state("$s = itertools.cycle([1] * 6 + [2])", "next($s)", "next($s)"),
    _state("$s = iter([1] * 7 + [2, 3])", "next($s, 0)", "next($s, 0) | $s = iter([$n] * 5)"),
    _state("$s = (i // 6 for i in range(999))", "next($s) | $s.send(None)", "next($s)"),
    _state("$s = random.Random($n)", "($s.random() < 0.8) | $s.randrange(2)", "$s.seed($n)"),
    _state("$s = None", "(random.random() < 0.8) | np.random.randint(2)", "random.seed($n)"),
    _state("$s = np.random.default_rng($n)", "($s.random() < 0.8)", "$s.random()"),
]

_WRITES = (
    "$s.add_($n) | $s[0].add_(1) | $s[1:] = $n | $s.detach()[:2].mul_(-1) | "
    "$s.copy_(x) | $s.data += x | $s -= 1 | $s = $s + 1 | $s = data($n, (3,))"
)
_MODEL = "$s = nn.Linear(3, 3); $s.load_state_dict({'weight': data($n, (3, 3)), 'bias': x * 0})"
_TRAINS = "(($s.weight * x).sum() + $s.bias.sum()).backward()"

TENSORS = [
    _state("$s = data($n, (3,))", "$s | $s.sum() | $s[1:].sum()", _WRITES, True),
    _state(
        "$sx = data($n, (2, 3)); $s = $sx[1]; $sy = $sx.detach()",
        "$s | $sx[0] | $sy[1] | $sx.T[:, 1] | $sy.data[0]",
        f"{_WRITES} | $sx += 1 | $sy[1] = x | $s.data = $sx[0] | $sy.data = $sx.data | "
        "$sx.data = $sx * 1 | $s = $sy[0] | $s = x",
        True,
    ),
    _state(
        "$s = nn.Parameter(data($n, (3,))); $sx = data(7, (3,))",
        "$s.data | $s.detach() | $sx | ($s * 1 if $s.grad is None else $s.grad).detach()",
        "$s.data, $sx.data = $sx.data, $s.data | $s.data = $sx | $s.data.add_(x) | "
        "$s.grad = None | $s.grad = $sx | $s.requires_grad_($n > 1) | $s.grad = x * 1 | "
        "$s.requires_grad and ($s * x).sum().backward() | $s.data = $s.data + 1 | $sx += $s.data",
        True,
    ),
    _state(
        "$s = {'a': data($n, (3,))}; $sx = [$s['a']]",
        "$s['a'] | $sx[-1] | sum($sx)",
        "$s['a'] += x | $s['a'] = $s['a'] + 1 | $sx.append(x * 1) | $sx[0] = x | del $sx[1:]",
        True,
    ),
    _state(
        "$s = np.arange(3, dtype='float32')",
        "lm.asarray($s) | (x + $s)",
        "$s[1] = $n | $s += 1 | $s += x",
        True,
    ),
    _state(
        "$s = nn.Dropout(0.5)",
        "$s(x) | lm.floor(lm.random.uniform(0, 4, (3,)))",
        "$s.train($n > 1) | $s.p = ($n % 2) / 2 | lm.random.seed($n) | lm.random.uniform(0, 1, ())",
        True,
    ),
    _state(
        """
        class $S(nn.Module):
            a = 1
            def __init__(self):
                super().__init__()
                self.register_buffer("b", data($n, (3,)))
                self.layers = nn.ModuleList([nn.ReLU()])
            def forward(self, x):
                for layer in self.layers: x = layer(x)
                return x * self.a + self.b * self.training
        $s = $S()
        """,
        "$s(x) | $s.b | sum($s.buffers())",
        f"{_ATTRIBUTE} | $S.a = $n | $s.train($n > 1) | $s.b += x | $s.b = $s.b + 1 | "
        "$s.layers[0] = nn.Identity() | $s.layers.append(nn.ReLU()) | $s.forward = lambda x: -x | "
        "$s.register_buffer('c', x * 1) | $s.register_forward_hook(lambda *parts: parts[2] + 1)",
        True,
    ),
    _state(
        f"{_MODEL}\n$sx = $s.state_dict(); $sy = {{key: t * 1 for key, t in $sx.items()}}",
        "$s(x).detach() | $sx['bias'] | $s.state_dict()['weight'][0] | $sy['bias'] | $s.bias.data",
        "$s.load_state_dict($sy) | $s.load_state_dict($sy, assign=True) | $sx['bias'].add_(1) | "
        "$sy['bias'] += $s.state_dict()['bias'] | $s.bias = nn.Parameter(data($n, (3,))) | "
        f"$s.bias.data = $s.weight.data[0] | $sx = $s.state_dict() | {_MODEL}",
        True,
    ),
    _state(
        f"""
        {_MODEL}
        $sx = lm.optim.SGD($s.parameters(), lr=1.0, momentum=$n % 2)
        $sy = lm.optim.lr_scheduler.LambdaLR($sx, lambda epoch: epoch // 3 % 2 + 1)
        """,
        "$s(x).detach() | $s.bias.data | $s.weight.data[0] * $sx.param_groups[0]['lr']",
        f"$sx.zero_grad(); {_TRAINS}; $sx.step() | {_TRAINS}; $sx.step(); $sx.zero_grad() | "
        f"$sx.zero_grad(); {_TRAINS}; $sx.step(); $sy.step() | {_TRAINS} | $sx.step() | "
        "$sx.zero_grad() | $s.zero_grad(False) | $sy.step() | $sx.param_groups[0]['lr'] = $n / 2 | "
        f"$sx.load_state_dict($sx.state_dict()) | $sx = lm.optim.SGD($s.parameters(), $n) | "
        f"{_MODEL}",
        True,
    ),
]

#: Each kind, and how often it is drawn. Streams rule replays out, so they are rare.
KINDS = [
    *((state, 2) for state in (*VARIABLES, *CONTAINERS)),
    *((state, 3) for state in OBJECTS),
    *((state, 0.7) for state in STREAMS),
    *((state, 7) for state in TENSORS),
]
