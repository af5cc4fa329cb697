"""Random programs that run alike under NumPy and lazyml. `tools/fuzz` and the tests share them."""

from tests.support.fuzz.generator import generate
from tests.support.fuzz.program import FLAVOURS
from tests.support.fuzz.running import SETUPS, check, difference
from tests.support.fuzz.shrinking import shrink

__all__ = ["FLAVOURS", "SETUPS", "check", "difference", "generate", "shrink"]
