"""Programs that are plain lines of Python, and are shrunk by leaving lines out."""

from typing import NamedTuple

from tests.support.fuzz.running import InvalidProgramError


class Script(NamedTuple):
    lines: tuple[str, ...]

    def source(self):
        return "\n".join(self.lines) + "\n"


def _depth(line):
    return len(line) - len(line.lstrip())


def _smaller(lines):
    """Candidates: less a run of lines, the longest first, and then less each block."""
    length = len(lines) // 2
    while length:
        for start in reversed(range(0, len(lines), length)):
            yield lines[:start] + lines[start + length :]
        length //= 2
    for start, line in enumerate(lines):
        later = (at for at in range(start + 1, len(lines)) if _depth(lines[at]) <= _depth(line))
        end = next(later, len(lines))
        yield lines[:start] + lines[end:]
        yield (*lines[:start], *(inner[4:] for inner in lines[start + 1 : end]), *lines[end:])


def shrink(script, fails):
    """`fails` takes a source. Most cuts leave a name undefined, which the oracle refuses."""
    tried = {script.lines}

    def still_fails(lines):
        if lines in tried:
            return False
        tried.add(lines)
        try:
            return fails(Script(lines).source())
        except InvalidProgramError:
            return False

    while smaller := next(filter(still_fails, _smaller(script.lines)), None):
        script = Script(smaller)
    return script


def require_same(found, wanted, where):
    """Assert that two runs read the same. Each is a list of lines with what was read there."""
    for (line, one), (_, other) in zip(found, wanted, strict=False):
        assert one == other, f"line {line} of {where} reads\n{one}\nand not\n{other}"
    assert len(found) == len(wanted), f"{where} reads {len(found)} times, not {len(wanted)}"
