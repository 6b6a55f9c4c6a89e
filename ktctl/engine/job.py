"""One sequence on its way through the scheduler."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ktctl.api.errors import ApiError
from ktctl.engine.drafting import MtpDrafter, NgramDrafter
from ktctl.engine.grammar.matching import Matcher
from ktctl.engine.prefix_cache import shared_length
from ktctl.engine.runner import NO_SAMPLER, Draw, ExpertHits, Step
from ktctl.engine.sampling import Floats, NonFiniteLogitsError, Sampler, Sampling, Score, score
from ktctl.engine.text.tokenizer import TextStream, Tokenizer


@dataclass(frozen=True)
class Task:
    """What to generate."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_strings: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    hidden_tokens: frozenset[int] = frozenset()  # these add no text
    top_logprobs: int | None = None  # None scores nothing
    echo: bool = False
    reuse_prefix: bool = True
    ngram_drafts: bool = True
    matcher: Matcher | None = None  # of the grammar that the reply must follow
    boundaries: Sequence[int] = ()  # places in the prompt where a later one may part from it

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.top_logprobs is not None

    @property
    def may_reuse(self) -> bool:
        """Cached tokens give no logits, so a prompt to be scored runs whole."""
        return self.reuse_prefix and not self.scores_prompt


class OutputToken(NamedTuple):
    token: int
    text: str
    score: Score | None


class Job:
    """Belongs to the scheduler's thread until it is done; other threads may only set `cancelled`."""

    def __init__(
        self, task: Task, tokenizer: Tokenizer, deliver: Callable[["Job", list[OutputToken], bool], None]
    ) -> None:
        """`deliver` gets the job, its new pieces, and whether they are the last."""
        self.task = task
        self.tokens = list(task.prompt)
        self._prompt = np.array(task.prompt, np.int32)
        self.cache = -1
        self.sampler = NO_SAMPLER  # the runner's, if that samples for this job
        self.computed = 0  # how many of `tokens` are in the cache
        self.reused = 0
        self.boundaries: list[int] = []  # those that still need a checkpoint, in order
        self.matcher = task.matcher and task.matcher.copy()
        self.drafter, self.mtp_drafter = NgramDrafter(), MtpDrafter()
        self.drafted = self.accepted = 0
        self.expert_hits: list[ExpertHits] = []  # the runner's, at its first token and after its last
        self.cancelled = False
        self.finish_reason: str | None = None
        self.error: ApiError | None = None
        self.arrived_at = self.started_at = self.prefilled_at = self.finished_at = time.monotonic()
        self._tokenizer = tokenizer
        self._deliver = deliver
        self._sampler = Sampler(task.sampling, task.prompt)
        self._text = TextStream(tokenizer, task.hidden_tokens | task.stop_tokens, task.stop_strings)
        self._prompt_scores: list[Score] = []
        self._max_length = len(task.prompt) + task.max_tokens
        self._undecoded: list[tuple[int, Score | None]] = []
        self._pieces: list[OutputToken] = []

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.task.prompt)

    @property
    def is_decoding(self) -> bool:
        return self.num_pending == 1 and self.num_generated > 0

    @property
    def num_allowed(self) -> int:
        """How many more tokens it may generate."""
        return self._max_length - len(self.tokens)

    @property
    def is_generating(self) -> bool:
        return not (self.finish_reason or self.error or self.cancelled)

    def reusable_from(self, other: "Job") -> int:
        """How many tokens of its prompt it could take from `other`, once that has computed them."""
        return shared_length(self._prompt, other._prompt) if self.task.may_reuse else 0

    def step(self, count: int) -> Step:
        """For its next `count` tokens."""
        tokens, ends = self.tokens[self.computed : self.computed + count], count == self.num_pending
        if self.sampler != NO_SAMPLER:
            return Step(self.cache, tokens, 0, self.sampler if ends else NO_SAMPLER)
        return Step(self.cache, tokens, count if self.task.scores_prompt else int(ends))

    def advance(self, count: int, logits: Floats, draw: Draw | None) -> None:
        """Take the result of a forward pass over the next `count` tokens."""
        start, self.computed = self.computed, self.computed + count
        if self.task.scores_prompt:
            scored = len(self._prompt_scores)  # past `start`, if tokens were lost in a pause
            following = self.task.prompt[scored + 1 : self.computed + 1]
            self._prompt_scores += filter(None, map(self._score, logits[scored - start :], following))
        if self.num_pending:
            return
        if not self.num_generated:
            self.prefilled_at = time.monotonic()
            if self.task.echo:
                self._echo()
        if not self.task.max_tokens:
            self.finish_reason = "length"
        elif draw and self.sampler != NO_SAMPLER:
            self.accept(*draw)
        else:
            self.generate(logits[-1])

    def generate(self, logits: Floats) -> None:
        """Take the logits that follow all of `tokens`, and add one."""
        token = self._sampler.sample(logits, self.matcher.mask() if self.matcher else None)
        self.accept(token, self._score(logits, token))

    def check_draft(self, draft: Sequence[int], takers: Sequence[Callable[[], None]]) -> int:
        """Each of `takers` adds a token, while the guesses are what is drawn. Returns how many were."""
        before = self.accepted
        self.drafted += len(draft)
        takers[0]()
        for guess, take in zip(draft, takers[1:], strict=True):
            if self.finish_reason or guess != self.tokens[-1]:
                break
            self.accepted += 1
            take()
        return self.accepted - before

    def accept(self, token: int, known: Score | None) -> None:
        """Add the token that was drawn to follow all of `tokens`."""
        if token < 0:
            raise NonFiniteLogitsError
        task, tokens = self.task, self.tokens
        if self.matcher:
            self.matcher.advance(token)
        self.computed = len(tokens)
        tokens.append(token)
        self._undecoded.append((token, known))
        if token in task.stop_tokens:
            self.finish_reason = "stop"
        elif len(tokens) == self._max_length:
            self.finish_reason = "length"
        # Otherwise the text can wait for a flush, where several tokens cost little more than one.
        if task.stop_strings or self.finish_reason:
            self._decode()

    def flush(self) -> None:
        self._decode()
        if self._pieces:
            pieces, self._pieces = self._pieces, []
            self._deliver(self, pieces, False)

    def finish(self, error: ApiError | None = None) -> None:
        self.error = error
        self.finished_at = time.monotonic()
        self._deliver(self, self._pieces, True)

    def _decode(self) -> None:
        for number, (token, known) in enumerate(self._undecoded, 1):
            is_last = self.finish_reason is not None and number == len(self._undecoded)
            self._pieces.append(OutputToken(token, self._text.push(token, last=is_last), known))
        self._undecoded.clear()
        if self._text.stopped:
            self.finish_reason = "stop"

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def _echo(self) -> None:
        text = TextStream(self._tokenizer)
        for position, token in enumerate(self.task.prompt):
            known = self._prompt_scores[position - 1] if position and self._prompt_scores else None
            self._pieces.append(OutputToken(token, text.push(token), known))

    def _score(self, logits: Floats, token: int) -> Score | None:
        return None if self.task.top_logprobs is None else score(logits, token, self.task.top_logprobs)
