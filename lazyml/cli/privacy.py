"""Keeps what identifies a user or a machine out of a report that is meant to be published."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys

from lazyml.runtime.registry import BACKENDS

#: The folders of an absolute path. They may hold spaces, so it runs to the last separator before a
#: quote, or before the punctuation that ends a path in a message.
_FOLDERS = re.compile(
    r"""(?<![\w./\\])(?:[A-Za-z]:|~)?[/\\](?:(?=\S)(?:(?![:,;] |['"`](?!\w)).)*[/\\])?"""
)
#: Numbers, switches and devices. Any other value could be a path or a secret.
_PLAIN_VALUE = re.compile(
    rf"\d{{0,6}}|true|false|yes|no|on|off|({'|'.join(BACKENDS)})(:\d+)?", re.IGNORECASE
)


def _own_words() -> dict[str, str]:
    """Each private name or folder, with what is shown in its place."""
    host = platform.node()
    words = dict.fromkeys([host, host.partition(".")[0]], "<host>")
    with contextlib.suppress(ImportError, KeyError, OSError):  # a process may have no user's name
        words[getpass.getuser()] = "<user>"
    words[os.path.basename(os.path.expanduser("~"))] = "<user>"
    return words


def anonymous(text: str) -> str:
    """`text` without the folders of its paths, and without the user's and the machine's names."""
    for folder in (sys.prefix, os.path.expanduser("~")):  # known, so any character may be in them
        if len(folder) > 1:
            text = text.replace(folder + os.sep, os.sep)
    text = _FOLDERS.sub(lambda found: ".../" if len(found[0]) > 1 else found[0], text)
    for word, shown in sorted(_own_words().items(), key=lambda item: -len(item[0])):
        if word and not word.isdecimal():  # a host may be named by its address, 10.0.0.7
            text = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", shown, text)
    return text


def settings() -> list[str]:
    """The LAZYML_* variables that are set, with the values that are safe to show."""
    return [
        f"{name}={value.strip() if _PLAIN_VALUE.fullmatch(value.strip()) else '<set>'}"
        for name, value in sorted(os.environ.items())
        if name.startswith("LAZYML_")
    ]
