"""Guesses a sequence's next tokens from where its last ones occurred before, and decides how many pay.

A pass checks the guesses, and each token is still drawn from its own logits by the sequence's own sampler.
So a guess changes how soon a token comes, and never which.
"""

from collections.abc import Sequence

from ktctl.engine.spec import MAX_DRAFT_TOKENS

# By the tokens that matched, how often the next one is taken to match too, until the text has shown.
_PRIORS = {2: 0.3, 4: 0.5, 8: 0.7, 16: 0.85}
_MTP_PRIOR = 0.7
_FIRST_SHARE = 0.5
_LEARNING_RATE, _FORGETTING = 0.1, 0.0005
_PLAIN_PASSES, _PLAIN_SHARE = 3.0, 1 / 64  # at the start, and for each pass with guesses
_WORTH_DRAFTING = 1.1


class PassCost:
    """What each guess adds to a pass, as measured."""

    def __init__(self) -> None:
        self.share = _FIRST_SHARE  # of a pass over one token
        self._plain_seconds = 0.0
        self._plain_passes_due = _PLAIN_PASSES

    @property
    def is_stale(self) -> bool:
        """Whether a few passes without guesses should come next, to compare with."""
        return self._plain_passes_due >= 1

    def record(self, guesses: int, seconds: float) -> None:
        if not guesses:
            self._plain_seconds = _toward(self._plain_seconds or seconds, seconds)
            self._plain_passes_due = max(0, self._plain_passes_due - 1)
            # Only drafts show what drafts cost, so a slow spell must not end them for good.
            self.share -= _FORGETTING * (self.share > _FIRST_SHARE)
        elif self._plain_seconds:
            self.share = _toward(
                self.share, min(2.0, max(0.0, (seconds / self._plain_seconds - 1) / guesses))
            )
            self._plain_passes_due += _PLAIN_SHARE


class MtpDrafter:
    """How many tokens to ask the MTP layer for."""

    def __init__(self) -> None:
        self._acceptance = _MTP_PRIOR

    def count(self, most: int, cost: float) -> int:
        if not (count := _best_count(self._acceptance, cost, most)):
            self._acceptance = min(1.0, self._acceptance + _FORGETTING)
        return count

    def record(self, guesses: int, accepted: int) -> None:
        for index in range(min(guesses, accepted + 1)):
            self._acceptance = _toward(self._acceptance, index < accepted)


class NgramDrafter:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, since `rfind` is quick
        self._acceptance = dict(_PRIORS)
        self._matched, self._guessed = 0, ""

    def draft(self, tokens: Sequence[int], most: int, cost: float) -> list[int]:
        """As many as give the most tokens a second. `tokens` only ever grow."""
        if new := "".join(map(chr, tokens[len(self._text) :])):
            self._advance(new)
        guessed = self._guessed[:most]
        return list(map(ord, guessed and guessed[: _best_count(self._acceptance[self._matched], cost, most)]))

    def _advance(self, new: str) -> None:
        # A guess that was not worth checking still shows how good such guesses are.
        for guess, actual in zip(self._guessed, new, strict=False):
            self._acceptance[self._matched] = _toward(self._acceptance[self._matched], guess == actual)
            if guess != actual:
                break
        self._text += new
        self._matched, self._guessed = self._longest_match(MAX_DRAFT_TOKENS + 1)

    def _longest_match(self, count: int) -> tuple[int, str]:
        text, found = self._text, (0, "")
        for length in _PRIORS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            found = length, text[start + length : start + length + count]
        return found


def _best_count(acceptance: float, cost: float, most: int) -> int:
    best, best_gain, expected = 0, _WORTH_DRAFTING, 1.0
    for count in range(1, most + 1):
        expected += acceptance**count
        if (gain := expected / (1 + cost * count)) > best_gain:
            best, best_gain = count, gain
    return best


def _toward(average: float, value: float) -> float:
    return average + _LEARNING_RATE * (value - average)
