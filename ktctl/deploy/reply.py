"""One streamed answer, put together from the chunks of any backend."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ktctl.api.events import ToolCall


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float  # NaN where the server sent null, which is how JSON carries a number that is not finite
    alternatives: Mapping[str, float]


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    tokens: list[Token] = field(default_factory=list)  # only if log probabilities were asked for
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    # Where the server says so.
    expert_hit_rate: float | None = None
    draft_acceptance: float | None = None
    # Both from the moment that the request was sent.
    first_token_seconds: float = 0.0
    last_token_seconds: float = 0.0

    @property
    def decode_tok_s(self) -> float | None:
        seconds = self.last_token_seconds - self.first_token_seconds
        return (self.completion_tokens - 1) / seconds if self.completion_tokens > 1 and seconds > 0 else None

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "first_token_s": self.first_token_seconds,
            "decode_tok_s": self.decode_tok_s,
        }

    def add(self, chunk: Mapping[str, Any], seconds: float) -> None:
        self._count(chunk)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text = delta.get("content") or choice.get("text") or ""
            reasoning = delta.get("reasoning_content") or ""
            calls = delta.get("tool_calls") or ()
            tokens = _tokens(choice.get("logprobs") or {})
            self.text += text
            self.reasoning += reasoning
            self.tokens += tokens
            for call in calls:
                self._extend_call(call)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if text or reasoning or calls or tokens or choice.get("finish_reason"):
                self.first_token_seconds = self.first_token_seconds or seconds
                self.last_token_seconds = seconds

    def _count(self, chunk: Mapping[str, Any]) -> None:
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage.get("prompt_tokens") or 0
            self.completion_tokens = usage.get("completion_tokens") or 0
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if timings := chunk.get("timings"):  # llama.cpp
            self.cached_tokens = max(self.cached_tokens, timings.get("cache_n") or 0)
            self.expert_hit_rate = timings.get("expert_hit_rate")
            if drafted := timings.get("draft_n"):
                self.draft_acceptance = (timings.get("draft_n_accepted") or 0) / drafted

    def _extend_call(self, delta: Mapping[str, Any]) -> None:
        index, function = delta.get("index") or 0, delta.get("function") or {}
        call = self.tool_calls.get(index, ToolCall("", ""))
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        self.tool_calls[index] = ToolCall(
            call.name + name, call.arguments + arguments, delta.get("id") or call.id
        )


def _tokens(logprobs: Mapping[str, Any]) -> list[Token]:
    """Read the chat form, which llama.cpp also uses for completions, or the completions form."""
    if entries := logprobs.get("content"):
        return [
            Token(
                entry["token"],
                _number(entry["logprob"]),
                _best_by_text([(top["token"], top["logprob"]) for top in entry.get("top_logprobs") or ()]),
            )
            for entry in entries
        ]
    texts = logprobs.get("tokens") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    return [
        Token(text, _number(logprob), _best_by_text(list((top or {}).items())))
        for text, logprob, top in zip(texts, logprobs.get("token_logprobs") or (), tops, strict=False)
    ]


def _best_by_text(ranked: list[tuple[str, float | None]]) -> dict[str, float]:
    # Different tokens can read the same, such as parts of one character.
    return {text: _number(logprob) for text, logprob in reversed(ranked)}


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)
