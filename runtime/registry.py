"""Finds devices by name and picks the default. No driver is loaded before it is needed.

A back end is a package with `discover() -> list[DeviceInfo]`, which raises NoDeviceError with a
remedy when it finds none, and `open_device(info) -> Device`.
"""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
import functools
import importlib
import logging
import os
from collections.abc import Iterator
from types import ModuleType

from lazyml import ambient
from lazyml.errors import DeviceError, NoDeviceError
from lazyml.runtime import settings
from lazyml.runtime.device import KINDS, Device, DeviceInfo
from lazyml.runtime.lock import lock

#: In order of preference. Those of the host load no driver, and go on working after a fork.
GPU_BACKENDS, HOST_BACKENDS = ("vulkan", "cuda", "opencl", "webgpu"), ("cpu", "numpy")
BACKENDS = GPU_BACKENDS + HOST_BACKENDS

DeviceLike = Device | DeviceInfo | str

_opened: dict[DeviceInfo, Device] = {}
#: Back ends whose driver this process has loaded, and those that a parent had loaded at a fork.
_loaded: dict[str, list[DeviceInfo]] = {}
_inherited: set[str] = set()
#: What `prefer` was given: this process's rank on its machine, and its default device.
_turn = 0
_preferred: Device | None = None
#: The back end that "cpu" stands for, if `name_host` has said.
_host: str | None = None
_has_backend = settings.watcher("BACKEND")


def backend_module(name: str) -> ModuleType:
    """A back end's package. Importing it loads no driver."""
    return importlib.import_module(f"lazyml.runtime.{name}")


@functools.cache
def discover(backend: str) -> list[DeviceInfo]:
    """The devices of one back end. Raises NoDeviceError where it has none."""
    with lock:
        if backend in _inherited:
            raise NoDeviceError(_after_fork(backend))
        _loaded[backend] = list(backend_module(backend).discover())
        return _loaded[backend]


def _after_fork(backend: str) -> str:
    return (
        f"{backend} cannot be used in a process that was forked after its driver was loaded. Start "
        "processes with multiprocessing's 'spawn' method, or use the 'cpu' device in this one."
    )


def _exit_before_drivers_clean_up() -> None:
    """Make a forked child exit before the drivers' exit handlers can run.

    NVIDIA's handlers, run in a child, destroy the parent's memory. The C library calls the newest
    handler first, after Python has finished, and passes it the exit status.
    """
    library = ctypes.CDLL(None)
    if hasattr(library, "on_exit"):
        library.on_exit(library._exit, None)


def _disown_drivers() -> None:
    """After a fork, mark the parent's devices as lost in the child.

    A driver's threads do not survive a fork, so any call into it could hang.
    """
    _inherited.update(_loaded.keys() - set(HOST_BACKENDS))
    discover.cache_clear()
    if _inherited:
        _exit_before_drivers_clean_up()
    for info in [info for info in _opened if info.backend in _inherited]:
        device = _opened.pop(info)
        device.abandon(_after_fork(info.backend))
        # Never freed, not even at exit: releasing an OpenCL context crashes a child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_drivers)


def _open(info: DeviceInfo) -> Device:
    with lock:
        if info not in _opened:
            try:
                _opened[info] = backend_module(info.backend).open_device(info)
            except (DeviceError, NoDeviceError) as error:
                raise NoDeviceError(f"{info} ({info.model}) does not start: {error}") from error
            # A pickled device is its name, which is opened again where the pickle is loaded.
            copyreg.pickle(type(_opened[info]), lambda device: (get_device, (str(device),)))
            settings.debug(1, f"device {info}: {info.model} ({info.kind})")
        return _opened[info]


def opened_devices() -> list[Device]:
    return list(_opened.values())


def devices() -> list[Device]:
    """Return every device that can be used, in the order of preference of their back ends.

    This loads every driver that is installed and opens each device, which can take a moment.
    Devices that fail to start are left out. The NumPy device is always there, and is last.

    Examples:
        >>> str(lm.devices()[-1])
        'numpy:0'
    """
    found = []
    for backend in BACKENDS:
        with contextlib.suppress(NoDeviceError):
            for info in discover(backend):
                with contextlib.suppress(NoDeviceError):
                    found.append(_open(info))
    return found


def _rank(info: DeviceInfo) -> tuple[int, int, int]:
    return KINDS.index(info.kind), -info.memory_bytes, info.index


def _in_order(infos: list[DeviceInfo]) -> list[DeviceInfo]:
    """Sort devices, best first.

    Those of the best kind are rotated by this process's turn, so that the processes of one machine
    spread over them.
    """
    ranked = sorted(infos, key=_rank)
    peers = sum(info.kind == ranked[0].kind for info in ranked)
    first = _turn % peers
    return ranked[first:peers] + ranked[:first] + ranked[peers:]


