import pytest

from headrace.errors import UsageError
from headrace.topology import Topology


def test_batch_sizes_convert_between_split_host_and_job():
    topology = Topology(devices=32, split_size=2, hosts=4)
    assert (topology.splits, topology.infeed) == (16, 4)
    assert (topology.split_to_infeed(8), topology.split_to_global(8), topology.infeed_to_global(32)) == (32, 128, 128)
    assert (topology.global_to_infeed(128), topology.global_to_split(128), topology.global_to_device(128)) == (32, 8, 4)


def test_a_remainder_is_refused_with_the_nearest_sizes_that_divide():
    with pytest.raises(UsageError, match="100 rows do not divide among 16 splits; use 96 or 112"):
        Topology(16).global_to_split(100)


def test_a_batch_is_never_floored_to_nothing():
    with pytest.raises(UsageError, match="among 4 hosts; use 4 rows"):
        Topology(1, hosts=4).split_to_infeed(1)


@pytest.mark.parametrize("arguments", [(0,), (8, 3), (8, 0), (8, 1, -1), (8.0,), (True,), ("8",)])
def test_an_impossible_topology_is_refused(arguments):
    with pytest.raises(UsageError):
        Topology(*arguments)
