"""Which guesses of the next tokens the engine can make for a model."""

from functools import lru_cache

from ktctl.backends.choices import Offer
from ktctl.backends.interface import PlanInputs
from ktctl.engine import spec
from ktctl.engine.runners.torch.spec import is_fused
from ktctl.model import ModelFacts
from ktctl.model.facts import ModelFile
from ktctl.profile.placement import Placement

_NGRAMS = "Where a reply repeats earlier text, several tokens are checked at once. The text is the same."


def offers(inputs: PlanInputs, on_gpu: bool) -> dict[str, Offer]:
    """For the native runner, or the fused layers."""
    most = spec.DEVICE_DRAFT_TOKENS if on_gpu else spec.MAX_DRAFT_TOKENS
    return {
        "draft": Offer(
            ["ngram", "mtp"] if on_gpu and has_mtp(inputs) else ["ngram"],
            _NGRAMS,
            "The model's own layer guesses tokens ahead, and one pass checks them all. The text is the same.",
            legacy="off",
            pinnable=["off"],
            hint="mtp needs a GPU, and a model with fused layers whose files kept the MTP layer.",
            by_speed=True,
        ),
        "draft_tokens": Offer(
            [min(spec.DRAFT_TOKENS, most)],
            "At most; as many as have paid so far.",
            pinnable=range(1, most + 1),
        ),
    }


@lru_cache(maxsize=16)
def has_mtp(inputs: PlanInputs) -> bool:
    model = inputs.model
    return is_fused(model) and (_holds_mtp(model) or bool(_file_beside(model)))


def mtp_file(model: ModelFacts, placement: Placement) -> ModelFile | None:
    return _file_beside(model) if placement.draft == "mtp" else None


def _file_beside(model: ModelFacts) -> ModelFile | None:
    """The one beside a GGUF that lacks the layer."""
    return model.mtp_file if model.gguf_only and not _holds_mtp(model) else None


def _holds_mtp(model: ModelFacts) -> bool:
    """A config keeps announcing the layer after a quantizer has dropped it."""
    is_announced = model.gguf_only or model.announces_mtp
    return is_announced and model.parameters.unserved >= model.num_experts * model.expert_parameters
