"""Shows what the compiler does: the kernels of a plan, drawings of them, and their times."""

from lazyml.inspect.bounds import Bound
from lazyml.inspect.drawing import visualize
from lazyml.inspect.plans import Schedule, ScheduledKernel, schedule
from lazyml.inspect.profiling import KernelTime, Profile, profile
from lazyml.inspect.timelines import Span, Timeline, timeline

__all__ = [
    "Bound",
    "KernelTime",
    "Profile",
    "Schedule",
    "ScheduledKernel",
    "Span",
    "Timeline",
    "profile",
    "schedule",
    "timeline",
    "visualize",
]
