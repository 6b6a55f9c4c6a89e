"""Runs llama.cpp's converter on several checkpoints, since importing it takes far longer than a tiny one.

Its arguments are llama.cpp's source and, in JSON, pairs of a splitting rule and the converter's arguments.
"""

import json
import multiprocessing
import sys

source, jobs = sys.argv[1:]
sys.path[:1] = [source, f"{source}/gguf-py"]

import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from conversion.deepseek import DeepseekV32Model  # noqa: E402
from conversion.gemma import Gemma4Model  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402, F401  # once, for all the children

Gemma4Model.set_vocab = TextModel._set_vocab_gpt2  # its own takes only a vocabulary of characters
DeepseekV32Model.set_vocab = (
    TextModel.set_vocab
)  # its own insists on a tokenizer class that adds a first token

for rule, arguments in json.loads(jobs):
    # It names the rule by a digest of the tokenizer's output, and knows only published tokenizers.
    TextModel.get_vocab_base_pre = lambda *_, rule=rule: rule
    sys.argv[1:] = arguments
    # In a child, since it keeps --mtp and --no-mtp in its classes.
    (child := multiprocessing.get_context("fork").Process(target=convert_hf_to_gguf.main)).start()
    child.join()
    if child.exitcode:
        sys.exit(child.exitcode)
