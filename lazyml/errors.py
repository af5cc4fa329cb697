"""The exceptions that lazyml adds to Python's own."""


class NoDeviceError(RuntimeError):
    """The requested back end or device is not available. The message says what to install."""


class DeviceError(RuntimeError):
    """A driver failed, or the device was lost."""


class DeviceLimitError(ValueError):
    """The work exceeds a limit of the device. The message names the limit."""


class CompileError(RuntimeError):
    """A kernel did not compile."""


class OutOfMemoryError(MemoryError):
    """The device cannot hold an allocation. Earlier tensors stay valid."""


class CheckError(RuntimeError):
    """Under LAZYML_CHECK=1, a kernel's result differed from NumPy's."""


class CaptureError(RuntimeError):
    """Under LAZYML_CHECK=1, a replay would differ; or another thread is tracing this tensor."""
