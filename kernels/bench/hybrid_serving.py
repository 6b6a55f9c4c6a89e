"""Speed and peak memory of a deployment that `ktctl up` launched, beside its plan."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import psutil
import race

from ktctl.machine.gpus import read_gpus
from ktctl.units import MIB

PORT = 30871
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
    found = read_gpus()
    gpu = found.gpus[0]
    same = (name, float(capability), driver, int(width)) == (
        gpu.name, gpu.compute_capability, found.driver.version, gpu.pcie_width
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
            figures = {"up_s": time.monotonic() - started, **race.alone(PORT, prompt_tokens)}
            if json.loads(profile.read_text()).get("concurrency", 1) > 1:
                figures["together_tok_s"] = race.together(PORT)
            if plan["placement"]["resident_experts"] is not None:
                figures["slots"] = httpx2.post(
                    f"http://127.0.0.1:{PORT}/expert-cache/check", trust_env=False, timeout=60
                ).json()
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


def measure_llama_cpp(server: Path, gguf: Path) -> dict[str, Any]:
    """With every layer in VRAM, at its best settings: one slot for a lone request, and eight for eight."""
    started = time.monotonic()
    with _llama_server(server, gguf, "-t 14 -np 1 -ub 4096"):
        figures = {"up_s": time.monotonic() - started, **race.alone(PORT)}
    with _llama_server(server, gguf, "-t 14 -np 8 -ub 4096"):
        return figures | {"together_tok_s": race.together(PORT)}


def measure_llama_cache(server: Path, gguf: Path, mib: int, threads: int, share: float) -> dict[str, Any]:
    options = f"-t {threads} -np 1 -ub 2048 -cmoe --moe-cache-mib {mib} --moe-cache-cpu-share {share}"
    with _watching_vram() as vram, _llama_server(server, gguf, options):
        figures = race.alone(PORT) if threads > 6 else race.decoding(PORT)
    return {"options": options, **figures, "vram_mib": max(vram) // MIB}


@contextmanager
def _llama_server(server: Path, gguf: Path, options: str) -> Iterator[None]:
    options += f" -ngl 99 -fa on -c 32768 -b 4096 -lm none --port {PORT}"
    with subprocess.Popen(
        [server, "-m", gguf, *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_ready():
                if process.poll() is not None:
                    raise SystemExit(f"{server} -m {gguf} {options} ended with status {process.returncode}.")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def _is_ready() -> bool:
    try:
        return httpx2.get(f"http://127.0.0.1:{PORT}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


def _against(predicted: int, measured: int) -> dict[str, float]:
    return {"predicted": predicted // MIB, "measured": measured // MIB, "ratio": predicted / measured}


def _peak_ram() -> int:
    """The resident high-water marks of the server and its children."""
    engine = next(
        process
        for process in psutil.process_iter(["cmdline"])
        if {"--port", str(PORT)} <= set(process.info["cmdline"] or ())
    )
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in (engine, *engine.children(recursive=True)))
    return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)


@contextmanager
def _watching_vram() -> Iterator[list[int]]:
    """Samples of the VRAM taken since the block began. The engine's allocator keeps what it has taken."""
    samples, stop = [0], threading.Event()

    def free() -> int:
        return sum(gpu.free_bytes for gpu in read_gpus().gpus)

    def watch(before: int) -> None:
        while not stop.wait(0.2):
            samples.append(before - free())

    threading.Thread(target=watch, args=(free(),), daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()
