"""Looking inside: plans, drawings and profiles."""

from lazyml.inspect.drawing import visualize
from lazyml.inspect.plans import Schedule, ScheduledKernel, schedule
from lazyml.inspect.profiling import KernelTime, Profile, profile

__all__ = [
    "KernelTime",
    "Profile",
    "Schedule",
    "ScheduledKernel",
    "profile",
    "schedule",
    "visualize",
]
