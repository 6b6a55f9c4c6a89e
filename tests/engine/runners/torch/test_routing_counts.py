import json

import pytest
import torch

from ktctl.engine.runners.torch.routing_counts import RoutingCounts


def open_counts(path):
    return RoutingCounts(path, 2, 4, torch.device("cpu"))


def test_counts_add_up_over_runs_and_skip_filler(tmp_path):
    path = tmp_path / "counts.json"
    for ids in ([[3, 1], [0, 2]], [[3, 2], [0, 1]]):
        counts = open_counts(path)
        counts.add(1, torch.tensor(ids), torch.tensor([[1], [0]]))
        counts.save()
    assert json.loads(path.read_text()) == {"format_version": 1, "counts": [[0, 0, 0, 0], [0, 1, 1, 2]]}
    assert [open_counts(path).busiest_first(layer) for layer in (0, 1)] == [[0, 1, 2, 3], [3, 1, 2, 0]]


@pytest.mark.parametrize("counts", ["[[1, 2]]", '"many"', "[[1], [2, 3]]", "[[1"])
def test_unusable_counts_are_replaced_with_a_warning(tmp_path, caplog, counts):
    path = tmp_path / "counts.json"
    path.write_text(f'{{"format_version": 1, "counts": {counts}}}')
    open_counts(path).save()
    assert str(path) in caplog.text
    assert json.loads(path.read_text())["counts"] == [[0] * 4] * 2


def test_a_newer_file_is_left_alone(tmp_path):
    path = tmp_path / "counts.json"
    path.write_text('{"format_version": 2}')
    open_counts(path).save()
    assert path.read_text() == '{"format_version": 2}'


def test_an_unwritable_place_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    open_counts(tmp_path / "file" / "counts.json").save()
    assert "not saved" in caplog.text


def test_hits_are_this_runs_choices_of_the_experts_that_were_busiest_before(tmp_path, monkeypatch):
    monkeypatch.setattr("ktctl.engine.runners.torch.routing_counts._TALLY_INTERVAL_SECONDS", 0)
    earlier = RoutingCounts(tmp_path / "counts.json", 1, 4, torch.device("cpu"))
    earlier.counts[0, 2] = 9
    earlier.save()
    counts = RoutingCounts(tmp_path / "counts.json", 1, 4, torch.device("cpu"))
    counts.tallies = True
    counts.counts[0] += torch.tensor([1, 0, 3, 4])
    counts.save_if_due()
    assert counts.tally(1) == (3, 8)
