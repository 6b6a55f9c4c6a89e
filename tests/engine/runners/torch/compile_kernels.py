"""Compiles the kernels at real models' sizes for a compute capability, with no GPU. Prints what they need."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels import launch
from ktctl.engine.runners.torch.kernels.attention import KvStore, Scoring
from ktctl.engine.runners.torch.kernels.delta_chunks import run_chunks
from ktctl.engine.runners.torch.kernels.flash_attention import Lookup, flash_attend
from ktctl.model.facts import DeltaNet

_CACHE = {"PAGE_TOKENS": 64}
# The variants with the most shared memory, and each decoder once. NVRTC refuses over 48 KiB.
CUDA_KERNELS = [
    ("gemv.cu", {"ENCODING": "Int4", "INDEXING": "kChoices", "OUTPUT": "kResidual", "UNROLL": 3,
    "TOKENS": 8, "BLOCKS": 1, "COLUMNS": 768, "PARTS": 2, "OWN_PARTS": 2, "TOP_K": 8}),
    ("gemm.cu", {"ENCODING": "Int8", "OUTPUT": "kGated", "TILE": 64, "WARPS": 4, "BLOCKS": 2}),
    *(("dequantize.cu", {"ENCODING": name}) for name in ("Fp8", "Q5_K", "Nvfp4")),
    ("residual.cu", {}),
    ("routing.cu", {"EXPERTS_PER_LANE": 16}),
    ("rope.cu", {**_CACHE, "KV": "KvFp8", "QUADS": 2}),
    ("attention.cu", {**_CACHE, "KV": "KvFp8", "KEY": 256, "VALUE": 256, "LATENT": 0, "WARPS": 8}),
    ("delta_net.cu", {"KEY_HEADS": 16, "VALUE_HEADS": 32, "KEY": 128, "VALUE": 128, "TAPS": 4, "RING": 16,
                      "TILED_OUTPUT": 1,
    "SNAPSHOT_MARGIN": 8}),
    ("expert_cache.cu", {"THREADS": 1024, "SLOTS_PER_THREAD": 24}),
    ("float_router.cu", {}),
    ("hyper_connections.cu", {}),
    ("indexer.cu", {**_CACHE, "HEADS": 4, "DIM": 256, "POOL": 4}),
    ("ngrams.cu", {}),
    ("sampling.cu", {"RUN": 256, "MASKS": 8}),
]  # fmt: skip


def compile_in_place_of_launching(capability):
    def describe_card(launcher):
        launcher.multiprocessors, launcher.has_large_shared_memory = 80, capability == 90

    launch.Launcher.__init__ = describe_card
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    run = JITFunction.run

    def report(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        needs = {"shared_bytes": compiled.metadata.shared, "fp8_units": "e4m3x2" in compiled.asm["ptx"]}
        print(json.dumps({"kernel": kernel.__name__, **needs}))

    JITFunction.run = report


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32)


def launch_triton_kernels():
    batch = Batch(integers(128, 3), integers(1, 5), integers(1, 8), None, None)
    for kind, key, value in (
        ("bf16", 128, 128),
        ("fp8", 256, 256),
        ("bf16", 256, 256),
        ("int8", 64, 512),
        ("bf16", 64, 512),
    ):
        store = KvStore.allocate(kind, 1, 1, (key, value), torch.device("cpu"))
        lookup, latent = Lookup(batch.pages, 64, batch.positions, batch.sequences), halves(128, 16, value)
        flash_attend(halves(128, 16, key), latent if key != value else None, store, lookup, Scoring(0.1))
    shape = DeltaNet(16, 32, 128, 128, 4, tiled_output=True)
    run_chunks(shape, batch, halves(128, 8192), torch.empty(128, 32, 2), torch.empty(1), halves(128, 4096))


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]))
    launch_triton_kernels()
    for file, macros in CUDA_KERNELS:
        launch.compile_source(file, tuple(macros.items()), int(sys.argv[1]))
        print(json.dumps({"kernel": file, "shared_bytes": 0, "fp8_units": False}))
