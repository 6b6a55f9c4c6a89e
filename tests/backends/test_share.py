from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktctl.backends.inventory import Inventory
from ktctl.backends.share import assign_threads, share_of
from ktctl.machine.loading import machine_from_data
from ktctl.profile import Resources
from tests.support.machines import make_machine


def whole(machine):
    return share_of(machine, Resources(), Inventory())


@pytest.mark.parametrize(("pools", "nodes"), [(1, [0]), (2, [0, 2]), (4, [0, 1, 2, 3]), (5, [0, 0, 1, 2, 3])])
def test_pools_take_the_sockets_in_turn(pools, nodes):
    assert [node.id for node in whole(make_machine(sockets=2, nodes=4)).spread_nodes(pools)] == nodes


@given(st.integers(4, 24), st.integers(1, 4), st.integers(1, 8), st.integers(8, 80))
def test_threads_stay_on_their_node_and_share_a_cpu_only_when_they_must(cores, nodes, pools, threads):
    machine = make_machine(cores=cores, nodes=nodes)
    assigned = assign_threads(whole(machine).spread_nodes(pools), threads)
    uses = Counter(cpu for pool in assigned for cpu in pool.cpus)
    assert uses.total() == threads
    assert all(pool.cpus and set(pool.cpus) <= set(machine.nodes[pool.node].cpus) for pool in assigned)
    if pools == nodes and threads <= 2 * cores:
        assert max(uses.values()) == 1
    if pools == nodes and threads <= cores:
        assert max(uses) < cores


def test_performance_cores_come_before_efficiency_cores_and_those_before_siblings():
    cpu = {"physical_cores": 4, "performance_cores": 2, "logical_cpus": 6}
    share = whole(machine_from_data({"cpu": cpu, "memory": {"total_gib": 16}}))
    assert [assign_threads(share.nodes, threads)[0].cpus for threads in (2, 4, 5)] == [
        (0, 1),
        (0, 1, 2, 3),
        (0, 1, 2, 3, 4),
    ]


def test_a_cpu_quota_caps_the_threads():
    machine = machine_from_data({"cpu": {"physical_cores": 64, "quota": 4.5}, "memory": {"total_gib": 16}})
    assert whole(machine).max_threads == 4
