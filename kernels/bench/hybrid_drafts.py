"""What guesses cost on a GPU. Random weights make them wrong, which is the worst case for `draft: auto`."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np

from ktctl.engine.config import EngineConfig
from ktctl.engine.job import Job, Task
from ktctl.engine.runner import SamplingRunner, Step
from ktctl.engine.runners.torch.runner import load
from ktctl.engine.sampling import Sampling
from ktctl.engine.scheduler import Scheduler
from ktctl.engine.text.model_files import read_model_files

_SAMPLING = Sampling(temperature=1, top_k=40, top_p=0.95)
_random = np.random.default_rng(0)


def write_mtp_file(model: Path) -> None:
    """Beside a GGUF, with its last layer for the MTP layer."""
    reader = gguf.GGUFReader(model)
    architecture = reader.fields["general.architecture"].contents()
    count, hidden = (
        reader.fields[f"{architecture}.{key}"].contents() for key in ("block_count", "embedding_length")
    )
    writer = gguf.GGUFWriter(model.with_name(f"mtp-{model.stem}-Q4_K.gguf"), architecture)
    for tensor in reader.tensors:
        if tensor.name.startswith(prefix := f"blk.{count - 1}."):
            writer.add_tensor(
                tensor.name.replace(prefix, f"blk.{count}."), tensor.data, raw_dtype=tensor.tensor_type
            )
    for name in ("enorm", "hnorm", "shared_head_norm"):
        writer.add_tensor(f"blk.{count}.nextn.{name}.weight", np.ones(hidden, np.float32))
    writer.add_tensor(f"blk.{count}.nextn.eh_proj.weight", np.eye(hidden, 2 * hidden, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(config: EngineConfig, beside_off: bool) -> dict[str, Any]:
    with closing(load(config)) as runner:
        figures = {"draft": config.draft, **_passes(runner, config)}
        if beside_off:
            with closing(load(off := replace(config, draft="off"))) as plain:
                tokenizer = read_model_files(config.model, None, "").tokenizer
                schedulers = Scheduler(plain, off), Scheduler(runner, config)
                turns = [[_decode_tok_s(each, tokenizer) for each in schedulers] for _ in range(5)]
            figures["off_tok_s"], figures["auto_tok_s"] = map(median, zip(*turns, strict=True))
            figures["drafted"] = schedulers[1].totals.drafted_tokens
    return figures


def _passes(runner: Any, config: EngineConfig) -> dict[str, Any]:
    """Each is timed from the call to its draws, on tokens that it has not seen."""
    assert isinstance(runner, SamplingRunner)
    cache, sampler = runner.create_cache(), runner.create_sampler(_SAMPLING, [], None)

    def check(count: int) -> None:
        runner.check(Step(cache, _random.integers(runner.vocab_size, size=count).tolist(), 0, sampler))

    for _ in range(300):
        check(1)
    before = runner.expert_hits
    figures: dict[str, Any] = {"pass_ms": {count: _mean_ms(partial(check, count)) for count in (1, 2, 4, 8)}}
    if config.expert_cache == "on":
        hits, lookups = np.subtract(runner.expert_hits, before)
        figures["hit_rate"] = hits / lookups
    if runner.has_mtp:
        figures["guess_ms"] = {count: _mean_ms(partial(runner.guess, cache, 5, count)) for count in (1, 3)}
    runner.release_cache(cache)
    runner.release_sampler(sampler)
    return figures


def _mean_ms(call: Callable[[], object], repeats: int = 80) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1000 * (time.perf_counter() - started) / repeats


def _decode_tok_s(scheduler: Scheduler, tokenizer: Any) -> float:
    job = Job(Task(_random.integers(32, 94, 2000).tolist(), 400, _SAMPLING), tokenizer, lambda *_: None)
    scheduler.submit([job])
    while scheduler.waiting or scheduler.running:
        scheduler.step()
    return (job.num_generated - 1) / (job.finished_at - job.prefilled_at)
