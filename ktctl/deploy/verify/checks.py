"""The checks. Each returns a few words on what it saw, or raises the finding."""

import json
import math
import time
from itertools import chain

from ktctl.deploy.client import StatusError
from ktctl.deploy.reply import Reply
from ktctl.deploy.verify import chat, prompts, rules, tools
from ktctl.deploy.verify.agreement import distance
from ktctl.deploy.verify.prober import NotApplicableError, Prober, quoted
from ktctl.deploy.verify.reference import find_damage
from ktctl.engine.rules import NON_FINITE_LOGITS
from ktctl.findings import KtctlError, Rule
from ktctl.progress import Progress, Stage

# In nats; see `distance`. A fresh run repeats the same arithmetic, while a cached one groups the tokens
# differently, which rounds differently and can send a token to another expert.
FRESH_TOLERANCE = 0.1
CACHED_TOLERANCE = 0.5
_NOTICEABLE = 0.001  # on a CPU, where a launch repeats the last one's arithmetic

_MIN_RIGHT_ANSWERS = 3  # of five: a small model may miss a question or two
_LONG_PROMPT_CHUNKS = 2.5
_LONG_PROMPT_MIN_TOKENS = 1024
_MIN_RUNS = 3
_MAX_RUNS = 12
_MAX_RUNS_SECONDS = 120.0


