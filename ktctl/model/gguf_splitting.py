"""How text is split before merging. A GGUF only names its rule, so the patterns of each name are here."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is taken without merging
    adds_bos: bool = False  # where the file does not say


# Vocabularies of characters and not of bytes. They have no rule, and go by `tokenizer.ggml.model`.
SENTENCEPIECE, GEMMA4 = "llama", "gemma4"

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str, trailing: str, excluded: str = "") -> str:
    """A word also ends where a capital follows a small letter."""
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|{_SPACES}"


_RULES = {
    ("gpt-2", "mpt", "olmo"): Splitting((_GPT2,)),
    ("refact", "starcoder", "command-r", "smollm"): Splitting((_DIGIT, _GPT2)),
    ("qwen2", "deepseek-r1-qwen", "hunyuan", "solar-open"): Splitting((_by_words(_DIGIT),)),
    ("qwen35",): Splitting((_by_words(_DIGIT, r"\p{L}\p{M}"),)),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Splitting((_by_words(_THREE_DIGITS),)),
    ("glm4", "glm5"): Splitting((_by_words(_THREE_DIGITS),), whole_words=True),
    ("llama-bpe", "llama3", "llama-v3"): Splitting((_by_words(_THREE_DIGITS),), True, adds_bos=True),
    ("gpt-4o", "llama4", "minimax-m2"): Splitting((_by_case(_THREE_DIGITS, f"{_ENDING}?", r"\r\n/"),)),
    ("tekken",): Splitting((_by_case(_DIGIT, "", r"\r\n/"),), True, adds_bos=True),
    ("kimi-k2",): Splitting(
        (r"\p{Han}+|" + _by_case(_THREE_DIGITS, f"{_ENDING}?", r"\r\n", r"&&[^\p{Han}]"),), whole_words=True
    ),
    ("deepseek-v3", "joyai-llm"): Splitting(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
    ("deepseek-llm",): Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?" "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        )
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _RULES.items() for name in names}
TOKENIZERS = frozenset({*SPLITTINGS, SENTENCEPIECE, GEMMA4})
