"""The cache's kernels alone: what the slots hold, whenever the copies come."""

import math
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ktctl.engine.runners.torch.experts.costs import Costs
from ktctl.engine.runners.torch.experts.slots import Choices, ExpertSlots, Segment
from tests.support.torch_runner import PLACE

LAYERS, EXPERTS, TOP_K = 3, 16, 4
PARTS = 40_000, 30_000  # of an expert, so that a chunk straddles them
EXPERT, CLAIMED, COPIED = range(3)
ONLY_CPU = Costs(1e6, 0, 1, 0)


class Cache:
    def __init__(self, count, resident=0, shares=None, costs=None):
        self.ram = [
            [torch.randint(256, (EXPERTS - resident, size), dtype=torch.uint8) for size in PARTS]
            for _ in range(LAYERS)
        ]
        if PLACE.type == "cuda":
            self.ram = [[part.pin_memory() for part in layer] for layer in self.ram]
        self.resident, self.costs = resident, costs and torch.tensor(costs, device=PLACE).float()
        self.slots = ExpertSlots((LAYERS, EXPERTS), count, resident, sum(PARTS), PLACE)
        self.slots.pool[: LAYERS * resident] = 7
        segments = [
            [
                Segment(part.data_ptr(), part.shape[1], at)
                for part, at in zip(layer, (0, PARTS[0]), strict=True)
            ]
            for layer in self.ram
        ]
        self.slots.fill(segments, np.zeros((LAYERS, EXPERTS)) if shares is None else shares)

    def look_up(self, layer, ranks, guesses=None, hints=None):
        def choices(ranks, layer):
            return Choices(torch.tensor(ranks, dtype=torch.int32, device=PLACE), layer, range(EXPERTS))

        self.chosen = choices(ranks, layer)
        self.slots.look_up(self.chosen, guesses and choices(guesses, layer + 1), self.costs, hints)

    def run(self, layer, ranks, guesses=None, in_background=True):
        """Returns the ranks that were left to the CPU. The others are read only after all later copies."""
        self.look_up(layer, ranks, guesses)
        if in_background and layer < LAYERS - 1:
            self.slots.copy_in_background(self.chosen)
        self.slots.copy_urgent()
        self.slots.await_background()
        table = self.slots.table.tolist()
        for rank in np.unique(ranks):
            assert table[rank] < 0 or self.slots.pool[table[rank]].cpu().equal(self.weights(layer, rank))
        return {rank for rank in np.unique(ranks).tolist() if table[rank] < 0}

    def weights(self, layer, rank):
        if rank < self.resident:
            return torch.full((sum(PARTS),), 7, dtype=torch.uint8)
        return torch.cat([part[rank - self.resident] for part in self.ram[layer]])

    def token(self, ranks):
        for layer in range(LAYERS):
            self.run(layer, [ranks])

    def hit_rate(self, tokens):
        before = self.slots.hits
        for ranks in tokens:
            self.token(ranks)
        hits, lookups = np.subtract(self.slots.hits, before)
        assert lookups == len(tokens) * LAYERS * TOP_K
        return hits / lookups

    @property
    def held(self):
        return {divmod(expert, EXPERTS) for expert in self.slots._slots[:, EXPERT].tolist()}


_TOKEN = st.lists(st.integers(0, EXPERTS - 1), min_size=TOP_K, max_size=TOP_K, unique=True).map(list)
_CALL = st.tuples(st.integers(0, LAYERS - 1), _TOKEN, _TOKEN, st.booleans())


@settings(max_examples=25)
@given(
    st.sampled_from([(8, None), (8, Costs(2, 1, 1, 0)), (3, Costs(1, 9, 1, 0)), (12, ONLY_CPU)]),
    st.sampled_from([0, 2]),
    st.lists(_CALL, max_size=12),
)
def test_a_slot_that_is_read_holds_its_expert_however_late_the_copies_are(kind, resident, calls):
    """Calls in any order are what passes that were given up leave behind."""
    cache = Cache(kind[0] + LAYERS * resident, resident, costs=kind[1])
    for layer, ranks, guesses, in_background in calls:
        on_cpu = cache.run(layer, [ranks], [guesses] if layer < LAYERS - 1 else None, in_background)
        assert min(on_cpu, default=EXPERTS) >= (resident if kind[1] else EXPERTS)
        assert len(cache.held) == len(cache.slots.pool)


@pytest.mark.skipif(PLACE.type == "cuda", reason="a thread stands in for a block of the copying kernel")
def test_a_slot_changes_hands_only_once_a_slow_copy_has_landed():
    cache = Cache(TOP_K)
    state = cache.slots._slots
    state[0, CLAIMED], state[0, COPIED] = 2, 1

    def land():
        time.sleep(0.3)
        cache.slots.pool[0] = 0
        state[0, COPIED] += 1

    (late := threading.Thread(target=land)).start()
    cache.look_up(2, [[8, 9, 10, 11]])
    assert not cache.slots.pool[0].any()
    late.join()
    assert not cache.run(2, [[8, 9, 10, 11]])


