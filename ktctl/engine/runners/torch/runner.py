"""The torch runner: our fused layers on a GPU, and transformers' for other models and on a CPU."""

import os

import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import open_checkpoint
from ktctl.engine.runner import Runner
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.base import TorchRunner
from ktctl.engine.runners.torch.support import NO_CUDA, check_model
from ktctl.findings import KtctlError, has_errors
from ktctl.weights.checkpoint import Checkpoint


def load(config: EngineConfig) -> Runner:
    checkpoint = open_checkpoint(config.model)
    findings = check_model(checkpoint.facts, on_gpu=config.device != "cpu")
    if has_errors(findings):
        raise KtctlError(*findings)
    if config.device == "cpu":
        from ktctl.engine.runners.torch.fallback.cpu import CpuDevice
        from ktctl.engine.runners.torch.fallback.model import FallbackRunner

        return FallbackRunner(config, checkpoint, CpuDevice(config, checkpoint.facts))
    # Otherwise prompts of different lengths leave blocks of VRAM that fit nothing else.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        raise KtctlError(NO_CUDA.finding(f"torch {torch.__version__} finds no CUDA device."))
    torch.set_num_threads(1)  # the cores belong to the experts' workers
    place = torch.device(config.device)
    torch.cuda.set_device(place.index or 0)
    runner = load_on_gpu(config, checkpoint, place)
    runner.swap_space.pin(place)
    return runner


def load_on_gpu(config: EngineConfig, checkpoint: Checkpoint, place: torch.device) -> TorchRunner:
    """The fused runner does without transformers, which takes seconds to import."""
    if spec.is_fused(checkpoint.facts):
        from ktctl.engine.runners.torch.fused import FusedRunner

        return FusedRunner(config, checkpoint, place)
    from ktctl.engine.runners.torch.fallback.gpu import GpuDevice
    from ktctl.engine.runners.torch.fallback.model import FallbackRunner

    return FallbackRunner(config, checkpoint, GpuDevice(config, checkpoint, place))
