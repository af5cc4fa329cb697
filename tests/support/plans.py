import contextlib
import dataclasses
import json
from unittest import mock

from lazyml.ir.node import Composite
from lazyml.ir.views import View
from lazyml.runtime import plan_cache, stored
from lazyml.schedule.encoding import Table


@contextlib.contextmanager
def counting_plans():
    """Gives a list that gains the number of kernels of each new plan."""
    made, make_plan = [], plan_cache.make_plan

    def counted(*arguments):
        plan = make_plan(*arguments)
        made.append(len(plan.steps))
        return plan

    with mock.patch.object(plan_cache, "make_plan", counted):
        yield made


def round_trip(plan, snapshot):
    """The plan as a later process would load it. Raises unless it comes back unchanged."""
    subject = stored.subject_of(snapshot)
    rows = json.dumps(Table(subject).encode(stored.pack(plan, snapshot)))
    loaded = stored.unpack(Table(subject).decode(json.loads(rows)), snapshot)
    assert {**vars(loaded), "steps": None} == {**vars(plan), "steps": None}
    for new, old in zip(loaded.steps, plan.steps, strict=True):
        assert dataclasses.replace(new, kernel=old.kernel) == old
        assert new.kernel.signature == old.kernel.signature
        assert Table(new.kernel).rows == Table(old.kernel).rows
        pairs = zip(new.kernel.nodes, old.kernel.nodes, strict=True)
        assert all(a.origin is b.origin and a.value is b.value for a, b in pairs)
    return loaded


def _form(node):
    """What is new about a node, apart from its sizes and numbers."""
    arg = node.arg
    if isinstance(arg, View | Composite):
        return node.op, arg.kind if isinstance(arg, View) else arg.name
    return node.op, type(arg), None if isinstance(arg, int | str) else hash(arg)


def audited(plan_for):
    """Makes a plan with a form of node that is new to the process take a round trip first."""
    seen = set()

    def audited(snapshot, *arguments):
        plan = plan_for(snapshot, *arguments)
        forms = set(map(_form, snapshot.nodes))
        forms.update(_form(node) for step in plan.steps for node in step.kernel.nodes)
        if forms <= seen:
            return plan
        plan = round_trip(plan, snapshot)
        seen.update(forms)
        return plan

    return audited
