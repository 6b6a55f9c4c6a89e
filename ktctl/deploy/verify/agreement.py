"""How far apart two greedy answers to one prompt are.

Texts alone would not do: rounding can tip a near tie between two tokens, after which healthy answers differ
for good, while a damaged layer can shift every probability and still pick the same words.
"""

import math
from statistics import fmean

from ktctl.deploy.reply import Reply, Token


def distance(first: Reply, second: Reply) -> float:
    """The mean gap, in nats, between the log probabilities of the likeliest tokens.

    It covers each position up to the first at which the answers part, and is infinite if they part without
    the probabilities to show a near tie.
    """
    gaps = []
    for ours, theirs in zip(first.tokens, second.tokens, strict=False):
        gaps.append(_gap(ours, theirs))
        if ours.text != theirs.text:
            # The tokens that they share must not dilute the place where they part.
            return max(fmean(gaps), _preference(ours, theirs), _preference(theirs, ours))
    if (first.text, first.reasoning) != (second.text, second.reasoning):
        return math.inf
    return fmean(gaps) if gaps else 0.0


def _gap(ours: Token, theirs: Token) -> float:
    shared = ours.alternatives.keys() & theirs.alternatives.keys()
    gaps = [abs(ours.alternatives[text] - theirs.alternatives[text]) for text in shared]
    finite = [gap for gap in gaps if math.isfinite(gap)]
    return fmean(finite) if finite else abs(ours.logprob - theirs.logprob)


def _preference(ours: Token, theirs: Token) -> float:
    """Half of how much our run preferred its token to theirs: the least that either must have moved."""
    return (ours.logprob - ours.alternatives.get(theirs.text, -math.inf)) / 2
