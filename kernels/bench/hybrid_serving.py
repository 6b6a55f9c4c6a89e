"""Speed and peak memory of a deployment that `ktctl up` launched, beside its plan."""

import json
import random
import statistics
import string
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from ktctl.deploy.client import Client
from ktctl.machine.gpus import read_graphics
from ktctl.units import MIB

PORT = 30871
_DECODE_TOKENS = 96
_KTCTL = (sys.executable, "-m", "ktctl")


def ktctl(*arguments: object) -> str:
    """Its progress and errors go to our standard error."""
    done = subprocess.run([*_KTCTL, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"ktctl {arguments[0]} failed:\n{done.stdout}")
    return done.stdout


def write_profile(folder: Path, model: Path, placement: dict[str, Any], **settings: Any) -> Path:
    profile = {
        "model": str(model),
        "backend": "bundled",
        "placement": {"method": "int4", **placement},
        "server": {"port": PORT},
        "verify": {"known_answer": False},
        **settings,
    }
    path = folder / f"{model.name}.yaml"
    path.write_text(json.dumps(profile))
    path.with_suffix(".lock").unlink(missing_ok=True)
    return path


def compare_probe() -> dict[str, Any]:
    query = "--query-gpu=name,memory.total,memory.free,compute_cap,driver_version,pcie.link.width.max"
    listed = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    name, total, free, capability, driver, width = listed.splitlines()[0].split(", ")
    graphics = read_graphics()
    gpu = graphics.gpus[0]
    same = (name, float(capability), driver, int(width)) == (
        gpu.name, gpu.compute_capability, graphics.driver.version, gpu.pcie_width
    )  # fmt: skip
    close = abs(int(total) - gpu.memory_bytes / MIB) <= 1 and abs(int(free) - gpu.free_bytes / MIB) <= 1
    return {"nvidia-smi": listed.strip(), "probe": repr(gpu), "agree": same and close}


def measure(profile: Path, prompt_tokens: int, fill_context: bool) -> dict[str, Any]:
    """`up` verifies the server, or fails. `fill_context` adds `verify --full`."""
    plan = json.loads(ktctl("plan", profile, "--json"))
    with _watching_vram() as vram:
        started = time.monotonic()
        try:
            ktctl("up", profile, "-d", "--yes")
            figures = {"up_s": time.monotonic() - started, **_speeds(profile.stem, prompt_tokens)}
            if fill_context:
                full = subprocess.run([*_KTCTL, "verify", profile, "--full"], stdout=sys.stderr)
                figures["full_verify_passed"] = full.returncode == 0
            peak_ram = _peak_ram()
        finally:
            ktctl("down", profile)
    memory = plan["memory"]
    return {
        "placement": plan["placement"],
        **figures,
        "probed_gb_s": json.loads(ktctl("probe", "--json"))["memory"]["measured_gb_s"],
        "predicted_tok_s": [plan["speed"]["decode_tok_s"], plan["speed"]["prefill_tok_s"]],
        "ram_mib": _against(memory["ram_bytes"], peak_ram),
        "vram_mib": _against(sum(memory["vram_bytes"]), max(vram)) if memory["vram_bytes"] else None,
    }


def _speeds(name: str, prompt_tokens: int) -> dict[str, float]:
    client, letters = Client("127.0.0.1", PORT, name), random.Random(0)

    def complete(prompt_length: int, reply_length: int) -> Any:
        prompt = "".join(letters.choices(string.ascii_letters + string.digits, k=prompt_length))
        return client.complete(prompt, max_tokens=reply_length, ignore_eos=True, temperature=1.0)

    short = [complete(16, _DECODE_TOKENS) for _ in range(3)]
    long = [complete(prompt_tokens, tokens) for tokens in (1, 1, _DECODE_TOKENS)]
    return {
        "decode_tok_s": statistics.median(reply.decode_tok_s for reply in short),
        "decode_after_prompt_tok_s": long[-1].decode_tok_s,
        "prefill_tok_s": statistics.median(reply.prompt_tokens / reply.first_token_seconds for reply in long),
    }


def _against(predicted: int, measured: int) -> dict[str, float]:
    return {"predicted": predicted // MIB, "measured": measured // MIB, "ratio": predicted / measured}


def _peak_ram() -> int:
    """The resident high-water marks of the engine and its children."""
    engine = next(
        process
        for process in psutil.process_iter(["cmdline"])
        if {"ktctl.engine", str(PORT)} <= set(process.info["cmdline"] or ())
    )
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in (engine, *engine.children(recursive=True)))
    return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)


@contextmanager
def _watching_vram() -> Iterator[list[int]]:
    """Samples of the VRAM taken since the block began. The engine's allocator keeps what it has taken."""
    samples, stop = [0], threading.Event()

    def free() -> int:
        return sum(gpu.free_bytes for gpu in read_graphics().gpus)

    def watch(before: int) -> None:
        while not stop.wait(1):
            samples.append(before - free())

    threading.Thread(target=watch, args=(free(),), daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()
