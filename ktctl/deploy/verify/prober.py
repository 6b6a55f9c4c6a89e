"""Sending verification's prompts to a server, with or without its cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ktctl.deploy.client import Client, StatusError
from ktctl.deploy.reply import Reply
from ktctl.deploy.verify import prompts
from ktctl.deploy.verify.reference import Reference
from ktctl.findings import Finding

SAMPLE_TOKENS = 12
_SHORT_PROMPT_CHARACTERS = 150
_ALTERNATIVES = 5
_THINKING_TOKENS = 512  # a reasoning model nearly always names the answer within these
_TEMPLATE_TOKENS = 128  # room for a chat template, a question and a short answer


class NotApplicableError(Exception):
    """The check does not apply to this server, for the reason given."""

    def __init__(self, reason: str, *warnings: Finding) -> None:
        super().__init__(reason)
        self.warnings = warnings


@dataclass(frozen=True)
class VerifyTarget:
    """A server, and what its plan says about it."""

    client: Client
    context: int
    chunk_size: int
    gpu_prefill_threshold: int = 0
    known_answer: bool = True
    task: str = "generate"  # or embed, or rerank
    # How to make it compute a prompt afresh: fields for the request, a path to post to first, or both.
    uncached_options: Mapping[str, Any] = field(default_factory=dict)
    flush_path: str | None = None
    conversion: Path | None = None
    reference: Reference | None = None
    on_gpu: bool = False
    caches_experts: bool = False  # the bundled backend, whose CPU may compute the misses


class Prober:
    def __init__(self, target: VerifyTarget) -> None:
        self.target = target
        self.cache_interfered = False
        self._characters_per_token = 1.0
        self._longest_sample = 0
        self._baseline: Reply | None = None

    @property
    def room(self) -> int:
        """The tokens of filler that still leave space for a question and its answer."""
        context = self.target.context
        return int(context * 0.99) - min(_TEMPLATE_TOKENS, context // 2)

    def baseline(self) -> Reply:
        """The first answer to the short prompt, from before any long one."""
        self._baseline = self._baseline or self.sample_short()
        return self._baseline

    def sample_short(self) -> Reply:
        return self.sample(prompts.filler(min(_SHORT_PROMPT_CHARACTERS, self.room)))

    def sample(self, filler: str, *, cached: bool = False) -> Reply:
        """A few greedy tokens after `filler`. What follows is open, so the probabilities are telling."""
        options = {} if cached else self._bypass_cache()
        # A chat model may take plain text as finished, and two empty answers would always agree.
        reply = self.target.client.complete(
            filler,
            max_tokens=SAMPLE_TOKENS,
            ignore_eos=True,
            temperature=0,
            logprobs=_ALTERNATIVES,
            **options,
        )
        # Some backends always keep the token that begins a text.
        self.cache_interfered |= not cached and reply.cached_tokens > max(1, reply.prompt_tokens // 10)
        if reply.prompt_tokens > self._longest_sample:
            self._longest_sample = reply.prompt_tokens
            self._characters_per_token = len(filler) / reply.prompt_tokens
        return reply

    def filler(self, tokens: int) -> str:
        """A text of about that many tokens, judged by the longest sample so far."""
        return prompts.filler(int(tokens * self._characters_per_token))

    def ask(self, question: prompts.Question, after: str = "") -> tuple[bool, str]:
        """Whether the answer is right, and what it was. Stops reading once it is."""

        def said(reply: Reply) -> str:
            return f"{reply.reasoning} {reply.text}".strip()

        def settled(reply: Reply) -> bool:
            return question.answered_by(said(reply)) or len(reply.text) > _TEMPLATE_TOKENS * 16

        client = self.target.client
        text = f"{after}\n\n{question.text}".lstrip()
        left = self.target.context - len(after) / self._characters_per_token
        limit = max(1, min(_THINKING_TOKENS, int(left) // 2))
        try:
            reply = client.chat([{"role": "user", "content": text}], settled, max_tokens=limit, temperature=0)
        except StatusError as error:
            # It has no chat template, or one whose system prompt leaves no room after a long text.
            if not ("template" in str(error).lower() or (after and error.is_bad_request)):
                raise
        else:
            # Not every server marks thinking as such, and a long text may leave little room for it.
            thinking = reply.reasoning or (after and limit < _THINKING_TOKENS)
            if settled(reply) or not (thinking and reply.finish_reason == "length"):
                return question.answered_by(said(reply)), said(reply)
        # Ending a sentence takes neither a template nor any thinking.
        sentence = f"{text}\nAnswer: {question.opening}"
        reply = client.complete(sentence, settled, max_tokens=min(limit, SAMPLE_TOKENS), temperature=0)
        return question.answered_by(said(reply)), said(reply)

    def _bypass_cache(self) -> Mapping[str, Any]:
        if self.target.flush_path:
            try:
                self.target.client.request("POST", self.target.flush_path)
            except StatusError as error:  # it is busy; the sample shows whether that mattered
                if not error.is_bad_request:
                    raise
        return self.target.uncached_options


def quoted(text: str) -> str:
    """A model's words as a line of evidence."""
    return repr(text[:100]) + ("..." if len(text) > 100 else "")
