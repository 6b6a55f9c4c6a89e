"""The engine's command line: the bundled backend writes it and the engine process reads it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from ktctl.machine.cpulist import format_cpulist, parse_cpulist

API_KEY_VARIABLE = "KTCTL_API_KEY"


@dataclass(frozen=True)
class EngineConfig:
    model: Path  # a GGUF, or the checkpoint: config, tokenizer and, for `torch`, the dense weights
    weights: Path | None = None  # the checkpoint's conversion
    served_name: str = "model"
    aliases: str = ""  # its other names, separated by commas
    runner: str = "native"
    host: str = "127.0.0.1"
    port: int = 30000
    cors_origins: str = ""  # of pages that may call it besides loopback's, separated by commas
    api_keys_file: Path | None = None
    context: int = 4096
    concurrency: int = 1
    chunk_size: int = 512
    kv_tokens: int = 0  # one pool for all requests; 0 is a whole context for each
    prefix_cache_tokens: int = 0  # room for finished requests, beyond that
    cache_ram_mib: int = 0  # for idle conversations that the pool has no room for
    saved_cache: Path | None = None  # where they are kept between runs
    saved_cache_mib: int = 0
    draft: str = ""  # `ngram` guesses tokens from the text so far, and `mtp` with the model's MTP layer too
    draft_tokens: int | None = None
    mtp_file: Path | None = None  # a GGUF of the MTP layer, for a model that lacks it
    pools: str = ""  # see `format_pools`; empty is one pool of every usable CPU
    isa: str = "auto"
    device: str = "cpu"  # `cuda` puts the torch runner's dense layers on the first visible GPU
    gpu_experts: int = 0
    expert_cache: str = ""  # `on` makes the room of `gpu_experts` a cache
    resident_experts: int = 0  # of `gpu_experts`, those that stay in the cache and take no RAM
    cache_misses: str = ""  # `copy` all, `split` them with the CPU, or by default whichever measures faster
    gpu_prefill_threshold: int = 0
    dense_method: str = "auto"  # on a GPU; `auto` is the checkpoint's own, bf16 or fp8
    kv_cache: str = "bf16"  # on a GPU; a runner on the CPU has its own type
    routing_counts: Path | None = None  # where expert use is kept between runs
    chat_template: Path | None = None  # in place of the checkpoint's
    sampling: str = ""  # a JSON object: defaults for requests, laid over the checkpoint's

    def to_arguments(self) -> list[str]:
        values = {_flag(field.name): getattr(self, field.name) for field in fields(self)}
        return [str(part) for pair in values.items() if pair[1] not in (None, "") for part in pair]

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "EngineConfig":
        parser = argparse.ArgumentParser(
            prog="python -m ktctl.engine", allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        for field in fields(cls):
            kind = int if field.type in (int, int | None) else str if field.type is str else Path
            parser.add_argument(_flag(field.name), type=kind, required=field.type is Path)
        # The exports of 0.1.0 may pass this. The engine runs none of a model's code either way.
        parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)
        options = vars(parser.parse_args(arguments))
        options.pop("trust_remote_code", None)
        return cls(**options)


@dataclass(frozen=True)
class Pool:
    """Worker threads that share a NUMA node, one on each CPU."""

    node: int | None  # None leaves the memory unbound
    cpus: tuple[int, ...]


def format_pools(pools: Sequence[Pool]) -> str:
    """`0:0-15/1:16-31`: each pool as its node, a colon and its CPUs."""
    return "/".join(
        ("" if pool.node is None else f"{pool.node}:") + format_cpulist(pool.cpus) for pool in pools
    )


def parse_pools(text: str) -> list[Pool]:
    parts = (part.rpartition(":") for part in text.split("/") if part)
    return [Pool(int(node) if node else None, tuple(parse_cpulist(cpus))) for node, _, cpus in parts]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
