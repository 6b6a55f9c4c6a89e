"""The engine as its own process."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from ktctl.engine.config import API_KEY_VARIABLE, EngineConfig
from tests.support.fake_engine import greedy, wait_until, write_model

KEY = "key-that-must-not-show"


class Engine:
    def __init__(self, folder, module="tests.support.fake_engine", port=0):
        self.log, self.pause, self.broken = (folder / name for name in ("log", "pause", "broken"))
        self.port = None
        arguments = EngineConfig(folder, folder, port=port).to_arguments()
        variables = {API_KEY_VARIABLE: KEY, "FAKE_PAUSE": str(self.pause), "FAKE_BREAK": str(self.broken)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=Path(__file__).parents[3],
                env=os.environ | variables,
                stderr=log,
                start_new_session=True,
            )

    def wait_for(self, text):
        wait_until(lambda: text in self.log.read_text() or self.process.poll() is not None)
        self.port = re.search(r"port (\d+)", self.log.read_text())[1]

    def request(self, path, body=None):
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"authorization": f"Bearer {KEY}"}
        method = "POST" if body else "GET"
        return httpx.request(method, url, json=body, headers=headers, timeout=None, trust_env=False)

    def complete(self):
        return self.request("/v1/completions", {"prompt": "Hi", "temperature": 0})


@pytest.fixture
def engine(tmp_path):
    engine = Engine(write_model(tmp_path))
    engine.wait_for("Ready")
    yield engine
    with suppress(ProcessLookupError):
        os.killpg(engine.process.pid, signal.SIGKILL)
    engine.process.wait()


def start_held_request(engine, pool):
    engine.pause.touch()
    reply = pool.submit(engine.complete)
    wait_until(lambda: "ktctl_requests_running 1" in engine.request("/metrics").text)
    return reply


def test_sigterm_drains_and_leaves_no_process_and_no_key_behind(engine):
    (child,) = psutil.Process(engine.process.pid).children()
    assert API_KEY_VARIABLE not in child.environ()
    with ThreadPoolExecutor() as pool:
        reply = start_held_request(engine, pool)
        os.killpg(engine.process.pid, signal.SIGTERM)
        engine.wait_for("Stopping")
        engine.pause.unlink()
    assert reply.result().json()["choices"][0]["text"] == bytes(greedy(b"Hi", 16)).decode()
    assert (engine.process.wait(), child.is_running()) == (0, False)
    assert KEY not in engine.log.read_text()


def test_a_second_signal_answers_503_and_stops_even_inside_a_hung_forward_pass(engine):
    with ThreadPoolExecutor() as pool:
        reply = start_held_request(engine, pool)
        engine.process.send_signal(signal.SIGINT)
        engine.wait_for("Stopping")
        engine.process.send_signal(signal.SIGINT)
    assert (reply.result().status_code, engine.process.wait()) == (503, 0)


def test_an_idle_server_never_wakes(engine):
    def switches():
        statuses = [path.read_text() for path in Path(f"/proc/{engine.process.pid}/task").glob("*/status")]
        return re.findall(r"ctxt_switches:\s*(\d+)", "".join(statuses))

    def sleeps_through():
        before = switches()
        time.sleep(0.4)
        return switches() == before

    assert engine.complete().status_code == 200
    assert any(sleeps_through() for _ in range(25))


def test_a_broken_model_answers_500_and_exits_with_the_cause(engine):
    engine.broken.touch()
    assert (engine.complete().status_code, engine.process.wait()) == (500, 1)
    assert re.search(
        r"^error\[engine-model-failed\]: .*device is gone.*\n  fix: ", engine.log.read_text(), re.M
    )


def test_a_port_in_use_is_reported_before_anything_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        engine = Engine(tmp_path, "ktctl.engine", taken.getsockname()[1])
        assert engine.process.wait() == 1
    assert engine.log.read_text().startswith("error[engine-cannot-listen]: ")


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_folder_that_is_no_model_gives_a_finding_and_no_traceback(tmp_path, has_tokenizer):
    engine = Engine(write_model(tmp_path) if has_tokenizer else tmp_path, "ktctl.engine")
    assert engine.process.wait() == 1
    assert re.search(r"^error\[[a-z-]+\]: ", engine.log.read_text(), re.M)
    assert "Traceback" not in engine.log.read_text()
