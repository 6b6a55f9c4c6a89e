"""From a request to the scheduler's tasks: templating, tokenizing, and the checks that need the model."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate

from ktctl.api.errors import ApiError, PromptTooLongError, unsupported
from ktctl.api.request import Chat, GenerationRequest
from ktctl.engine.grammar.matching import Vocabulary
from ktctl.engine.grammar.replies import is_constrained, reply_grammar
from ktctl.engine.job import Task
from ktctl.engine.sampling import Sampling
from ktctl.engine.server.outputs import ChatOutputProcessor, OutputProcessor
from ktctl.engine.spec import SNAPSHOT_MARGIN
from ktctl.engine.text.chat import ChatFormat
from ktctl.engine.text.model_files import ModelFiles

# Tokenizing takes about a hundred bytes a character, so a longer text is first sized a slice at a time.
_SLICE_CHARACTERS = 1 << 18
# What stands before the prefix, the suffix and the gap: Qwen's, granite's, GLM's and DeepSeek's.
_FILL_IN = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
)
_FILL_IN_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<fim_pad>")

_vocabulary = lru_cache(1)(Vocabulary)


@dataclass(frozen=True)
class PreparedRequest:
    request: GenerationRequest
    choices: Sequence[OutputProcessor]  # each has its task


@dataclass(frozen=True)
class InputProcessor:
    files: ModelFiles
    chat_format: ChatFormat | None
    context: int
    vocab_size: int
    finds_boundaries: bool = False

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        if isinstance(request.input, Chat):
            return PreparedRequest(request, self._chat_choices(request, request.input))
        tasks = []
        for prompt in request.input:
            if request.suffix:
                tasks += self._fill_in_tasks(request, prompt)
            else:
                tokens = self.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
                tasks += self._tasks(request, tokens)
        choices = [OutputProcessor(index, task, self.files.tokenizer) for index, task in enumerate(tasks)]
        return PreparedRequest(request, choices)

    def tokenize(self, chat: Chat) -> list[int]:
        return self.encode(self._require_chat_format().prompt(chat).text)

    def decode(self, tokens: Sequence[int]) -> str:
        if len(tokens) > 2 * self.context:
            raise ApiError(f"tokens: send at most {2 * self.context} at a time.", param="tokens")
        self._check_tokens("tokens", tokens)
        tokenizer = self.files.tokenizer
        return tokenizer.text(tokens).removeprefix(" " if tokenizer.adds_space else "")

    def _require_chat_format(self) -> ChatFormat:
        if self.chat_format is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or give it one with "
                "`chat_template: FILE` in the profile.",
                code="no_chat_template",
            )
        return self.chat_format

    def _chat_choices(self, request: GenerationRequest, chat: Chat) -> list[OutputProcessor]:
        chat_format, tokenizer = self._require_chat_format(), self.files.tokenizer
        prompt = chat_format.prompt(chat)
        # With all markup visible, every grammar can share one vocabulary.
        markup = chat_format.markup(has_tools=bool(chat.offered_tools) or is_constrained(chat))
        tasks = self._tasks(request, self.encode(prompt.text), markup)
        if self.finds_boundaries:
            boundaries = self._boundaries(chat, prompt.text, tasks[0].prompt)
            tasks = [replace(task, boundaries=boundaries) for task in tasks]
        if is_constrained(chat):
            grammar, ends = reply_grammar(chat, chat_format.tool_format, prompt), self.files.eos_tokens
            vocabulary = _vocabulary(tokenizer, self.vocab_size, tasks[0].hidden_tokens, ends)
            matcher = vocabulary.matcher(grammar, prompt.prefix + chat.prefill)
            tasks = [replace(task, matcher=matcher, stop_tokens=task.stop_tokens | ends) for task in tasks]
        parser = partial(chat_format.parser, chat, prompt, streams_calls=request.stream)
        return [
            ChatOutputProcessor(index, task, tokenizer, chat, parser(), prompt.prefix)
            for index, task in enumerate(tasks)
        ]

    def _boundaries(self, chat: Chat, text: str, tokens: Sequence[int]) -> list[int]:
        """Where the system prompt ends, and around the last question: templates rewrite what follows that."""
        questions = [
            words for each in chat.messages if each.role == "user" and (words := each.content.strip())
        ]
        if not questions or (last := text.rfind(questions[-1])) < 0:
            return []
        end = len(text) if chat.messages[-1].role == "user" else last + len(questions[-1])
        offsets = [len(text[:place].encode()) for place in (max(0, text.find(questions[0])), last, end)]
        ends = list(accumulate(map(len, map(self.files.tokenizer.bytes_of, tokens))))
        return [bisect_right(ends, offset) - SNAPSHOT_MARGIN for offset in offsets]

    def _fill_in_tasks(self, request: GenerationRequest, prompt: str | Sequence[int]) -> list[Task]:
        token_id = self.files.tokenizer.token_id
        markers = next((each for each in _FILL_IN if None not in map(token_id, each)), None)
        if not markers:
            raise unsupported("suffix", "this model has no fill-in-the-middle tokens.")
        before = prompt if isinstance(prompt, str) else self.decode(prompt)
        text = f"{markers[0]}{before}{markers[1]}{request.suffix}{markers[2]}"
        ends = [token for token in map(token_id, _FILL_IN_ENDS) if token is not None]
        request = replace(request, stop_token_ids=[*request.stop_token_ids, *ends])
        return self._tasks(request, self.encode(text, add_special_tokens=True))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        tokenizer, count = self.files.tokenizer, 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            count += len(tokenizer.encode(text[end - _SLICE_CHARACTERS : end]))
            if count > 2 * self.context:
                raise PromptTooLongError(count * len(text) // end, self.context, is_estimate=True)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _tasks(
        self, request: GenerationRequest, prompt: Sequence[int], markup: Sequence[str] = ()
    ) -> list[Task]:
        """One for each of the request's `n` choices. Special tokens show only as part of `markup`."""
        if not prompt:
            raise ApiError("The prompt is empty.", param="prompt")
        room = self.context - len(prompt)
        if room < (0 if request.max_tokens == 0 else 1):
            raise PromptTooLongError(len(prompt), self.context)
        sampling = replace(self.files.sampling, **request.sampling)
        self._check_tokens("prompt", prompt)
        self._check_tokens("logit_bias", list(sampling.logit_bias))
        self._check_tokens("stop_token_ids", request.stop_token_ids)
        task = Task(
            prompt,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            stop_strings=[stop for stop in request.stop if stop],
            stop_tokens=frozenset(request.stop_token_ids).union(
                () if request.ignore_eos else self.files.eos_tokens
            ),
            hidden_tokens=self.files.tokenizer.special_tokens(but=markup),
            top_logprobs=request.top_logprobs,
            echo=request.echo,
            reuse_prefix=request.cache_prompt,
            ngram_drafts=not request.ignore_eos,  # a benchmark, whose looping reply would flatter them
        )
        return [replace(task, sampling=_with_own_seed(sampling, choice)) for choice in range(request.n)]

    def _check_tokens(self, param: str, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ApiError(f"{param}: token ids run from 0 to {self.vocab_size - 1}.", param=param)


def _with_own_seed(sampling: Sampling, choice: int) -> Sampling:
    return sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + choice)
