"""Every flavour of program that `tools/fuzz` knows, with how it is made, checked and shrunk."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support import fuzz
from tests.support.fuzz import scripts, sharing, sharing_generator, stateful, stateful_generator
from tests.support.fuzz.running import InvalidProgramError


class Flavour(NamedTuple):
    #: From a seed, a length and the device's dtypes to a program.
    generate: Callable
    #: From a source, a back end and a setup to an exception, or else to counts worth reporting.
    check: Callable
    shrink: Callable


def _of_statements(name):
    def generate(seed, length, dtypes):
        return fuzz.generate(seed, name, length, dtypes)

    return Flavour(generate, fuzz.check, fuzz.shrink)


def _of_scripts(generate, check):
    return Flavour(lambda seed, length, dtypes: generate(seed, length), check, scripts.shrink)


FLAVOURS = {
    **{name: _of_statements(name) for name in fuzz.FLAVOURS},
    "aliases": _of_scripts(sharing_generator.generate, sharing.check),
    "state": _of_scripts(stateful_generator.generate, stateful.check),
}


def outcome(flavour, source, backend, setup):
    """The exception that shows lazyml to be wrong about a program or None, and the counts."""
    if flavour.check is fuzz.check:
        return fuzz.difference(source, backend, setup), {}
    try:
        return None, flavour.check(source, backend, setup) or {}
    except InvalidProgramError:
        raise
    except Exception as error:
        return error, {}
