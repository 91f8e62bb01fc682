import socket
import sys

import cluster_steps as steps
import pytest
from local_ray import local_ray
from support import WAIT, Gate, check_log, completed, events, finish, topology

import tellask
from tellask import Cluster, Function, Map, PerWorker, Refused

USERS = topology(main=Map(agent="use"), use=Function(run=steps.use_deps, placement="ray"))


def test_a_placed_agent_runs_here_with_plain_deps(system):
    agents = topology(main=Function(run=lambda ctx, input: ctx.deps(), placement="ray"))
    assert completed(finish(system, agents, deps=lambda: "here")) == "here"


def test_an_unknown_placement_is_a_mistake():
    with pytest.raises(tellask.TopologyError, match="ray"):
        topology(main=Function(run=steps.where, placement="rya"))


@pytest.mark.parametrize("factory", [steps.make_deps, steps.make_deps_async])
def test_a_recipe_is_followed_once(system, factory):
    label = f"local {factory.__name__}"
    for _ in range(2):
        assert completed(finish(system, USERS, [1, 2], deps=PerWorker(factory, label))) == [[label, True, 1]] * 2


def test_a_ready_object_spares_the_factory(system):
    deps = PerWorker(steps.fail, local=steps.make_deps("ready"))
    assert completed(finish(system, USERS, [1], deps=deps)) == [["ready", True, 1]]


def test_a_factory_that_fails_pauses_the_run_until_it_is_mended(system, tmp_path):
    deps = PerWorker(steps.deps_from, tmp_path / "label")
    result = finish(system, USERS, [1], deps=deps)
    assert (result.status, result.error.type) == ("paused", "DepsUnavailable")
    (tmp_path / "label").write_text("mended here")
    assert completed(system.resume(USERS, result.session, deps=deps).result().get(WAIT)) == [["mended here", True, 1]]
    check_log(events(system, result.session))


def test_a_run_can_be_cancelled_while_its_deps_are_made(system):
    gate = Gate()
    run = system.start(USERS, [1], deps=PerWorker(gate.wait))
    gate.reached()
    run.cancel()
    assert run.result().get(WAIT).status == "cancelled"


def test_a_run_with_a_recipe_waits_and_wakes(system):
    run = system.start(topology(main=steps.listen), deps=PerWorker(dict))
    assert run.result().get(WAIT).status == "waiting"
    run.send("hello")
    assert completed(run.result().get(WAIT)) == "hello"


@pytest.mark.parametrize("address", ["local", "", "ray://head:10001", "head", 6379])
def test_only_the_address_of_a_running_cluster_is_taken(address):
    with pytest.raises(Refused, match="HOST:PORT"):
        tellask.System("memory", cluster=address)


@pytest.mark.parametrize("lease", [0, "60", True, float("nan")])
def test_a_wrong_lease_is_refused(lease):
    with pytest.raises(Refused, match="lease"):
        Cluster(lease=lease)


def test_wrong_options_are_refused():
    for wrong in (lambda: Cluster(workers=0), lambda: Cluster(runtime_env="x"), lambda: PerWorker({})):
        with pytest.raises(Refused):
            wrong()


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tellask.runtime.cluster.driver.dispatcher", None)
    with pytest.raises(Refused, match="pip install ray"):
        tellask.System("memory", cluster="auto")


def test_the_fixture_refuses_a_machine_with_a_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setitem(sys.modules, "ray.cluster_utils", None)
    with pytest.raises(RuntimeError, match="offline"), local_ray():
        pass