@pytest.mark.gpu
def test_copies_beside_slow_readers_never_reach_a_slot_in_use():
    cache, random, read = Cache(10, costs=Costs(2, 1, 1, 0)), np.random.default_rng(0), []
    for call in range(600):
        layer, (ranks, guesses) = (
            call % LAYERS,
            ([random.permutation(EXPERTS)[:TOP_K].tolist()] for _ in "ab"),
        )
        cache.look_up(layer, ranks, guesses if layer < LAYERS - 1 else None)
        cache.slots.copy_in_background(cache.chosen)
        cache.slots.copy_urgent()
        torch.cuda._sleep(int(random.integers(100_000)))
        slots = cache.slots.table[ranks[0]]
        read.append((layer, ranks[0], slots, cache.slots.pool[slots]))
    for layer, ranks, slots, contents in read:
        for rank, slot, content in zip(ranks, slots.tolist(), contents.cpu(), strict=True):
            assert slot < 0 or content.equal(cache.weights(layer, rank))


@pytest.mark.parametrize(("copy", "copied"), [(0.1, 4), (1, 2), (3, 1), (5, 0)])
def test_misses_are_divided_so_that_both_sides_end_together(copy, copied):
    assert len(Cache(12, costs=Costs(copy, 0, 1, 0)).run(0, [[8, 9, 10, 11]])) == TOP_K - copied


def test_of_a_prompt_s_misses_the_cpu_takes_those_with_few_tokens():
    rare = [[8, 9, 10, 11 + token] for token in range(4)]
    assert Cache(12, costs=Costs(4, 0, 1, 2)).run(0, rare) == {11, 12, 13, 14}


@pytest.mark.parametrize("costs", [None, ONLY_CPU])
def test_the_cache_follows_a_change_of_topic(costs):
    cache = Cache(LAYERS * TOP_K, costs=costs)
    for topic in ([4, 5, 6, 7], [12, 13, 14, 15]):
        cache.hit_rate([topic] * 12)
        assert cache.hit_rate([topic] * 2) == 1


def test_a_cache_smaller_than_a_token_s_experts_keeps_some():
    """Eviction by age alone would hit nothing."""
    cache = Cache(10)
    cache.hit_rate([[4, 5, 6, 7]] * 3)
    assert cache.hit_rate([[4, 5, 6, 7]] * 3) >= 0.5


def test_a_prompt_does_not_flush_the_cache():
    cache, topic = Cache(LAYERS * TOP_K + EXPERTS), [4, 5, 6, 7]
    cache.hit_rate([topic] * 12)
    prompt = np.random.default_rng(0).permuted(np.tile(np.arange(8, EXPERTS), (200, 1)), axis=1)[:, :TOP_K]
    for layer in range(LAYERS):
        assert not cache.run(layer, prompt)
    assert cache.hit_rate([topic]) == 1


def test_saved_counts_warm_the_cache_across_layers():
    shares = np.zeros((LAYERS, EXPERTS))
    shares[0, :4], shares[2, 0] = 0.5, 0.9
    assert Cache(5, shares=shares).held == {(0, 0), (0, 1), (0, 2), (0, 3), (2, 0)}
    assert Cache(LAYERS).held == {(layer, 0) for layer in range(LAYERS)}


def test_a_right_guess_is_there_in_time_but_is_no_hit():
    cache = Cache(12, costs=Costs(1, 0, 1, 0))
    hints = torch.full((TOP_K,), -1, dtype=torch.int32, device=PLACE)
    cache.look_up(0, [[0, 1, 2, 3]], [[8, 9, 10, 11]], hints)
    cache.slots.copy_in_background(cache.chosen)
    cache.slots.await_background()
    cache.costs[0] = math.inf
    assert cache.run(1, [[8, 9, 10, 11]]) == set(hints.tolist()) - {-1} != set()
    cache.run(2, [[8, 9, 10, 11]])
    assert cache.slots.hits == (4, 12)


@pytest.mark.parametrize(("tokens", "copied"), [(1, 0), (4, 1)])
def test_a_guess_for_several_tokens_is_copied_where_its_head_start_beats_the_cpu(tokens, copied):
    cache = Cache(12, costs=Costs(53, 25, 23, 0))
    cache.look_up(0, [[0, 1, 2, 3]] * tokens, [[0, 1, 2, 8]] * tokens)
    assert len(cache.held & {(1, 8)}) == copied


@pytest.mark.parametrize(
    ("copy", "missed", "repays"), [(53, 0.3, True), (53, 0.03, False), (220, 0.05, True), (9, 0.3, False)]
)
def test_the_cpu_takes_part_only_where_that_is_clearly_faster(copy, missed, repays):
    assert Costs(copy, 35, 18, 3).repay_the_cpu(8, missed) == repays
