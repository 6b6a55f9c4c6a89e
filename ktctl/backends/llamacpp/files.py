"""The GGUF that a plan serves: one of the model's own, the one at `weights.path`, or one still to be made."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ktctl.backends.choices import Method
from ktctl.backends.interface import PlanInputs
from ktctl.backends.inventory import ExistingWeights
from ktctl.backends.llamacpp import rules
from ktctl.backends.llamacpp.quants import DECODING_COSTS, Quant, estimate_contents, find_quant, quant_of
from ktctl.backends.memory import DiskItem
from ktctl.findings import Finding, KtctlError
from ktctl.model import ModelFacts
from ktctl.model.facts import Format, GgufContents, GgufVariant, ModelFile


@dataclass(frozen=True, kw_only=True)
class ExistingGguf(ExistingWeights):
    facts: ModelFacts | None  # None if the files cannot be read


@dataclass(frozen=True)
class Gguf:
    quant: Quant
    contents: GgufContents
    origin: ModelFacts  # what describes the folder or repository that would have it
    variant: GgufVariant | None  # None if it is not there

    @property
    def path(self) -> Path | None:
        """Of its first split."""
        if self.variant is None or self.origin.source.folder is None:
            return None
        return self.origin.source.folder / self.variant.files[0].name

    @property
    def mtp_file(self) -> ModelFile | None:
        """The one beside a published file that lacks the layer."""
        return self.origin.mtp_file if self.variant and not self.contents.mtp_bytes else None

    @property
    def downloads(self) -> list[DiskItem]:
        if self.variant is None or self.origin.source.repo is None:
            return []
        size = self.variant.bytes
        return [DiskItem(f"{self.quant.name} GGUF", size, "hub", size - self.variant.download_bytes)]


def origin_of(inputs: PlanInputs) -> ModelFacts:
    facts = inputs.existing.facts if isinstance(inputs.existing, ExistingGguf) else None
    return facts or inputs.model


def projector_of(inputs: PlanInputs) -> ModelFile | None:
    return origin_of(inputs).projector if inputs.profile.vision else None


@lru_cache(maxsize=256)
def find_gguf(inputs: PlanInputs, name: str) -> Gguf | None:
    origin, quant = origin_of(inputs), find_quant(name)
    for variant in origin.gguf:
        if variant.type.upper() == name.upper() or (quant and find_quant(variant.type) == quant):
            if variant.contents:
                return Gguf(quant or quant_of(variant.contents), variant.contents, origin, variant)
            if quant:
                return Gguf(quant, estimate_contents(inputs.model, quant), origin, variant)
    return Gguf(quant, estimate_contents(inputs.model, quant), origin, None) if quant else None


def gguf_of(inputs: PlanInputs, method: str) -> Gguf:
    gguf = find_gguf(inputs, method)
    assert gguf is not None, method
    return gguf


def _is_native_mxfp4(model: ModelFacts, gguf: Gguf) -> bool:
    """Whether the experts were released in MXFP4. Then each of the model's GGUFs has them so."""
    if gguf.variant is None or not model.gguf_only:
        return model.expert_precision.format is Format.MXFP4 and gguf.contents.expert_types[:1] == ("MXFP4",)
    offered = [gguf.contents, *(variant.contents for variant in gguf.origin.gguf)]
    return all(contents.expert_types[:1] == ("MXFP4",) for contents in offered if contents)


def method_of(model: ModelFacts, gguf: Gguf) -> Method:
    contents, parameters = gguf.contents, model.parameters
    expert_bytes = sum(contents.expert_bytes) / parameters.routed_experts
    read_bytes = sum(contents.dense_bytes) + (contents.head_bytes or contents.embedding_bytes)
    return Method(
        name=gguf.quant.name,
        expert_bytes=expert_bytes,
        gpu_expert_bytes=expert_bytes,
        dense_bytes=read_bytes / (parameters.dense_layers + (parameters.head or parameters.embeddings)),
        error=0 if _is_native_mxfp4(model, gguf) else gguf.quant.error,
        decoding_cost=DECODING_COSTS.get(next(iter(contents.expert_types), ""), 1),
        arithmetic="float" if gguf.quant.is_float else "int8",
    )


def inspect_gguf(path: Path, model: ModelFacts) -> ExistingGguf | None:
    """A GGUF file, or a folder with one or more. None if `path` is neither."""
    from ktctl.model.describe import describe_model
    from ktctl.model.inspect import check_files

    if not (path.suffix.lower() == ".gguf" or (path.is_dir() and any(path.rglob("*.gguf")))):
        return None
    try:
        facts = describe_model(str(path))
    except KtctlError as error:
        return ExistingGguf(method=None, findings=error.findings, facts=None)
    findings = (*_other_model(path, facts, model), *check_files(path))
    return ExistingGguf(
        None, min((each.bytes for each in facts.gguf), default=0), None, findings, facts=facts
    )


def _other_model(path: Path, held: ModelFacts, wanted: ModelFacts) -> list[Finding]:
    def key(model: ModelFacts) -> str:
        experts = f"{model.num_experts} experts of {model.hidden_size} x {model.expert_width}"
        return f"{len(model.moe_layers)} layers with {experts}"

    if key(held) == key(wanted):
        return []
    message = f"{path} has {key(held)}, but {wanted.source.name} has {key(wanted)}."
    return [rules.WEIGHTS_MISMATCH.finding(message, fix="Point weights.path at a GGUF of this model.")]
