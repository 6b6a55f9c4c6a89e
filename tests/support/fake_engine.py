"""The engine's real server over a runner with no model. `python -m tests.support.fake_engine` runs it."""

import json
import os
import socket
import sys
import threading
import time
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ktctl.engine.config import EngineConfig
from ktctl.engine.runner import Runner
from ktctl.engine.server.model_thread import ModelThread
from ktctl.engine.spec import PAGE_TOKENS, SNAPSHOT_MARGIN, CacheSizes, kv_pages

END = 256
SPECIAL_TOKENS = [
    "<|end|>",
    "<|user|>",
    "<|assistant|>",
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
]
VOCAB_SIZE = 272  # padded beyond the tokenizer's, as in real models

TEMPLATE = """
{%- if tools %}Reply with <tool_call> to use: {{ tools | tojson }}{% endif -%}
{%- for message in messages -%}
    <|user|>{{ message.role }}: {{ message.content.split("</think>")[-1] }}
    {%- for call in message.tool_calls %}[{{ call.function | tojson }}]{% endfor %}<|end|>
{%- endfor -%}
{{ "<think>" if enable_thinking }}
"""


def byte_tokenizer(special_tokens=SPECIAL_TOKENS):
    """Token n is byte n; the special tokens follow."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


def write_model(folder, template=TEMPLATE, special_tokens=SPECIAL_TOKENS, generation=None):
    folder.mkdir(parents=True, exist_ok=True)
    byte_tokenizer(special_tokens).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": special_tokens[0], "bos_token": {"content": "<s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder


def logits_after(tokens):
    """Depends on every token, so that any mistake with a cache changes the reply. Favours letters."""
    random = np.random.default_rng(zlib.crc32(np.array(tokens, np.int32).tobytes()))
    logits = random.standard_normal(VOCAB_SIZE, np.float32)
    logits[ord("a") : ord("z") + 1] += 12
    return logits


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


class FakeRunner(Runner):
    """Its pages hold the tokens, and its states their checksum. A breach of protocol lands in `breaches`."""

    vocab_size = VOCAB_SIZE

    def __init__(self, config, recurrent=False):
        sequences = recurrent * (config.concurrency + 2)
        # A token takes 8 bytes here, so a MiB stands for a KiB.
        super().__init__(
            CacheSizes(kv_pages(config), sequences, recurrent, ram_bytes=config.cache_ram_mib * 1024)
        )
        self.config = config
        self.stores = {
            "pages": np.zeros((self.sizes.pages, PAGE_TOKENS), np.int64),
            "states": np.zeros((1 + 2 * sequences, 1), np.int64),
        }
        self.batches = []
        self.breaches = []
        self.script = []  # tokens to say next, whatever the prompt
        self.before_forward = lambda steps: None
        self.spoil = lambda tokens, logits: None
        self.closed = False

    def copy_row(self, store, source, target):
        self.stores[store][target] = self.stores[store][source]

    def save_rows(self, store, rows):
        return [self.stores[store][rows]]

    def restore_rows(self, store, rows, saved):
        self.stores[store][rows] = saved[0]

    def forward(self, steps):
        self.before_forward(steps)
        self.batches.append([len(step.tokens) for step in steps])
        self._expect(len({step.cache for step in steps}) == len(steps) <= self.config.concurrency, "caches")
        self._expect(0 < sum(self.batches[-1]) <= self.config.chunk_size, "chunk size")
        self._expect(not self.shortage({step.cache: len(step.tokens) for step in steps}), "over capacity")
        self._expect(self.ram_bytes(self.caches) <= self.sizes.ram_bytes, "over its RAM")
        rows = []
        for step in steps:
            self._expect(not self.is_parked(step.cache), "parked")
            tokens = self._append(self.cache(step.cache), step.tokens)
            self._expect(len(tokens) <= self.config.context, "context")
            rows += [self._logits(tokens[: len(tokens) - back]) for back in reversed(range(step.num_logits))]
        return np.array(rows, np.float32).reshape(-1, VOCAB_SIZE)

    def _append(self, cache, new):
        start, pages, states = cache.length, self.stores["pages"], self.stores["states"]
        self.extend(cache, len(new))
        places, offsets = np.divmod(np.arange(start, cache.length), PAGE_TOKENS)
        pages[np.array(cache.pages)[places], offsets] = new
        tokens = pages[cache.pages].ravel()[: cache.length]
        if self.sizes.recurrent:
            self._expect(not start or states[cache.state] == zlib.crc32(tokens[:start]), "another state")
            states[cache.state] = zlib.crc32(tokens)
            if len(new) > SNAPSHOT_MARGIN:
                states[cache.state + 1] = zlib.crc32(tokens[:-SNAPSHOT_MARGIN])
        return tokens

    def close(self):
        self.closed = True

    def _logits(self, tokens):
        logits = logits_after(tokens)
        if self.script:
            logits[self.script.pop(0)] = 100
        self.spoil(tokens, logits)
        return logits

    def _expect(self, condition, breach):
        if not condition:
            self.breaches.append(breach)


@dataclass
class Served:
    url: str
    runner: FakeRunner
    server: object
    model: ModelThread

    @property
    def scheduler(self):
        return self.model.loaded.result()

    @property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.runner.config.model / "tokenizer.json"))

    def say(self, text):
        """Make the model give this reply to the next request."""
        self.runner.script = [*self.tokenizer.encode(text).ids, END]


@contextmanager
def serving(folder, *, api_key=None, may_load=None, recurrent=False, runner=None, **settings):
    from ktctl.engine.server.server import HttpServer

    config = EngineConfig(model=folder, weights=folder, served_name="fake", **settings)
    is_fake, runner = not runner, runner or FakeRunner(config, recurrent)

    def load(_):
        if may_load:
            may_load.wait()
        return runner

    model = ModelThread(config, load)
    model.start()
    if not may_load:
        model.loaded.result()
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    served = Served(
        f"http://127.0.0.1:{listener.getsockname()[1]}",
        runner,
        HttpServer(config, model, api_key, handle_signals=False),
        model,
    )
    thread = threading.Thread(target=served.server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield served
    finally:
        served.server.stop()
        served.server.stop()
        thread.join()
        model.join()
    assert not is_fake or runner.breaches == []


def _load_for_process(config):
    """Each forward pass waits while the file in FAKE_PAUSE exists, and fails while FAKE_BREAK's does."""

    def before_forward(_):
        runner.batches.clear()
        while Path(os.environ.get("FAKE_PAUSE", "/nowhere")).exists():
            time.sleep(0.01)
        if Path(os.environ.get("FAKE_BREAK", "/nowhere")).exists():
            raise RuntimeError("the device is gone")

    runner = FakeRunner(config)
    runner.before_forward = before_forward
    return runner


if __name__ == "__main__":
    from ktctl.engine.server.process import main

    main(sys.argv[1:], _load_for_process)
