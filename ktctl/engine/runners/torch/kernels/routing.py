"""From the router's logits to each token's experts, and from those to tiles of one expert each."""

from dataclasses import dataclass

import torch

from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.engine.runners.torch.kernels.products import tile_size
from ktctl.model.decoder import Router

_WARPS = 4
_route, _sort_pairs = Kernel("routing.cu", "route"), Kernel("routing.cu", "sort_pairs")


@dataclass(frozen=True)
class Routing:
    ranks: torch.Tensor  # int32 [tokens, top_k]; -1 for padding
    weights: torch.Tensor  # float32
    guesses: torch.Tensor | None = None  # the ranks that the next layer's router chooses for the same inputs


@dataclass(frozen=True)
class Tiles:
    ranks: torch.Tensor  # [tiles]; -1 for a spare one
    pairs: torch.Tensor  # [tiles, size] of places in `Routing.ranks`; -1 for none


def route(
    router: Router,
    logits: torch.Tensor,
    corrections: torch.Tensor | None,
    tokens: torch.Tensor,
    rank_of: torch.Tensor,
    counts: torch.Tensor,
    next_logits: int = 0,
) -> Routing:
    """`rank_of` has each expert's rank. `counts` gains one for each choice.

    `next_logits` is the column of the next layer's, whose ranks and corrections must follow these in memory.
    """
    shape, layers = (len(logits), router.top_k), 2 if next_logits else 1
    ranks, *guesses = rank_of.new_empty((layers, *shape))
    routing = Routing(ranks, logits.new_empty(shape), *guesses)
    _route(
        (ceil_div(len(logits), _WARPS), layers, 1), 32 * min(_WARPS, len(logits)), _macros(len(rank_of)),
        tokens=tokens, num_tokens=len(logits), logits=logits, logit_stride=logits.stride(0),
        experts=len(rank_of), corrections=corrections, uses_sigmoid=router.scoring == "sigmoid",
        top_k=router.top_k, normalizes=router.normalize, scale=router.scale, groups=router.groups,
        top_groups=router.top_groups, sums_two=router.group_score == "top2", rank_of=rank_of,
        ranks=routing.ranks, routing=routing.weights, counts=counts, next_logits=next_logits,
    )  # fmt: skip
    return routing


def sort_pairs(ranks: torch.Tensor, experts: int) -> Tiles:
    """Never waits for the GPU: it makes the most tiles that could be needed."""
    pairs = ranks.numel()
    size = tile_size(pairs / experts)
    count = pairs // size + min(experts, pairs)
    tiles = Tiles(ranks.new_empty(count), ranks.new_empty((count, size)))
    _sort_pairs(
        (1, 1, 1), 32 * min(32, max(ceil_div(pairs, 32), ceil_div(experts, 8))), _macros(experts),
        ranks=ranks, num_pairs=pairs, experts=experts, tile=size, num_tiles=count, tile_ranks=tiles.ranks,
        tile_pairs=tiles.pairs,
    )  # fmt: skip
    return tiles


def _macros(experts: int) -> dict[str, int]:
    return {"EXPERTS_PER_LANE": ceil_div(experts, 32)}
