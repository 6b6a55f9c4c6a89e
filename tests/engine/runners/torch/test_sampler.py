"""Sampling on the GPU against the rules on the host, and the scheduler's decoding ahead."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from ktctl.engine.grammar.matching import Vocabulary
from ktctl.engine.job import Job, Task
from ktctl.engine.runner import Step
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.sampler import Samplers
from ktctl.engine.sampling import Sampler, Sampling, score
from ktctl.engine.scheduler import Scheduler
from ktctl.engine.text.tokenizer import Tokenizer
from tests.support.fake_engine import byte_tokenizer
from tests.support.families import write_family
from tests.support.torch_runner import PLACE, gpu_runner, random_tokens

VOCABULARY = 1500
LOGITS = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) * 3


def draw(samplers, sampler, logits, positions):
    """A draw for each position."""
    tokens = torch.tensor([(0, position, 0) for position in positions], dtype=torch.int32, device=PLACE)
    sequences = torch.tensor(
        [(0, 1, 0, sampler, row) for row in range(len(tokens))], dtype=torch.int32, device=PLACE
    )
    samplers.draw(
        Batch(tokens, sequences, None, None, None), torch.tensor(logits, device=PLACE).repeat(len(tokens), 1)
    )
    return samplers.drawn[: len(tokens), 0].tolist()


def probabilities(settings):
    weights = np.exp((LOGITS.astype(float) - LOGITS.max()) / settings.temperature)
    order = np.argsort(-weights)[: settings.top_k or None]
    order = order[: np.searchsorted(np.cumsum(weights[order]), settings.top_p * weights[order].sum()) + 1]
    order = order[weights[order] >= settings.min_p]
    return dict(zip(order.tolist(), weights[order] / weights[order].sum(), strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 4},
        {"top_k": 12, "temperature": 3.0},
        {"top_p": 0.7},
        {"min_p": 0.1, "temperature": 1.5},
        {"top_k": 20, "top_p": 0.6, "temperature": 2.0},
        {"top_p": 0.9, "min_p": 0.05},
    ],
)
def test_draws_follow_the_filtered_distribution(options):
    count, settings = 1000, Sampling(seed=1, **options)
    samplers, expected = Samplers(count, VOCABULARY, PLACE), probabilities(settings)
    seen = Counter(draw(samplers, samplers.create(settings, [], None), LOGITS, range(count)))
    assert set(seen) <= set(expected)
    common = [token for token, share in expected.items() if share * count >= 10]
    observed, wanted = [seen[token] for token in common], [expected[token] * count for token in common]
    if len(common) < len(expected):
        observed, wanted = [*observed, count - sum(observed)], [*wanted, count - sum(wanted)]
    assert chisquare(observed, wanted).pvalue > 1e-3


def test_a_seed_repeats_and_no_seed_does_not():
    samplers = Samplers(40, VOCABULARY, PLACE)
    runs = [
        draw(samplers, samplers.create(Sampling(seed=seed), [], None), LOGITS, range(40))
        for seed in (-7, -7, 8, None, None)
    ]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 4


def test_penalties_and_bias_are_the_host_s():
    settings = Sampling(
        0,
        presence_penalty=0.5,
        frequency_penalty=0.3,
        repetition_penalty=1.2,
        logit_bias={3: 9, int(LOGITS.argmax()): -2},
    )
    prompt, samplers = np.argsort(-LOGITS)[1:9:2].tolist(), Samplers(1, VOCABULARY, PLACE)
    for _ in range(2):  # the second finds the first one's counts in its row
        sampler, host = samplers.create(settings, prompt, None), Sampler(settings, prompt)
        assert [draw(samplers, sampler, LOGITS, [0])[0] for _ in range(40)] == [
            host.sample(LOGITS) for _ in range(40)
        ]
        samplers.release(sampler)


def test_a_mask_rules_tokens_out():
    samplers, allowed = Samplers(50, VOCABULARY, PLACE), np.zeros(-(-VOCABULARY // 32) * 32, bool)
    sampler = samplers.create(Sampling(50.0, top_k=10, seed=0), [], None)
    allowed[[31, 700, VOCABULARY - 1]] = True
    samplers.set_masks(sampler, [np.packbits(allowed, bitorder="little").view(np.int32)])
    assert set(draw(samplers, sampler, LOGITS, range(50))) == {31, 700, VOCABULARY - 1}
    samplers.set_masks(sampler, [])
    assert set(draw(samplers, sampler, LOGITS, range(50))) <= set(np.argsort(-LOGITS)[:10])


@pytest.mark.parametrize("spoiled", [np.nan, np.inf])
def test_logits_that_are_not_finite_draw_nothing(spoiled):
    samplers, logits = Samplers(1, VOCABULARY, PLACE), LOGITS.copy()
    logits[1234] = spoiled
    assert draw(samplers, samplers.create(Sampling(), [], None), logits, [0]) == [-1]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("served") / "model", "qwen3_next", choose_all=True)
    with gpu_runner(folder, gpu_experts=2) as runner:
        yield runner, Scheduler(runner, runner._config), Tokenizer(byte_tokenizer())


def complete(served, *tasks):
    outputs = {}
    jobs = [
        Job(task, served[2], lambda job, new, _: outputs.setdefault(job, []).extend(new)) for task in tasks
    ]
    served[1].submit(jobs)
    while served[1].running or served[1].waiting:
        served[1].step()
    assert [job.error for job in jobs] == [None] * len(jobs)
    return [(job, outputs[job]) for job in jobs]


def test_decoding_ahead_gives_the_tokens_and_logprobs_of_one_step_at_a_time(served):
    runner, prompt = served[0], random_tokens(5)
    ((_, outputs),) = complete(served, Task(prompt, 6, Sampling(0), top_logprobs=2, reuse_prefix=False))
    cache, tokens = runner.create_cache(), prompt
    for output in outputs:
        (logits,) = runner.forward([Step(cache, tokens, 1)])
        tokens, expected = [int(logits.argmax())], score(logits, int(logits.argmax()), 2)
        assert [output.token] == tokens
        np.testing.assert_allclose(
            [output.score.logprob, *np.ravel(output.score.top)],
            [expected.logprob, *np.ravel(expected.top)],
            atol=1e-4,
        )
    runner.release_cache(cache)
    assert len(outputs) == 6


def test_a_stop_token_ends_one_request_and_its_cache_goes_on_rightly(served):
    prompts, settings = [random_tokens(3, seed) for seed in (1, 2)], Sampling(seed=0)
    free = [
        job.tokens
        for job, _ in complete(served, *(Task(prompt, 8, settings, reuse_prefix=False) for prompt in prompts))
    ]
    tasks = Task(prompts[0], 8, settings, stop_tokens=frozenset([free[0][5]])), Task(prompts[1], 8, settings)
    (stopped, _), (other, _) = complete(served, *tasks)
    assert (stopped.tokens, stopped.finish_reason, other.tokens) == (free[0][:6], "stop", free[1])
    assert stopped.computed == served[0].cache(stopped.cache).length == 6


def test_a_scored_prompt_shares_a_batch_with_a_sampled_request(served):
    scored, sampled = (
        Task(random_tokens(4, 3), 2, Sampling(0), top_logprobs=1, echo=True),
        Task(random_tokens(4, 3), 2, Sampling(0), reuse_prefix=False),
    )
    (first, outputs), (second, _) = complete(served, scored, sampled)
    assert first.tokens == second.tokens
    assert [output.score is not None for output in outputs] == [False] + [True] * 5


def test_a_grammar_holds_on_the_device_beside_a_free_reply(served):
    runner, _, tokenizer = served
    vocabulary = Vocabulary(tokenizer, runner.vocab_size, (), [0])
    matcher = vocabulary.matcher('start: /[x-z]{3}/ "!"', "")
    held = Task(random_tokens(5), 9, Sampling(seed=1), stop_tokens=frozenset([0]), matcher=matcher)
    (job, outputs), (free, _) = complete(served, held, Task(random_tokens(4, seed=1), 7))
    assert re.fullmatch("[x-z]{3}!", "".join(output.text for output in outputs))
    assert (job.finish_reason, free.num_generated) == ("stop", 7)
