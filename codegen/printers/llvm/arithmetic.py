"""The operations that touch no memory, as LLVM instructions. None has a fast-math flag."""

from __future__ import annotations

import operator
from collections.abc import Callable

from lazyml.codegen.kernel_ir.operations import COMPARISONS, SHIFTS, Basic, Math, Operator
from lazyml.codegen.kernel_ir.program import Instruction
from lazyml.codegen.printers.llvm.function import Register, integers
from lazyml.codegen.printers.llvm.lanes import (
    Form,
    Lanes,
    Sum,
    as_form,
    element_type,
    literal,
    paired,
    varies,
)
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType

#: The opcodes for floats, for signed integers and for the rest, and the meaning on uint32s.
_OPERATORS: dict[Operator, tuple[str, str, str, Callable[[int, int], int]]] = {
    Operator.ADD: ("fadd", "add", "add", operator.add),
    Operator.SUBTRACT: ("fsub", "sub", "sub", operator.sub),
    Operator.MULTIPLY: ("fmul", "mul", "mul", operator.mul),
    Operator.DIVIDE: ("fdiv", "udiv", "udiv", lambda a, b: a // max(b, 1)),
    Operator.REMAINDER: ("", "urem", "urem", lambda a, b: a % max(b, 1)),
    Operator.AND: ("", "and", "and", operator.and_),
    Operator.OR: ("", "or", "or", operator.or_),
    Operator.XOR: ("", "xor", "xor", operator.xor),
    Operator.SHIFT_LEFT: ("", "shl", "shl", lambda a, b: a << b % 32),
    Operator.SHIFT_RIGHT: ("", "ashr", "lshr", lambda a, b: a >> b % 32),
    Operator.LESS: ("fcmp olt", "icmp slt", "icmp ult", operator.lt),
    Operator.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule", operator.le),
    Operator.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq", operator.eq),
    Operator.NOT_EQUAL: ("fcmp une", "icmp ne", "icmp ne", operator.ne),
}
_FALSE = integers("i1", 0)


def infix(code: Lanes, op: Operator, value: Instruction, left: Form, right: Form) -> Form:
    if isinstance(left, Sum) and isinstance(right, Sum) and (sum := _of_sums(op, left, right)):
        return sum
    source = value.operands[0].dtype
    a, b = code.register(left), code.register(right)
    if op in SHIFTS:  # a longer shift would be undefined
        b = convert(code, b, dtypes.uint64 if b.element == "i64" else dtypes.uint32, source)
        if not b.known or not all(0 <= count < source.bits for count in b.known):
            b = code.binary("and", b, _number(source.bits - 1, b))
    elif op in (Operator.DIVIDE, Operator.REMAINDER) and source.is_integer:
        if not b.known or not all(b.known):  # an idle lane's zero would trap
            b = code.intrinsic("umax", b, _number(1, b))
    of_floats, of_signed, of_unsigned, _ = _OPERATORS[op]
    name = of_floats if source.is_float else of_signed if source.kind == "int" else of_unsigned
    return as_form(code.binary(name, *code.alike(a, b)), value.dtype)


def _of_sums(op: Operator, left: Sum, right: Sum) -> Form | None:
    """The result, if it takes no instruction."""
    if not left.terms and not right.terms:
        pairs = paired(left.offsets, right.offsets)
        result = Sum.of((), (_OPERATORS[op][3](a % 2**32, b % 2**32) for a, b in pairs))
        return integers("i1", *result.offsets) if op in COMPARISONS else result
    if op in (Operator.ADD, Operator.SUBTRACT):
        return left.plus(right if op is Operator.ADD else right.times(-1))
    for scaled, factor in ((left, right), (right, left)) if op is Operator.MULTIPLY else ():
        if not factor.terms and not varies(factor):
            return scaled.times(factor.offsets[0])
    return None


def _number(number: int, like: Register) -> Register:
    return integers(like.element, *[number] * like.lanes)


def math(code: Lanes, op: Math, dtype: DType, operands: list[Register]) -> Register:
    x = operands[0]
    match op:
        case Math.MIN | Math.MAX if dtype.is_float:
            order = "fcmp olt" if op is Math.MIN else "fcmp ogt"
            return code.select(code.binary(order, *operands), *operands)
        case Math.MIN | Math.MAX:
            return code.intrinsic(("s" if dtype.kind == "int" else "u") + op.value, *operands)
        case Math.ABS:
            return code.intrinsic("fabs", x) if dtype.is_float else code.intrinsic("abs", x, _FALSE)
        case Math.FLOOR | Math.TRUNC | Math.RINT | Math.FMA | Math.SQRT:
            return code.intrinsic(op.value, *operands)
        case Math.LEADING_ZEROS:
            return code.intrinsic("ctlz", x, _FALSE)
        case Math.MULTIPLY_HIGH:
            product = code.binary("mul", *(code.cast("zext", word, "i64") for word in operands))
            return code.cast("trunc", code.binary("lshr", product, _number(32, product)), "i32")
        case Math.ROUND_HALF:
            return code.cast("fpext", code.cast("fptrunc", x, "half"), "float")
        case Math.RSQRT | Math.EXP2 | Math.LOG2:
            raise NotImplementedError(f"a CPU has no {op.value}; `codegen/math` computes it")


def convert(code: Lanes, x: Register, source: DType, result: DType) -> Register:
    """The same number in another type, which may be a narrow one of memory."""
    element = element_type(result)
    if result is dtypes.bool and source is not dtypes.bool:
        zero = literal(0, source)
        return code.binary("fcmp une" if source.is_float else "icmp ne", *code.alike(x, zero))
    wider = source is dtypes.bool or result.bits > source.bits
    if source.is_float and result.is_float:
        return code.cast("fpext" if wider else "fptrunc", x, element)
    if source.is_float:  # out of range it is poison, which must not spread from an unused value
        whole = code.cast("fptosi" if result.kind == "int" else "fptoui", x, element)
        return code.pure(f"freeze {whole}", element, x.lanes, whole)
    if result.is_float:
        return code.cast("sitofp" if source.kind == "int" else "uitofp", x, element)
    return code.cast(
        "trunc" if not wider else "sext" if source.kind == "int" else "zext", x, element
    )


def select(code: Lanes, condition: Register, then: Form, otherwise: Form) -> Form:
    if condition.known and condition.lanes == 1:
        return then if condition.known[0] else otherwise
    sides = (
        map(code.vector, (then, otherwise)) if varies(condition) else code.alike(then, otherwise)
    )
    chosen = code.select(condition, *sides)
    if not isinstance(then, Sum) or not isinstance(otherwise, Sum):
        return chosen
    if not then.scattered and not otherwise.scattered:
        code.choices[chosen] = condition, then, otherwise
    return as_form(chosen, dtypes.uint32)


def basic(code: Lanes, op: Basic, value: Instruction, operands: list[Register]) -> Register:
    x, dtype = operands[0], value.dtype
    match op:
        case Basic.NEGATE if dtype.is_float:
            return code.pure(f"fneg {x}", x.element, x.lanes, x)
        case Basic.NEGATE:
            return code.binary("sub", _number(0, x), x)
        case Basic.INVERT:
            return code.inverted(x)
        case Basic.IS_NAN:
            return code.binary("fcmp uno", x, x)
        case Basic.CONVERT:
            return convert(code, x, value.operands[0].dtype, dtype)
        case Basic.BITCAST:
            return code.cast("bitcast", x, element_type(dtype))
        case Basic.PACK_HALVES:
            low, high = (
                code.cast(
                    "zext", code.cast("bitcast", code.cast("fptrunc", y, "half"), "i16"), "i32"
                )
                for y in code.alike(*operands)
            )
            return code.binary("or", low, code.binary("shl", high, _number(16, high)))
        case Basic.UNPACK_HALF:
            word, which = code.alike(*operands)
            word = code.binary("lshr", word, code.binary("shl", which, _number(4, which)))
            half = code.cast("bitcast", code.cast("trunc", word, "i16"), "half")
            return code.cast("fpext", half, "float")
        case Basic.DOT_PAIRS:  # in the form that LLVM turns into one instruction
            count = 2 * code.width
            halves = (
                code.pure(f"bitcast {y} to <{count} x i16>", "i16", count, y)
                for y in map(code.vector, operands)
            )
            products = code.binary("mul", *(code.cast("sext", y, "i32") for y in halves))
            return code.binary(
                "add", *(code.shuffle(products, *range(n, count, 2)) for n in (0, 1))
            )
        case Basic.SHUFFLE_XOR if operands[1].known:
            bits = operands[1].known[0]
            return code.shuffle(x, *(lane ^ bits for lane in range(x.lanes))) if varies(x) else x
        case _:
            raise NotImplementedError(f"the LLVM printer has no instruction for {op}")
