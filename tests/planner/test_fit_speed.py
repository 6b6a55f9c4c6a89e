"""scripts/fit_speed.py, on deployments whose speeds come from known constants."""

import json
import re
import runpy
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

from ktctl.model import catalogue
from tests.support.plans import QWEN_30B

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fit_speed.py"))


def deployment(peak_gb_s, threads):
    cpu = {"model": "Xeon", "sockets": 1, "physical_cores": 32, "numa_nodes": 1, "isa": ["avx512_vnni"]}
    unstated = dict.fromkeys(("pools", "gpu_experts", "tp", "chunk", "context"))
    return {
        "id": f"{peak_gb_s}-{threads}",
        "backend": "llama.cpp",
        "model": "qwen",
        "cpu": {**cpu, "memory_gib": None, "memory_peak_gb_s": peak_gb_s},
        "gpus": [],
        "params": {"method": "Q8_0", "threads": threads, "other": {}, **unstated},
        "measured": dict.fromkeys(("decode_tok_s", "prefill_tok_s", "prefill_tokens", "ram_gib", "vram_gib")),
    }


def test_it_recovers_the_constants_that_made_the_data(tmp_path, monkeypatch, capsys):
    (tmp_path / "models/qwen").mkdir(parents=True)
    (tmp_path / "models/qwen/config.json").write_text(json.dumps(dict(catalogue.find(QWEN_30B).facts.config)))
    rows = [deployment(*pair) for pair in product((40, 100, 400), (2, 8, 32))]
    for row in rows:
        timing = SCRIPT["plan_of"](row, tmp_path / "models").timing
        constants = replace(timing.constants, memory_share=0.5, core_gb_s=5, cpu_layer_us=80)
        row["measured"]["decode_tok_s"] = replace(timing, constants=constants).speed().decode_tok_s
    (tmp_path / "deployments.jsonl").write_text("\n".join(map(json.dumps, rows)))

    monkeypatch.setattr(sys, "argv", ["fit_speed.py", str(tmp_path / "deployments.jsonl")])
    SCRIPT["main"]()

    printed = capsys.readouterr().out
    assert 0.48 < float(re.search(r"memory_share=([\d.]+)", printed)[1]) < 0.53
    assert 4.8 < float(re.search(r"core_gb_s=([\d.]+)", printed)[1]) < 5.3
    assert int(re.search(r"decode median error (\d+)% of 9", printed)[1]) <= 3
