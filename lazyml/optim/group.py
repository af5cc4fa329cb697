"""A parameter group: a dict of settings that a captured function reads afresh at each replay."""

from __future__ import annotations

from typing import Any

from lazyml.tensor import tracing

_stored = dict.__getitem__


def _number(group: ParamGroup, key: str, at: int | None) -> float:
    value = _stored(group, key)
    return float(value if at is None else value[at])


def _is_set(group: ParamGroup, key: str) -> bool:
    return bool(_stored(group, key))


def _store_items(group: ParamGroup, key: str, *items: Any) -> None:
    dict.__setitem__(group, key, items)


class ParamGroup(dict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        value = _stored(self, key)
        if (trace := tracing.active.get()) is None:
            return value
        if isinstance(value, float) or key == "lr":
            return tracing.current(_number, self, key, None)
        if key == "betas":
            return tuple(tracing.current(_number, self, key, at) for at in range(len(value)))
        trace.guards.item(self, key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, float) and key != "lr":
            bool(value)  # a recording depends on it: at zero, a part of the update is left out
        if key == "betas":
            tracing.effect(_store_items, self, key, *value)
        else:
            tracing.effect(dict.__setitem__, self, key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def number(self, key: str, at: int | None = None) -> float:
        """A setting that reaches kernels at run time."""
        return tracing.current(_number, self, key, at)

    def is_set(self, key: str) -> bool:
        """Whether a setting is true or not zero, which decides what the update computes."""
        return tracing.assumed(_is_set, self, key)  # type: ignore[no-any-return]
