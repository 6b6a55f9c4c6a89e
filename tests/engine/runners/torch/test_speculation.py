"""Guesses on the fused layers: checking them, taking them back, and the MTP layer that makes them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from ktctl.engine.grammar.matching import Vocabulary
from ktctl.engine.job import Job, Task
from ktctl.engine.runner import Step
from ktctl.engine.sampling import Sampling
from ktctl.engine.scheduler import Scheduler
from tests.engine.test_drafting import fix_cost
from tests.engine.test_scheduler import TOKENIZER
from tests.support.families import write_family
from tests.support.mtp import write_with_mtp
from tests.support.torch_runner import gpu_runner, random_tokens, relative_error

PROMPT, GREEDY = random_tokens(12), Sampling(temperature=0)
TOLERANCE = 0.1  # for the worst token, in bfloat16
ALL = {"gpu_experts": 64, "draft": "ngram"}


def generate(runner, sampling, count, guess=None, draft=None, **task):
    """`guess` gives a draft for the tokens so far."""
    config = replace(runner._config, draft=draft or ("ngram" if guess else "off"))
    scheduler, pieces = Scheduler(runner, config), []
    fix_cost(scheduler, 0.05)
    job = Job(Task(PROMPT, count, sampling, **task), TOKENIZER, lambda _, new, __: pieces.extend(new))
    if guess:
        job.drafter = SimpleNamespace(draft=lambda tokens, most, _: guess(tokens)[:most])
    scheduler.submit([job])
    while scheduler.waiting or scheduler.running:
        scheduler.step()
    for cache in list(runner.caches):
        runner.release_cache(cache)
    assert not job.error
    return job, pieces


def partly_right(expected):
    """Drafts of every length, which go wrong at every place."""

    def guess(tokens):
        draft = [*expected[len(tokens) :], *[5] * 7][: 1 + len(tokens) * 3 % 7]
        return [token + (index == len(tokens) % 4) for index, token in enumerate(draft)]

    return guess


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen4_exp_text"])
def test_guesses_change_no_bit_of_a_score(tmp_path, family):
    sampling = Sampling(temperature=0.8, frequency_penalty=0.5, repetition_penalty=1.2, seed=3)
    with gpu_runner(write_family(tmp_path / "model", family), **ALL) as runner:
        plain, expected = generate(runner, sampling, 12, top_logprobs=2)
        drafted, pieces = generate(runner, sampling, 12, partly_right(plain.tokens), top_logprobs=2)
    assert pieces == expected
    assert 0 < drafted.accepted < drafted.drafted


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    with gpu_runner(write_family(tmp_path_factory.mktemp("next") / "model", "qwen3_next"), **ALL) as runner:
        yield runner


def test_guesses_keep_to_a_grammar_and_to_stop_strings(recurrent):
    vocabulary = Vocabulary(TOKENIZER, recurrent.vocab_size, (), [0])
    task = {"matcher": vocabulary.matcher("start: /([a-c][0-3])+/", "")}
    plain, expected = generate(recurrent, GREEDY, 10, **task)
    drafted, pieces = generate(recurrent, GREEDY, 10, partly_right(plain.tokens), **task)
    assert (pieces, drafted.accepted > 0) == (expected, True)
    task["stop_strings"] = [(text := "".join(piece.text for piece in expected))[3:6]]
    stopped, pieces = generate(recurrent, GREEDY, 10, lambda tokens: plain.tokens[len(tokens) :], **task)
    assert "".join(piece.text for piece in pieces) == text.partition(text[3:6])[0]
    assert stopped.computed == len(stopped.tokens) - 1


@torch.inference_mode()
def test_a_token_after_a_right_guess_keeps_its_distribution(tmp_path):
    """The sampler alone, on the logits of one pass. The guess was counted, so it is penalized."""
    with gpu_runner(write_family(tmp_path / "model", "qwen3_moe"), **ALL) as runner:
        samplers, batch = runner._samplers, runner._buffers.view(2, 1, has_guesses=True)
        logits, counts = batch.rotations.new_full((2, runner.vocab_size), -30), np.zeros((2, 4))
        logits[:, :4] = logits.new_tensor(rows := np.array([[1.0, 0, 0, -1], [1.5, 1, 0, 0.5]]))
        for seed in range(600):
            sampler = runner.create_sampler(Sampling(presence_penalty=1, seed=seed), [], None)
            cache = SimpleNamespace(length=2, state=0, pages=[], window_pages=[])
            runner._buffers.upload(0, [Step(0, [9, 0], 0, sampler)], [cache], 2)
            samplers.draw(batch, logits)
            first, second = samplers.drawn[:2, 0].tolist()
            counts[0, first] += 1
            counts[1, second] += first == 0
            assert (second < 0) == (first != 0)
            runner.release_sampler(sampler)
    for seen, weights in zip(counts, np.exp(rows - [[0, 0, 0, 0], [1, 0, 0, 0]]), strict=True):
        assert chisquare(seen, weights / weights.sum() * seen.sum()).pvalue > 0.001


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3"])
def test_the_mtp_layer_guesses_as_transformers_layers_do(tmp_path, monkeypatch, family):
    monkeypatch.setattr("ktctl.engine.runners.torch.models.mtp.MTP_METHOD", "bf16")
    folder, reference = write_with_mtp(tmp_path / "model", family, choose_all=True)
    with gpu_runner(folder, gpu_experts=64, draft="mtp") as runner:
        cache, sampler = runner.create_cache(), runner.create_sampler(GREEDY, PROMPT, None)
        tokens = [*PROMPT, runner.submit([Step(cache, PROMPT, 0, sampler)]).result()[1][0].token]
        for _ in range(2):  # the second time after a rejection
            guesses = runner.guess(cache, tokens[-1], 3)
            expected = reference.hidden_states(tokens, guesses)
            assert relative_error(runner.mtp.hidden[0], expected[-1]) < TOLERANCE
            assert all(
                guess in top
                for guess, top in zip(guesses, reference.logits(expected).topk(2).indices, strict=True)
            )
            tokens.append(runner.check(Step(cache, [tokens[-1], *guesses], 0, sampler))[0].token)
            runner.take_back(cache, 3)


def test_mtp_changes_no_token(tmp_path):
    folder, _ = write_with_mtp(tmp_path / "model", "qwen3_next")
    with gpu_runner(folder, gpu_experts=64, draft="mtp") as runner:
        (plain, _), (drafted, _) = (generate(runner, GREEDY, 6, draft=each) for each in ("off", "mtp"))
        assert (drafted.tokens, drafted.drafted > 0) == (plain.tokens, True)
