"""Measures the figures of docs/hybrid.md, expert-cache.md and drafts.md, on a real model's shape.

    PYTHONPATH=. python kernels/bench/hybrid.py FOLDER [CHECK ...] [--shape qwen3.5-35b] [--rehearse]

FOLDER takes 50 GiB, and what is already in it is used again. Each figure is printed as a line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import hybrid_checkpoint
import hybrid_serving
import numpy as np

from ktctl.engine.config import EngineConfig

Figures = Iterator[dict[str, Any]]


class Bench:
    """A rehearsal takes a tiny model, and needs no GPU."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._folder = options.folder.resolve() / options.shape
        self._rehearse = options.rehearse
        self._server, self._gguf, self._trace = options.llama_server, options.gguf, options.trace
        self._size = (
            hybrid_checkpoint.REHEARSAL_SIZE if options.rehearse else hybrid_checkpoint.SHAPES[options.shape]
        )

    def probe(self) -> Figures:
        yield hybrid_serving.compare_probe()

    def logits(self) -> Figures:
        yield from self._logits(self._model("three-layers", num_hidden_layers=3))

    def logits_fp8(self) -> Figures:
        """With attention's matrices 8-bit as well."""
        yield from self._logits(self._model("three-layers-fp8", fp8_attention=True, num_hidden_layers=3))

    def floor(self) -> Figures:
        import hybrid_floor

        yield hybrid_floor.measure(self._engine_config(self._profile(self._model(), {"gpu_experts": 0})))

    def no_gpu_experts(self) -> Figures:
        yield self._serve({"gpu_experts": 0}, fill_context=True)

    def vram_12(self) -> Figures:
        yield self._serve({"expert_cache": "off"}, resources={"vram_gib": 12})

    def vram_24(self) -> Figures:
        yield self._serve({"expert_cache": "off"}, resources={"vram_gib": 24})

    def all_gpu_experts(self) -> Figures:
        yield self._serve({"gpu_experts": self._size["num_experts"]}, concurrency=8, context=32768)

    def gguf(self) -> Figures:
        if self._gguf:
            yield self._serve_gguf({"gpu_experts": self._size["num_experts"]}, concurrency=8)

    def llama_cpp(self) -> Figures:
        if self._gguf and self._server:
            yield hybrid_serving.measure_llama_cpp(self._server, self._gguf)

    def cache_12(self) -> Figures:
        if self._gguf:
            yield self._serve_gguf({}, resources={"vram_gib": 12})

    def cache_8(self) -> Figures:
        if self._gguf:
            yield self._serve_gguf({"threads": 6}, resources={"vram_gib": 8})

    def llama_cpp_cache(self) -> Figures:
        """Its cache takes what its other buffers leave of 12 and of 8 GiB. A CPU's share is tried in 8."""
        mib = hybrid_checkpoint.LLAMA_CACHE_MIB[self._folder.name]
        for size, threads, share in ((mib, 14, 0), (mib - 4096, 6, 0), (mib - 4096, 6, 0.5)):
            if self._gguf and self._server:
                yield hybrid_serving.measure_llama_cache(self._server, self._gguf, size, threads, share)

    def llama_cpp_planned(self) -> Figures:
        """As `ktctl up` runs it."""
        for cache in ("on", "off") if self._gguf and self._server else ():
            settings = {"backend": "llama.cpp", "runtime": {"path": str(self._server)}}
            yield self._serve_gguf({"expert_cache": cache}, resources={"vram_gib": 12}, **settings)

    def drafts(self) -> Figures:
        import hybrid_drafts

        if self._gguf:
            placement = {"gpu_experts": self._size["num_experts"]}
            yield hybrid_drafts.measure(self._engine_config(self._gguf_profile(placement)), beside_off=True)

    def drafts_12(self) -> Figures:
        import hybrid_drafts

        if self._gguf:
            profile = self._gguf_profile({}, resources={"vram_gib": 12})
            yield hybrid_drafts.measure(self._engine_config(profile), beside_off=False)

    def mtp(self) -> Figures:
        import hybrid_drafts

        if self._gguf:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                (link := Path(folder, self._gguf.name)).symlink_to(self._gguf.resolve())
                hybrid_drafts.write_mtp_file(link)
                placement = {"gpu_experts": self._size["num_experts"], "draft": "mtp"}
                config = self._engine_config(self._gguf_profile(placement, link))
                yield hybrid_drafts.measure(config, beside_off=True)

    def trace(self) -> Figures:
        import hybrid_trace

        if self._gguf and self._trace:
            trace = np.load(self._trace)
            placement = {"gpu_experts": int(trace.max() + 1) // 4, "expert_cache": "on"}
            yield hybrid_trace.measure(self._engine_config(self._gguf_profile(placement)), trace)

    def _serve_gguf(self, placement: dict[str, Any], **settings: Any) -> dict[str, Any]:
        return hybrid_serving.measure(self._gguf_profile(placement, **settings), 8192, fill_context=False)

    def _gguf_profile(self, placement: dict[str, Any], file: Path | None = None, **settings: Any) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        placement = {"method": "auto", **placement}
        return hybrid_serving.write_profile(
            self._folder, file or self._gguf, placement, context=32768, **settings
        )

    def _logits(self, model: Path) -> Figures:
        import hybrid_logits

        profile = self._profile(model, {"gpu_experts": 0, "chunk_size": 1024}, context=2048)
        yield from hybrid_logits.compare(replace(self._engine_config(profile), dense_method="auto"))

    def _serve(
        self, placement: dict[str, Any], fill_context: bool = False, **settings: Any
    ) -> dict[str, Any]:
        profile = self._profile(self._model(), placement, **settings)
        return hybrid_serving.measure(profile, 256 if self._rehearse else 8192, fill_context)

    def _model(self, name: str = "full", fp8_attention: bool = False, **changes: int) -> Path:
        folder = self._folder / name
        if not (folder / "config.json").exists():
            hybrid_checkpoint.write(folder, self._size | changes, fp8_attention)
        return folder

    def _profile(self, model: Path, placement: dict[str, Any], **settings: Any) -> Path:
        if self._rehearse:
            placement = {"chunk_size": 1024}
        profile = hybrid_serving.write_profile(self._folder, model, placement, **settings)
        hybrid_serving.ktctl("pull", profile, "--yes")
        return profile

    def _engine_config(self, profile: Path) -> EngineConfig:
        """What `up` would launch, less the routing counts, which would make one run depend on another."""
        command = json.loads(hybrid_serving.ktctl("plan", profile, "--json"))["command"]
        config = EngineConfig.from_arguments(command[command.index("ktctl.engine") + 1 :])
        return replace(config, routing_counts=None)


CHECKS = [name for name, value in vars(Bench).items() if callable(value) and not name.startswith("_")]


def report(check: Callable[[], Figures]) -> None:
    started = time.monotonic()
    for figures in check():
        line = {"check": check.__name__, "at_s": round(time.monotonic() - started), **figures}
        rounded = json.loads(json.dumps(line), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(json.dumps(rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help=Bench.__doc__)
    parser.add_argument("--shape", choices=hybrid_checkpoint.SHAPES, default="qwen3-30b")
    parser.add_argument("--llama-server", type=Path, help="a CUDA build, for the checks of llama_cpp")
    parser.add_argument(
        "--gguf", type=Path, help="a 4-bit file of the same shape, for the checks from gguf on"
    )
    parser.add_argument("--trace", type=Path, help="as cache_policies.py takes, for the check trace")
    options = parser.parse_intermixed_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    os.environ["KTCTL_HOME"] = str(options.folder.resolve() / "home")
    bench, failed = Bench(options), []
    for name in options.checks or CHECKS:
        # A process each, so that one check's memory and CUDA context are not counted in the next.
        process = multiprocessing.Process(target=report, args=(getattr(bench, name),))
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
