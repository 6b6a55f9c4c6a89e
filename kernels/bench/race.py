"""Times any OpenAI-compatible server from outside, and prints a line of JSON.

    python kernels/bench/race.py PORT

Prompts are random letters, which the benchmark's tokenizers read as a token each.
Figures are medians of three.
"""

import json
import random
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from ktctl.deploy.client import Client
from ktctl.deploy.reply import Reply

_TOGETHER = 8
_TURN_TOKENS = 100


def _letters(count: int) -> str:
    return "".join(random.choices(string.ascii_letters, k=count))


def _complete(port: int, prompt: str, tokens: int) -> Reply:
    # Greedy decoding would fall into a loop, which flatters any cache.
    options = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
    return Client(f"http://127.0.0.1:{port}", "any").complete(prompt, max_tokens=tokens, **options)


def decoding(port: int) -> dict[str, Any]:
    _complete(port, _letters(16), 384)
    replies = [_complete(port, _letters(16), 256) for _ in range(3)]
    return {
        "decode_tok_s": median(reply.decode_tok_s for reply in replies),
        "expert_hit_rate": replies[0].expert_hit_rate and median(reply.expert_hit_rate for reply in replies),
    }


def alone(port: int, longest: int = 8192) -> dict[str, Any]:
    def first_token_ms(prompts: list[str]) -> float:
        return 1000 * median(_complete(port, prompt, 1).first_token_seconds for prompt in prompts)

    decode = decoding(port)
    waits = {
        length: first_token_ms([_letters(length) for _ in range(3)])
        for length in (32, longest // 16, longest)
    }
    history = _letters(longest + 3 * _TURN_TOKENS)
    deep = _complete(port, history[:longest], 128).decode_tok_s
    turn = first_token_ms([history[: longest + number * _TURN_TOKENS] for number in (1, 2, 3)])
    return {
        **decode,
        "decode_after_longest": deep,
        "first_token_ms": waits,
        "next_turn_ms": turn,
    }


def together(port: int) -> float:
    """Tokens a second in all, from the first request's start to the last one's end."""

    def once() -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(_TOGETHER) as pool:
            replies = list(pool.map(lambda _: _complete(port, _letters(16), 512), range(_TOGETHER)))
        return sum(reply.completion_tokens for reply in replies) / (time.perf_counter() - started)

    return median(once() for _ in range(3))


if __name__ == "__main__":
    print(json.dumps(alone(int(sys.argv[1])) | {"together_tok_s": together(int(sys.argv[1]))}))
