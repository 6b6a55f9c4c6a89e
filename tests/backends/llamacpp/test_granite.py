"""The real model on a real llama-server, from its checkpoint on."""

import json
import socket

import psutil
import pytest

from tests.support.cli import ktctl
from tests.support.outside import CACHE, llama_server
from tests.support.plans import GRANITE

KEY = "a-key-that-must-not-show"


@pytest.mark.granite
def test_up_converts_quantizes_and_serves(tmp_path, ktctl_home, monkeypatch):
    (CACHE / "runtimes").mkdir(parents=True, exist_ok=True)
    (ktctl_home / "runtimes").symlink_to(CACHE / "runtimes")  # so that the converter is fetched once
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    profile = tmp_path / "granite.yaml"
    settings = {
        "model": GRANITE,
        "backend": "llama.cpp",
        "context": 2048,
        "placement": {"method": "q4_0"},
        "runtime": {"path": llama_server()},
        "server": {"port": port, "api_key_env": "MY_KEY"},
    }
    profile.write_text(json.dumps(settings))
    try:
        started = ktctl("up", profile, "-d", "--yes")
        assert started.status == 0, started.stderr
        assert (
            "Paris"
            in ktctl(
                "chat", "granite", "What is the capital of France? Answer in one word.", "--temperature", "0"
            ).stdout
        )
        [server] = [
            each for each in psutil.process_iter(["cmdline"]) if str(port) in (each.info["cmdline"] or ())
        ]
        assert KEY not in " ".join(server.cmdline()) + ktctl("logs", "granite").stdout
        predicted = ktctl("plan", profile, "--json").json["memory"]["ram_bytes"]
        assert server.memory_info().rss == pytest.approx(predicted, rel=0.15)
    finally:
        ktctl("down", "granite")
    [stored] = (ktctl_home / "weights").glob("*/*.gguf")
    stored.unlink()