def best(infos: list[DeviceInfo]) -> DeviceInfo:
    return _in_order(infos)[0]


def prefer(turn: int, device: DeviceLike | None) -> None:
    """Set this process's rank among those on its machine, and optionally its default device."""
    global _turn, _preferred
    with lock:
        _turn = turn
        _named.cache_clear()
        _automatic.cache_clear()
        if device is not None:
            _preferred = get_device(device)


def name_host(backend: str) -> None:
    """Make "cpu" stand for one of `HOST_BACKENDS`, from now on."""
    global _host
    _host = backend
    _named.cache_clear()


def _why_not_compiled() -> NoDeviceError | None:
    """What keeps the host from running compiled kernels, if anything does."""
    try:
        discover("cpu")
    except NoDeviceError as error:
        return error
    return None


@functools.cache
def _backend_name(stored: str | bytes) -> str:
    """What LAZYML_BACKEND says. Every replay asks, and `settings.text` would add a tenth to it."""
    return os.fsdecode(stored).strip()


@functools.cache
def _named(name: str) -> Device:
    backend, colon, index = (part.strip() for part in name.lower().partition(":"))
    if backend == "cpu":
        backend = _host or ("numpy" if _why_not_compiled() else "cpu")
    if backend not in BACKENDS or (colon and not index.isdecimal()):
        raise NoDeviceError(
            f"{name!r} names no device. Use one of {', '.join(BACKENDS)}, "
            "with an optional index as in 'vulkan:1'."
        )
    infos = discover(backend)
    if not colon:
        return _open(best(infos))
    for info in infos:
        if info.index == int(index):
            return _open(info)
    listed = ", ".join(f"{info} ({info.model})" for info in infos)
    raise NoDeviceError(f"there is no device {backend}:{index}; {backend} has {listed}")


@functools.cache
def _automatic() -> Device:
    """The first hardware GPU that opens, in the order of `BACKENDS`, or else the host."""
    warn = logging.getLogger("lazyml").warning
    absent: list[str] = []
    failed: list[str] = []
    for backend in GPU_BACKENDS:
        if backend in _inherited and any(info.kind != "software" for info in _loaded[backend]):
            raise NoDeviceError(_after_fork(backend))
        try:
            infos = _in_order(discover(backend))
        except NoDeviceError as error:
            absent.append(f"{backend}: {_without_remedy(error)}")
            continue
        if infos[0].kind == "software":
            absent.append(f"{backend} has only a software driver")
        for info in (info for info in infos if info.kind != "software"):
            try:
                device = _open(info)
            except NoDeviceError as error:
                failed.append(f"{info} does not start: {_without_remedy(error.__cause__ or error)}")
                continue
            if failed:
                warn("lazyml runs on %s (%s). `lazyml doctor` says more.", info, "; ".join(failed))
            return device
    if lack := _why_not_compiled():
        absent.append(f"cpu: {_without_remedy(lack)}")
    warn(
        "lazyml found no GPU%s and runs on %s (%s). `lazyml doctor` says more.",
        " that starts" if failed else "",
        "NumPy" if lack else "the CPU",
        "; ".join(failed + absent),
    )
    return _named("cpu")


def _without_remedy(error: BaseException) -> str:
    return str(error).partition(". ")[0]


def get_device(device: DeviceLike | None = None) -> Device:
    """Return the device with a given name, or the default device.

    The default is the first of these that is set: the device of an enclosing `lm.default_device`
    block, the one given to `lm.distributed.init`, the one that `LAZYML_BACKEND` names, and the best
    GPU. With no GPU it is `"cpu"`. Then, or if a better GPU did not start, one line is logged to
    say why.

    Args:
        device: A back end (`"vulkan"`, `"cuda"`, `"opencl"`, `"webgpu"`, `"cpu"` or `"numpy"`),
            which stands for its best device, or a back end with an index, as in `"vulkan:1"`.
            Where kernels cannot be compiled for the host, `"cpu"` means `"numpy"`. A `Device` is
            returned as it is, and None gives the default.

    Raises:
        NoDeviceError: There is no such device, or it does not start.

    Examples:
        >>> str(lm.get_device("numpy"))
        'numpy:0'
    """
    if device is None:
        if chosen := ambient.device.get() or _preferred:
            return chosen
        name = _backend_name(_has_backend() or "")
        return _named(name) if name else _automatic()
    if isinstance(device, Device):
        return device
    if not isinstance(device, str | DeviceInfo):
        raise TypeError(f"a device is a name such as 'vulkan:0' or one of lm.devices(): {device!r}")
    return _named(str(device))


@contextlib.contextmanager
def default_device(device: DeviceLike) -> Iterator[Device]:
    """Create tensors on `device` within a `with` block, in this thread."""
    chosen = get_device(device)
    token = ambient.device.set(chosen)
    try:
        yield chosen
    finally:
        ambient.device.reset(token)
