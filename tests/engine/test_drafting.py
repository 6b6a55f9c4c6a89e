from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktctl.engine.drafting import MtpDrafter, NgramDrafter, PassCost
from ktctl.engine.job import Job, Task
from ktctl.engine.sampling import Sampling
from tests.engine.test_scheduler import TOKENIZER, Bench

PHRASE = list(b"the quick brown fox jumps over a lazy dog, ")


def favour_the_phrase(tokens, logits):
    """Mostly it goes on with the phrase, so that guesses are both taken and refused."""
    logits[PHRASE[len(tokens) % len(PHRASE)]] += 4 if chr(PHRASE[len(tokens) % len(PHRASE)]).isalpha() else 16


def fix_cost(scheduler, share):
    """The tests must not depend on the clock."""
    scheduler._speculator.cost = SimpleNamespace(record=lambda *_: None, share=share, is_stale=False)


def run(draft, sampling, max_tokens=100, chunk_size=64, draft_tokens=16, **task):
    bench = Bench(
        context=2 * len(PHRASE) + max_tokens, chunk_size=chunk_size, draft=draft, draft_tokens=draft_tokens
    )
    bench.runner.spoil, pieces = favour_the_phrase, []
    fix_cost(bench.scheduler, 0.05)
    job = Job(
        Task(2 * PHRASE, max_tokens, sampling, **task), TOKENIZER, lambda _, new, __: pieces.extend(new)
    )
    bench.scheduler.submit([job])
    bench.drain()
    return bench, job, pieces


@settings(max_examples=40)
@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.6, 1]),
        top_p=st.sampled_from([1, 0.8]),
        frequency_penalty=st.sampled_from([0, 0.2]),
        seed=st.integers(0, 99),
    ),
    st.integers(1, 100),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([(), ("n f",), ("g, t",)]),
)
def test_drafts_change_no_token_text_or_score(sampling, max_tokens, chunk_size, stop_strings):
    options = {"stop_strings": stop_strings, "top_logprobs": 2}
    plain, drafted = (run(kind, sampling, max_tokens, chunk_size, **options) for kind in ("off", "ngram"))
    assert (drafted[2], drafted[1].finish_reason) == (plain[2], plain[1].finish_reason)


def test_a_repeated_text_takes_fewer_passes_and_leaves_a_cache_to_go_on_from():
    bench, job, _ = run("ngram", Sampling(temperature=0))
    totals = bench.scheduler.totals
    assert 50 < job.accepted == totals.accepted_tokens < job.drafted == totals.drafted_tokens
    assert len(bench.runner.batches) == 2 + 99 - job.accepted
    again = bench.run(job.tokens[:-9], 9)
    assert (again.tokens, again.reused) == (job.tokens, len(job.tokens) - 10)


def test_no_more_are_guessed_than_the_profile_allows():
    bench, _, _ = run("ngram", Sampling(temperature=0), draft_tokens=3)
    assert max(size for (size,) in bench.runner.batches[2:]) == 4


def test_guesses_stop_where_they_fail_and_resume_where_they_hold():
    drafter, random = NgramDrafter(), np.random.default_rng(0)
    tokens, lengths = random.integers(0, 8, 300).tolist(), []
    for token in (*random.integers(0, 8, 200).tolist(), *tokens[:60]):
        tokens.append(token)
        lengths.append(len(drafter.draft(tokens, 16, cost=0.4)))
    assert sum(lengths[100:200]) < 10
    assert lengths[-1] > 8


@pytest.mark.parametrize(("each", "count"), [(0.1, range(6, 17)), (1.0, range(2))])
def test_the_length_follows_what_a_guess_costs(each, count):
    cost = PassCost()
    for _ in range(50):
        cost.record(0, 1.0)
        cost.record(4, 1 + 4 * each)
    assert len(NgramDrafter().draft(2 * PHRASE, 16, cost.share)) in count


@pytest.mark.parametrize(
    ("acceptance", "cost", "least"), [(0, 0.4, 0.97), (0.3, 0.4, 0.97), (0.6, 1.2, 0.97), (0.8, 0.25, 1.5)]
)
def test_asking_the_mtp_layer_gains_where_it_can_and_costs_little_elsewhere(acceptance, cost, least):
    drafter, measured, random = MtpDrafter(), PassCost(), np.random.default_rng(0)
    tokens = seconds = 0
    while tokens < 2000:
        count = drafter.count(0 if measured.is_stale else 7, measured.share)
        accepted = int((random.random(count) < acceptance).cumprod().sum())
        measured.record(count, 1 + cost * count)
        drafter.record(count, accepted)
        tokens, seconds = tokens + 1 + accepted, seconds + 1 + cost * count
    assert tokens / seconds > least


def test_a_benchmark_is_not_drafted_for():
    assert run("ngram", Sampling(temperature=0), ngram_drafts=False)[1].drafted == 0