class Checks:
    def __init__(self, prober: Prober, runs: int | None = None, *, at_launch: bool = False) -> None:
        self._at_launch = at_launch
        self._prober = prober
        self._target = prober.target
        self._runs = runs
        # An expert rounds differently on the CPU, and where it runs depends on earlier requests.
        self._fresh = CACHED_TOLERANCE if self._target.caches_experts else FRESH_TOLERANCE
        self._long: tuple[str, Reply] | None = None

    def known_answer(self, stage: Stage) -> str:
        if not self._target.known_answer:
            self._target.client.complete(prompts.QUESTIONS[0].text, max_tokens=1)  # it must still answer
        self._require_known_answers()
        return ", ".join(self._right_answers(_MIN_RIGHT_ANSWERS, rules.WRONG_ANSWER))

    def finite_logprobs(self, stage: Stage) -> str:
        reply = self._prober.baseline()
        _require_finite(reply)
        if not reply.tokens:
            raise NotApplicableError("the server sent none")
        return f"{len(reply.tokens)} tokens"

    def repeatable(self, stage: Stage) -> str:
        first, second = self._prober.baseline(), self._prober.sample_short()
        return _compare(first, second, self._fresh, rules.NOT_REPEATABLE, "Two uncached runs")

    def repeatable_when_long(self, stage: Stage) -> str:
        started = time.monotonic()
        filler, first = self._long_sample()
        runs, worst = 1, 0.0
        while self._needs_another_run(runs, time.monotonic() - started):
            runs += 1
            stage.detail(f"{first.prompt_tokens} tokens, run {runs}")
            reply = self._prober.sample(filler)
            _compare(first, reply, self._fresh, rules.NOT_REPEATABLE, f"Uncached runs 1 and {runs}")
            worst = max(worst, distance(first, reply))
        return f"{runs} runs of {first.prompt_tokens} tokens, {_describe_gap(worst, self._fresh)}"

    def cached_replay(self, stage: Stage) -> str:
        filler, fresh = self._long_sample()
        replay = self._prober.sample(filler, cached=True)
        runs = "A fresh run and a cached replay"
        gap = _compare(fresh, replay, CACHED_TOLERANCE, rules.CACHE_CHANGES_ANSWER, runs)
        return f"{replay.cached_tokens} tokens reported reused, {gap}"

    def shorter_after_longer(self, stage: Stage) -> str:
        """Both the start of the long prompt, which cuts its cache back, and the prompt from before it."""
        filler, _ = self._long_sample()
        start = prompts.filler(len(filler) // 3)
        cut_back, fresh = self._prober.sample(start, cached=True), self._prober.sample(start)
        rule = rules.WRONG_AFTER_LONG_PROMPT
        _compare(fresh, cut_back, CACHED_TOLERANCE, rule, "A fresh run and one after a longer prompt")
        before, after = self._prober.baseline(), self._prober.sample_short()
        return _compare(before, after, self._fresh, rule, "Runs before and after a long prompt")

    def known_answer_when_long(self, stage: Stage) -> str:
        self._require_known_answers()
        filler, sample = self._long_sample()
        return self._answer_after(filler, sample.prompt_tokens)

    def full_context(self, stage: Stage) -> str:
        self._long_sample()  # to know how long a token is
        filler, sample = self._sample_of(self._prober.room)
        filled = f"{sample.prompt_tokens} of {self._target.context} tokens"
        if self._target.known_answer:
            self._answer_after(filler, sample.prompt_tokens)
        return filled

    def reference(self, stage: Stage) -> str:
        reference, reply = self._target.reference, self._prober.baseline()
        if not reference or not reply.tokens:
            raise NotApplicableError("there are no log probabilities from an earlier launch")
        if not (earlier := reference.read()):
            reference.write(reply)
            return "recorded for later launches"
        # The experts on a GPU differ from launch to launch, and round differently there.
        usual, tolerance = (CACHED_TOLERANCE,) * 2 if self._target.on_gpu else (_NOTICEABLE, FRESH_TOLERANCE)
        gap, conversion = distance(earlier, reply), self._target.conversion
        damage = []
        if conversion and not gap <= usual:
            stage.detail("the answers have changed; reading the weights")
            damage = find_damage(conversion, Progress())
        if not damage and gap <= tolerance:
            return _describe_gap(gap, tolerance)
        evidence = [f"then: {quoted(earlier.text)}", f"now:  {quoted(reply.text)}"]
        if damage or not self._at_launch:
            raise KtctlError(*damage, rules.ANSWERS_CHANGED.finding(evidence=evidence))
        reference.write(reply)
        raise NotApplicableError("it was recorded anew", rules.REFERENCE_RENEWED.finding(evidence=evidence))

    def weights(self, stage: Stage) -> str:
        if not self._target.conversion:
            raise NotApplicableError("ktctl did not convert them")
        stage.detail("reading every part")
        if damage := find_damage(self._target.conversion, Progress()):
            raise KtctlError(*damage)
        return "every part has its checksum"

    def expert_cache(self, stage: Stage) -> str:
        stage.detail("comparing every slot with RAM")
        found = json.loads(self._target.client.request("POST", "/expert-cache/check", {}))
        if found["damaged"]:
            message = f"{found['damaged']} of {found['checked']} experts in VRAM differ from those in RAM."
            raise KtctlError(rules.EXPERT_CACHE_DAMAGED.finding(message))
        return f"{found['checked']} experts in VRAM are as in RAM"

    def one_message(self, stage: Stage) -> str:
        if self._at_launch:  # a base model may never be used through its template
            self._require_known_answers()
        return chat.one_message(self._target)

    def conversation(self, stage: Stage) -> str:
        return chat.conversation(self._target)

    def schema(self, stage: Stage) -> str:
        return chat.schema(self._target)

    def tool_call(self, stage: Stage) -> str:
        self._require_known_answers()
        return tools.round_trip(self._target)

    def _require_known_answers(self) -> None:
        if not self._target.known_answer:
            raise NotApplicableError("verify.known_answer is false", rules.KNOWN_ANSWER_SKIPPED.finding())

    def _needs_another_run(self, runs: int, seconds: float) -> bool:
        if self._runs:
            return runs < self._runs
        return runs < _MIN_RUNS or (runs < _MAX_RUNS and seconds < _MAX_RUNS_SECONDS)

    def _long_sample(self) -> tuple[str, Reply]:
        if not self._long:
            self._prober.baseline()
            target = self._target
            tokens = int(max(target.chunk_size, target.gpu_prefill_threshold) * _LONG_PROMPT_CHUNKS)
            self._long = self._sample_of(min(max(tokens, _LONG_PROMPT_MIN_TOKENS), self._prober.room))
        return self._long

    def _sample_of(self, tokens: int) -> tuple[str, Reply]:
        """Lengths are estimates, so a prompt that is refused is tried again a little shorter."""
        for share in (1.0, 0.97, 0.9, 0.8):
            filler = self._prober.filler(int(tokens * share))
            try:
                reply = self._prober.sample(filler)
            except StatusError as error:
                if not error.is_bad_request:
                    raise
                reason = str(error)
            else:
                _require_finite(reply)
                return filler, reply
        message = f"The server refused about {int(tokens * share)} tokens of {self._target.context} planned."
        raise KtctlError(rules.CONTEXT_NOT_SERVED.finding(message, evidence=[reason]))

    def _answer_after(self, filler: str, tokens: int) -> str:
        message = f"After {tokens} tokens of other text, the server no longer answers a trivial question."
        # Other text distracts even a healthy small model, so one right answer will do.
        (answer,) = self._right_answers(1, rules.WRONG_ON_LONG_PROMPTS, message, filler)
        return f"{answer}, after {tokens} tokens"

    def _right_answers(
        self, needed: int, rule: Rule, message: str | None = None, after: str = ""
    ) -> list[str]:
        """Asks only until the outcome is certain."""
        right, wrong = [], []
        for question in prompts.QUESTIONS:
            answered, said = self._prober.ask(question, after)
            if answered:
                right.append(question.answer)
            else:
                wrong.append((f"asked: {question.text}", f"got:   {quoted(said)}, not {question.answer}"))
            if len(right) == needed:
                return right
            if len(wrong) > len(prompts.QUESTIONS) - needed:
                break
        raise KtctlError(rule.finding(message, evidence=chain(*wrong)))


def _require_finite(reply: Reply) -> None:
    for place, token in enumerate(reply.tokens, start=1):
        if not math.isfinite(token.logprob):
            message = f"Token {place} after a prompt of {reply.prompt_tokens} has no finite log probability."
            raise KtctlError(NON_FINITE_LOGITS.finding(message, evidence=[quoted(reply.text)]))


def _compare(first: Reply, second: Reply, tolerance: float, rule: Rule, runs: str) -> str:
    _require_finite(second)
    gap = distance(first, second)
    if not gap <= tolerance:
        apart = f"are {gap:.2f} nats apart (tolerance {tolerance})" if math.isfinite(gap) else "disagree"
        message = f"{runs}, greedy and with the same {first.prompt_tokens}-token prompt, {apart}."
        evidence = [f"one:   {quoted(first.text)}", f"other: {quoted(second.text)}"]
        raise KtctlError(rule.finding(message, evidence=evidence))
    return _describe_gap(gap, tolerance)


def _describe_gap(gap: float, tolerance: float) -> str:
    return f"{gap:.3f} nats apart (tolerance {tolerance})" if gap else "identical"
