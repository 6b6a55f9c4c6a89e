"""The MTP layer of GGUFs from llama.cpp's converter."""

import logging
from contextlib import closing

import pytest

from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import open_checkpoint
from ktctl.engine.runner import Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.runner import load_on_gpu
from ktctl.engine.sampling import Sampling
from ktctl.model.describe import describe_model
from tests.support.converted import MTP_MODELS
from tests.support.torch_runner import PLACE, gpu_runner, random_tokens, relative_error

PROMPT, SETTINGS = random_tokens(14), {"gpu_experts": 64, "draft": "mtp"}


def from_gguf(path, **settings):
    config = EngineConfig(
        path, runner="torch", device="cuda", context=128, chunk_size=64, **SETTINGS, **settings
    )
    return closing(load_on_gpu(config, open_checkpoint(path), PLACE))


def guessed_state(runner):
    cache, sampler = runner.create_cache(), runner.create_sampler(Sampling(), [], None)
    runner.submit([Step(cache, PROMPT, 0, sampler)]).result()
    assert len(runner.guess(cache, 7, 1)) == 1
    return runner.mtp.hidden.flatten()


@pytest.mark.parametrize("name", MTP_MODELS)
def test_it_guesses_as_the_checkpoint_s_does_and_its_cache_is_priced(converted, monkeypatch, name):
    monkeypatch.setattr("ktctl.engine.runners.torch.models.mtp.MTP_METHOD", "bf16")
    with gpu_runner(converted.checkpoint(f"{name}-mtp"), **SETTINGS) as runner:
        expected = guessed_state(runner)
    path = converted.root / f"{name}-mtp-F32.gguf"
    beside = (facts := describe_model(str(path))).mtp_file
    assert bool(beside) == ("mtp-" in MTP_MODELS[name])
    with from_gguf(path, mtp_file=beside and path.with_name(beside.name)) as runner:
        assert relative_error(guessed_state(runner), expected) < 0.1
        tensors = [*runner.kv_tensors(slides=False), *runner.state_tensors()]
        assert spec.memory_items(facts, runner._config, 1000)[1]["KV cache"] == sum(
            each.nbytes for each in tensors
        )


def test_a_file_without_the_layer_is_served_with_a_warning(converted, caplog):
    with caplog.at_level(logging.WARNING), from_gguf(converted.gguf("qwen3_next")) as runner:
        assert not runner.has_mtp
    assert "has no tensor blk.3." in caplog.text
