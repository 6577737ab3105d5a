"""Ranks that make their own rows must make the same ones."""

import torch.distributed as distributed

import headrace
from tests.integrations.processes import on_processes


def open_folds(differ):
    distributed.init_process_group("gloo")
    found = []
    for fold in 0, 1, 0, 2 + distributed.get_rank() * differ:
        try:
            found.append(len(headrace.Loader({"sources": [{"n": fold}] * 8, "batch": {"max_rows": 1}})))
        except headrace.UsageError as error:
            found.append(str(error).partition(",")[0])
    return found


def test_a_rank_with_other_rows_is_refused_and_several_data_sets_in_turn_are_not():
    assert on_processes(2, open_folds, False) == [[4] * 4] * 2
    one, other = on_processes(2, open_folds, True)
    assert one[:3] == other[:3] == [4] * 3 and {one[3], other[3]} == {4, "this rank has other rows than another one"}
