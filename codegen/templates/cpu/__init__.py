"""The templates for a CPU.

A workgroup is a piece of work for one core, and its threads are the lanes of a vector. They run in
lockstep, so there are no barriers. Shared arrays are scratch memory that stays in the core's cache.

The number of cores may decide how results are divided among workgroups, but never the order in
which the terms of one result are added.
"""
