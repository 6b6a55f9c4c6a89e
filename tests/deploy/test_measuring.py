"""`bench`, `tune` and the soak script, on a tiny model in the real engine. No clock decides a result."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from ktctl.deploy import bench, hill_climb
from ktctl.deploy.bench import Meter
from ktctl.deploy.metrics import Metrics, read_metrics
from ktctl.deploy.reply import Reply
from ktctl.deploy.server import find_ready_server
from ktctl.planner import neighbours
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import ktctl
from tests.support.deployments import free_port


@pytest.fixture
def profile(tmp_path):
    write_checkpoint(tmp_path / "model")
    port = free_port()
    path = tmp_path / "tiny.yaml"
    path.write_text(
        f"model: ./model\nbackend: bundled\ncontext: 512\nconcurrency: 2\nserver: {{port: {port}}}\n"
        "verify: {known_answer: false}\nplacement: {threads: 1}\n"
    )
    yield path
    ktctl("down", path)


def set_rates(monkeypatch, tok_s):
    """Requests still run, but report `tok_s(settings of the running server)`."""
    measure = Meter.measure

    def measure_at_that_rate(meter, *sizes):
        rate = tok_s(find_ready_server("tiny").run.settings)
        return replace(measure(meter, *sizes), prefill_tok_s=rate, decode_tok_s=rate)

    monkeypatch.setattr(Meter, "measure", measure_at_that_rate)


def test_status_and_bench_show_the_hit_rate_and_the_accepted_drafts(profile, monkeypatch):
    assert ktctl("up", profile, "-d").status == 0
    totals = {"expert_hits": 9, "expert_lookups": 10, "drafted_tokens": 4, "accepted_tokens": 3}
    assert read_metrics(find_ready_server("tiny")).totals.keys() >= {"drafted_tokens", "accepted_tokens"}
    monkeypatch.setattr("ktctl.deploy.status.read_metrics", lambda _: Metrics(totals))
    assert "tiny: 90% of experts were in VRAM, and 75% of drafts were accepted." in ktctl("status").stdout
    count, timings = Reply._count, {"expert_hit_rate": 0.5, "draft_n": 8, "draft_n_accepted": 2}
    monkeypatch.setattr(Reply, "_count", lambda reply, chunk: count(reply, {**chunk, "timings": timings}))
    options = "tiny", "--runs", 1, "-p", 32, "-n", 8
    measured = ktctl("bench", *options, "--json").json["rows"][0]["measured"]
    assert (measured["expert_hit_rate"], measured["draft_acceptance"]) == (0.5, 0.25)
    assert re.search(r"50% +25%", ktctl("bench", *options).stdout)


def test_bench_measures_each_length_beside_the_prediction(profile, monkeypatch):
    assert ktctl("bench", profile).status == 1
    assert ktctl("up", profile, "-d").status == 0

    result = ktctl("bench", "tiny", "--json", "--runs", 2, "-n", 16).json
    rows = result["rows"]
    assert [row["measured"]["prompt_tokens"] for row in rows] == pytest.approx([128, 472], rel=0.05)
    assert all(len(row["runs"]) == 2 and min(row["measured"].values()) > 0 for row in rows)
    assert rows[0]["predicted"]["decode_tok_s"] > rows[1]["predicted"]["decode_tok_s"]

    too_long = ktctl("bench", "tiny", "-p", 500, "--json")
    assert (too_long.status, too_long.json["findings"][0]["id"]) == (2, bench.BEYOND_CONTEXT.id)

    for rate, is_slow in ((1e9, False), (0.5, True)):
        set_rates(monkeypatch, lambda _, rate=rate: rate)
        table = ktctl("bench", "tiny", "-p", 32, "-n", 8).stdout
        assert f"{rate:.1f} ±0%" in table
        assert (bench.SLOWER_THAN_PLANNED.id in table) == is_slow

    profile.write_text(profile.read_text().replace("512", "256"))
    (row,) = ktctl("bench", "tiny", "--json", "-p", 32, "-n", 8).json["rows"]
    assert row["predicted"]["decode_tok_s"] == find_ready_server("tiny").run.predicted["decode_tok_s"]


def test_tune_repairs_the_lock_file_and_leaves_the_server_running_on_it(profile, monkeypatch):
    lock_path, text = profile.with_suffix(".lock"), profile.read_text()
    assert ktctl("pull", profile).status == 0
    lock_path.write_text(lock_path.read_text().replace('"chunk_size": 512', '"chunk_size": 128'))
    assert ktctl("up", profile, "-d", "--json").json["placement"]["chunk_size"] == 128
    set_rates(monkeypatch, lambda settings: settings["placement.chunk_size"])
    # How many thread counts there are to try depends on the machine, and each costs launches.
    monkeypatch.setattr(
        hill_climb, "neighbours", lambda plan: [p for p in neighbours(plan) if p.placement.threads == 1]
    )

    result = ktctl("tune", profile, "--minutes", 60, "--json").json

    assert result["changes"] == [{"key": "chunk_size", "before": 128, "after": 512}]
    assert (result["before"]["decode_tok_s"], result["after"]["decode_tok_s"]) == (128, 512)
    again = ktctl("up", profile, "-d", "--json").json
    assert (again["started"], again["placement"]) == (False, result["placement"])
    assert json.loads(lock_path.read_text())["tuning"]["changes"] == result["changes"]
    assert profile.read_text() == text


def test_an_interrupted_tune_starts_the_server_again(profile, monkeypatch):
    def interrupt(settings):
        raise KeyboardInterrupt

    assert ktctl("up", profile, "-d").status == 0
    set_rates(monkeypatch, interrupt)
    assert ktctl("tune", profile).status == 130
    assert find_ready_server("tiny").run.verified_at


def test_the_soak_passes_a_sound_server_and_fails_wrong_answers(profile, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/soak.py"))
    assert ktctl("up", profile, "-d").status == 0
    server = find_ready_server("tiny")
    assert script["soak"](server, seconds=0.1, rate=1)
    assert "right answer" in capsys.readouterr().out

    traffic = script["Traffic"](server)
    traffic._expected.reverse()
    assert "FAULT: wrong answer" in map(traffic.one, range(10))
