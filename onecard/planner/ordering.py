"""The order in which a graph's calls run. It is the recorded one, with two changes that shorten values' lives.

What can be made at any time is made just before its first reader. And the backward pass of a loss term follows that
term at once, so that a loss which loops over parts of the batch holds the temporaries of one part at a time.
"""

from onecard.capture.operators import Fill
from onecard.planner.cuts import Flow


def ordered(flow: Flow) -> list[int]:
    """Return the calls' places among the graph's entries."""
    calls, ends = flow.calls, _ends_of_terms(flow)
    has_a_seed = any(isinstance(call.operator, Fill) and call.operator.is_seed for call in calls.values())
    is_gradient: dict[int, bool] = {}
    ready: dict[int, int] = {}  # after which forward call, or -1 if it needs no differentiable one
    keys = []
    for index, call in calls.items():
        makers = [maker for each in call.inputs if (maker := flow.makers[each]) in calls]
        role = call.role
        is_seed = isinstance(call.operator, Fill) and call.operator.is_seed
        is_gradient[index] = is_seed or (role.is_backward and any(is_gradient[each] for each in makers))
        ready[index] = max((ready[each] for each in makers), default=-1)
        if role.is_replayed or call.operator.is_view or not call.inputs:
            continue
        if not (role.is_backward and has_a_seed and ends):
            ready[index] = index if role.learns or ready[index] >= 0 else -1
            keys.append((index, index))
        elif is_gradient[index] and ready[index] >= 0:
            keys.append((ends.get(ready[index], index), index))

    order: dict[int, None] = {}
    stack = [*reversed(calls), *(index for _, index in sorted(keys, reverse=True))]
    while stack:
        makers = [flow.makers[each] for each in calls[stack[-1]].inputs] if stack[-1] not in order else []
        if missing := [each for each in makers if each in calls and each not in order]:
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
    return list(order)


def _ends_of_terms(flow: Flow) -> dict[int, int]:
    """Find where each forward call's loss term ends.

    That is at the next call that gives a single number with a gradient. The calls after the last term end with the
    graph.
    """
    forward = [index for index, call in flow.calls.items() if not (call.role.is_backward or call.role.is_replayed)]
    ends, end, is_in_the_tail = {}, max(forward, default=0), True
    for index in reversed(forward):
        call = flow.calls[index]
        if call.role.learns and not call.operator.is_view:
            is_a_number = all(each is None or each.ndim == 0 for each in call.operator.outputs)
            end = index if is_a_number and not is_in_the_tail else end
            is_in_the_tail = is_in_the_tail and is_a_number
        ends[index] = end
    return ends
