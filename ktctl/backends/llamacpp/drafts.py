"""Speculative decoding in llama-server: from the model's own MTP layer, or from n-grams of the text."""

from collections.abc import Iterator

from ktctl.backends.arguments import flags_in
from ktctl.backends.choices import Offer
from ktctl.backends.interface import PlanInputs
from ktctl.backends.llamacpp import rules
from ktctl.backends.llamacpp.files import Gguf
from ktctl.backends.llamacpp.options import binary_of
from ktctl.findings import Finding
from ktctl.model.facts import ModelTask
from ktctl.profile.placement import Placement

_OWN_FLAGS = {"--spec-type", "--spec-default", "--model-draft", "--spec-draft-model", "-md"}
_MTP_TOKENS, _NGRAM_TOKENS = 2, 48
# Others carry the layer too, but the server has no graph for it.
_RUNS_MTP = {
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe"),
    *("mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35"),
}


def offers(inputs: PlanInputs, gguf: Gguf) -> dict[str, Offer]:
    """N-grams pay only where a reply repeats its prompt, which no plan can know, so they must be pinned."""
    profile, binary = inputs.profile, binary_of(inputs)
    can_draft = binary.has("--spec-type") and binary.has("--spec-draft-n-max")
    if (
        not can_draft
        or inputs.model.task is not ModelTask.GENERATE
        or _OWN_FLAGS & {*flags_in(profile.extra_args)}
    ):
        return {}
    has_mtp = _has_mtp(inputs, gguf)
    draft = Offer(
        ["off", "mtp"] if has_mtp else ["off"],
        "Guessing tokens ahead would not be faster. `ngram` helps an agent that rewrites files.",
        "The model's own layer guesses tokens ahead, and one pass checks them all.",
        legacy="off",
        by_speed=True,
    )
    kind = profile.placement.draft or ("mtp" if has_mtp else "off")
    count = Offer(
        [_NGRAM_TOKENS if kind == "ngram" else _MTP_TOKENS],
        "The most tokens guessed at a time; later ones are seldom right.",
    )
    return {"draft": draft} if kind == "off" else {"draft": draft, "draft_tokens": count}


def check(inputs: PlanInputs, placement: Placement, gguf: Gguf) -> Iterator[Finding]:
    if placement.draft == "mtp" and not _has_mtp(inputs, gguf):
        message = f"draft is mtp, but the {gguf.quant.name} file has no MTP layer that this server can run."
        yield rules.BAD_VALUE.finding(message, changes={"placement.draft": None})


def arguments(placement: Placement, gguf: Gguf) -> list[str]:
    count = str(placement.draft_tokens)
    if placement.draft == "mtp":
        file, folder = gguf.mtp_file, gguf.origin.source.folder
        beside = ["--model-draft", str(folder / file.name)] if file and folder else []
        return ["--spec-type", "draft-mtp", "--spec-draft-n-max", count, *beside]
    return ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-m", count] * (placement.draft == "ngram")


def _has_mtp(inputs: PlanInputs, gguf: Gguf) -> bool:
    kinds = binary_of(inputs).draft_kinds
    can_run = gguf.contents.architecture in _RUNS_MTP and (kinds is None or "draft-mtp" in kinds)
    return can_run and bool(gguf.contents.mtp_bytes or gguf.mtp_file)
