"""A view reads as the copy does, and nobody can change it."""

import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import completed, finish, topology

from tellask import Function, StateKey
from tellask.actors.log.state import Snapshot, StateView, Workspace, Write
from tellask.topology.persistent import PersistentMap
from tellask.topology.templates import evaluate
from tellask.topology.values import encode
from tellask.topology.views import ordinary, view_of

KEYS = {"list": StateKey(reduce="append"), "object": StateKey(reduce="merge")}


def workspace():
    return Workspace(Snapshot.of({"list": encode([]), "object": encode({})}), KEYS)


def write(state, numbers):
    state.apply(Write("list", encode([n]), "") for n in numbers)
    state.apply(Write("object", encode({str(n): n or None, "last": n}), "") for n in numbers)


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 60), max_size=9), st.booleans()), max_size=25))
def test_each_branch_reads_its_own_version_whenever_it_reads(steps):
    branches = [workspace()]
    for back, numbers, reads in steps:
        branches.append(Workspace(branches[max(-1 - back, -len(branches))].fork(), KEYS))
        write(branches[-1], numbers)
        if reads:
            dict(StateView(branches[-1]))
    for state in branches:
        for key in KEYS:
            view, own = state.view(key), state[key]
            assert (view, len(view), list(view), repr(view)) == (own, len(own), list(own), repr(own))
        assert [state.view("list")[n] for n in range(-len(state["list"]), 0)] == state["list"]


def test_a_persistent_map_is_a_dict_whose_old_versions_stay():
    keys = [*range(300), *map(str, range(300)), *(n * (2**61 - 1) for n in range(40))]  # The last share one hash.
    old = PersistentMap().updated((key, "old") for key in keys)
    new = old.updated((key, "new") for key in keys[::-2])
    assert list(old.items()) == list(dict.fromkeys(keys, "old").items())
    assert list(new.items()) == list((dict.fromkeys(keys, "old") | dict.fromkeys(keys[::-2], "new")).items())
    assert (len(new), new.get("absent"), new.get(keys[-1])) == (len(set(keys)), None, "new")


@pytest.mark.parametrize(
    "source",
    [
        "[state.list + [1], [1] + state.list, state.list * 2, state.list[::-2], state.list[9:], state.list[9] | d(0)]",
        "[state.list == [], [] != state.list, state.list > [[0]], [2] in state.list, state.list is sequence]",
        "[state.list | first, state.list | last, state.list | reverse, state.list | sort, state.list.index([2])]",
        "[state.list | tojson, '%s' % [state.list], '{}'.format(state.list), 'a' ~ state.list, state.list.copy()]",
        "[[state.list, state.list] | sum(start=[]), state.list is eq(state.list), state.list is lt([[9]])]",
        "[state.object.items(), state.object | dictsort, state.object | urlencode, dict(state.object, a=1)]",
        "[state.object.get('2'), state.object.get('0', 1), state.object | last, state.object is mapping, state]",
        "[state.object == state.object.copy(), state.object.keys() | list, '%(last)s' % state.object]",
    ],
)
def test_an_expression_cannot_tell_a_grown_value_from_a_plain_one(source):
    state = workspace()
    for numbers in ([3, 0], [2], [1]):
        write(state, numbers)
    assert ordinary(evaluate(source, {"state": StateView(state)})) == evaluate(source, {"state": dict(state)})


@pytest.mark.parametrize(
    "change",
    [
        *("v['a'] = 1", "del v['a']", "v |= {}", "v.clear()", "v.pop('a')", "v.popitem()", "v.update()"),
        *("v.setdefault('b')", "v['a'][0]['b'] = 1", "v['a'][0] = 1", "del v['a'][0]", "a += [1]", "a *= 2"),
        *("a.append(1)", "a.clear()", "a.extend([])", "a.insert(0, 1)", "a.pop()", "a.remove({})", "a.reverse()"),
        "a.sort()",
    ],
)
def test_a_view_refuses_each_change_and_its_copies_take_it(change):
    view = view_of(encode({"a": [{}]}))
    with pytest.raises(TypeError, match="read-only"):
        exec(change, {"v": view, "a": view["a"]})
    for own in (copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        exec(change, {"v": own, "a": own["a"]})
    assert json.dumps(view) == '{"a": [{}]}'


def test_a_function_has_views_beside_its_copies_and_may_pass_them_on(system):
    async def main(ctx, input):
        ctx.task["rows"].append(2)
        before = ctx.state_view["list"]
        await ctx.set("list", ctx.task_view)
        await ctx.set("object", {"before": before})
        return [type(ctx.task) is dict, before, ctx.state_view]

    result = finish(system, topology(main=Function(run=main), state=KEYS), {"rows": [1]})
    assert completed(result) == [True, [], {"list": [{"rows": [1]}], "object": {"before": []}}]


def test_a_deep_copy_of_the_whole_states_view_is_plain_data(system):
    async def main(ctx, input):
        await ctx.set("notes", {"n": 1})
        state = copy.deepcopy(ctx.state_view)
        state["notes"].append(2)
        return json.dumps(state)

    result = finish(system, topology(main=main, state={"notes": StateKey(reduce="append")}))
    assert (result.output, result.state) == ('{"notes": [{"n": 1}, 2]}', {"notes": [{"n": 1}]})
