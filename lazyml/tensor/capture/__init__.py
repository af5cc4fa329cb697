"""`lm.capture`: a plan that is kept, and the conditions under which it can stand in for a function.

`captured` chooses between tracing and replaying. A `trace` runs the function on placeholders, with
its Python floats on a `tape` and the objects that it looks at under `guards`. A `recording` is what
is left of a trace, and is what runs: a traced call is a trace followed by a replay.
"""
