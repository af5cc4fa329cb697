import contextlib
from unittest import mock

from lazyml.runtime import plan_cache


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
