"""Fits the polynomials of the elementary functions: `python tools/fit_polynomials.py`.

Each is the minimax polynomial, by Remez's exchange, of the lowest degree whose error is a small
part of the result's last place. Writes `codegen/math/coefficients.py`, and needs mpmath.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Real = Any
PRECISION = {32: 24, 64: 53}
GRID = 300


class Fit(NamedTuple):
    comment: str
    function: Callable[[Real], Real]
    interval: tuple[float, float]
    #: The relative error of the final result for each unit of error in the polynomial.
    weight: Callable[[Real], Real]


def odd(name: str, function: Callable[[Real], Real], reach: float) -> Fit:
    def rest(z: Real) -> Real:
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    comment = f"{name}(x) = x + x^3 P(x^2) for |x| <= {reach}"
    return Fit(comment, rest, (0, reach**2), lambda z: z / (1 + z * rest(z)))


def exponential(reach: float, weight: float) -> Fit:
    comment = f"exp(x) = 1 + x + x^2 P(x) for |x| <= {reach}"
    return Fit(comment, lambda x: (mp.expm1(x) - x) / x**2, (-reach, reach), lambda x: weight)


def scaled_erfc(v: Real) -> Real:
    x = 2 * (1 + v) / (1 - v)
    return (x + 2) * mp.exp(x * x) * mp.erfc(x)


def fits(bits: int) -> dict[str, Fit]:
    atanh = odd("atanh", mp.atanh, 0.1716)
    largest_log, erfc_end = {32: (104, 10.5), 64: (745, 27.5)}[bits]
    table = {
        "EXP": exponential(0.35, 0.5),
        "EXPM1": exponential(1, 1),
        "ATANH": atanh,
        "ATANH_TAIL": Fit(
            "atanh(x) = x + x^3 / 3 + x^5 P(x^2) for |x| <= 0.1716, close enough for pow",
            lambda z: (atanh.function(z) - mp.mpf(1) / 3) / z,
            atanh.interval,
            lambda z: z * z * largest_log,
        ),
        "SINH": odd("sinh", mp.sinh, 1),
        "TANH": odd("tanh", mp.tanh, 0.625),
        "SIN": odd("sin", mp.sin, 0.786),
        "COS": Fit(
            "cos(x) = 1 + x^2 P(x^2) for |x| <= 0.786",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            (0, 0.786**2),
            lambda z: 4 * z,
        ),
        "ASIN": odd("asin", mp.asin, 0.5),
        "ATAN": odd("atan", mp.atan, 1),
        "ERF": Fit(
            "erf(x) = x + x P(x^2) for |x| <= 1",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            (0, 1),
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        ),
        "ERFC": Fit(
            f"erfc(x) = exp(-x^2) P((x - 2) / (x + 2)) / (x + 2) for 0.5 <= x <= {erfc_end}",
            scaled_erfc,
            (-0.6, (erfc_end - 2) / (erfc_end + 2)),
            lambda v: 1 / scaled_erfc(v),
        ),
    }
    if bits == 32:
        table["EXP2"] = Fit(
            "2^x = 1 + x P(x) for |x| <= 0.5",
            lambda x: mp.powm1(2, x) / x,
            (-0.5, 0.5),
            lambda x: 0.25,
        )
        table["ERF_TAIL"] = Fit(
            "erf(x) = 1 - 2^P(x) for 1 <= x <= 4",
            lambda x: mp.log(mp.erfc(x), 2),
            (1, 4),
            lambda x: mp.erfc(x) * mp.ln2 / mp.erf(x),
        )
    return table


def remez(points: list[tuple[Real, Real, Real]], terms: int) -> tuple[list[Real], Real]:
    """The best coefficients for (x, value, weight) points, constant first, and their error."""
    chosen = [round((at + 0.5) * GRID / (terms + 1)) for at in range(terms + 1)]
    for _ in range(20):
        rows = [
            [points[at][0] ** power for power in range(terms)] + [(-1) ** turn / points[at][2]]
            for turn, at in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [points[at][1] for at in chosen])
        errors = [(mp.polyval(coefficients[::-1], x) - y) * weight for x, y, weight in points]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.02 * abs(level):
            break
        runs = itertools.groupby(range(GRID), lambda at: errors[at] > 0)  # noqa: B023
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)
    return coefficients, max(sizes)


def shortest(fit: Fit, bits: int) -> list[float]:
    low, high = map(mp.mpf, fit.interval)
    xs = [low + (high - low) * mp.sin(mp.pi * (at + 0.5) / GRID / 2) ** 2 for at in range(GRID)]
    points = [(x, fit.function(x), mp.mpf(fit.weight(x))) for x in xs]
    terms = 2
    while (found := remez(points, terms))[1] > 0.5 * 2.0 ** -PRECISION[bits]:
        terms += 1
    return [float(str(np.dtype(f"float{bits}").type(float(c)))) for c in found[0]]


def main() -> None:
    lines = [
        '"""Polynomials by the width of the float, constant term first.',
        "",
        "Written by tools/fit_polynomials.py.",
        '"""',
        "",
        "# fmt: off",
    ]
    tables = {bits: fits(bits) for bits in PRECISION}
    for name in tables[32]:
        present = {bits: table[name] for bits, table in tables.items() if name in table}
        lines += [f"#: {present[max(present)].comment}", f"{name} = {{"]
        for bits, fit in present.items():
            numbers = [f"{c!r}," for c in shortest(fit, bits)]
            step = 5 if bits == 32 else 3
            rows = [" ".join(numbers[at : at + step]) for at in range(0, len(numbers), step)]
            lines += [f"    {bits}: (", *(f"        {row}" for row in rows), "    ),"]
        lines.append("}")
    turns = f"{int(mp.workdps(500)(lambda: mp.floor(2**1216 / (2 * mp.pi)))()):0304x}"
    lines += ["#: The first 1,216 bits of 1 / (2 pi).", "TURNS_PER_RADIAN = int("]
    lines += [f'    "{turns[at : at + 76]}"' for at in range(0, len(turns), 76)]
    lines[-1] += ","
    lines += ["    16,", ")", ""]
    (Path(__file__).parents[1] / "codegen/math/coefficients.py").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
