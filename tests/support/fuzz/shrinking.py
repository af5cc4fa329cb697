"""Cuts a failing program down to one from which nothing more can be taken."""

import re

from tests.support.fuzz.program import input_statement
from tests.support.fuzz.running import InvalidProgramError


def _without(program, doomed):
    """The program less some statements, and less all that use what those define."""
    gone, kept = set(), []
    for at, statement in enumerate(program.statements):
        if at in doomed or gone.intersection(re.findall(r"\bv\d+", statement.text)):
            gone.add(statement.name)
        else:
            kept.append(statement)
    return program._replace(statements=tuple(kept))


def _smaller(program):
    """Candidates, with the largest cuts first."""
    statements = program.statements
    length = len(statements) // 2
    while length:
        for start in reversed(range(0, len(statements), length)):
            yield _without(program, range(start, start + length))
        length //= 2
    for at, statement in enumerate(statements[:-1]):
        if statement.name and not statement.is_input:
            yield program._replace(statements=statements[: at + 1], results=(statement.name,))
    for name in program.results:
        yield program._replace(results=tuple(other for other in program.results if other != name))
    for at, statement in reversed(list(enumerate(statements))):
        if statement.name and not statement.is_input:
            fresh = input_statement(statement.name, at, statement.shape, statement.dtype)
            yield program._replace(statements=(*statements[:at], fresh, *statements[at + 1 :]))


def shrink(program, fails):
    """`fails` takes a program's source."""
    tried = {program.source()}

    def still_fails(candidate):
        source = candidate.source()
        if source in tried:
            return False
        tried.add(source)
        try:
            return fails(source)
        except InvalidProgramError:
            return False

    while smaller := next(filter(still_fails, _smaller(program)), None):
        program = smaller
    return program
