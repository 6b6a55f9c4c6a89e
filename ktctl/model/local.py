"""Describing a folder or a GGUF file on this machine."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ktctl.findings import KtctlError
from ktctl.hub.rules import MODEL_NOT_FOUND
from ktctl.model.config import facts_from_config, read_json
from ktctl.model.facts import GgufVariant, ModelFacts, ModelFile, Source
from ktctl.model.gguf import GgufSummary, read_summary, type_in_name
from ktctl.model.layout import (
    CONFIG,
    all_splits,
    checkpoint_identity,
    gguf_series,
    mtp_name,
    projector_name,
    shard_names,
    support_names,
)
from ktctl.model.rules import DENSE_MODEL
from ktctl.model.safetensors import read_header
from ktctl.model.side_files import SideFileError
from ktctl.model.tensor_stats import TensorStats, count_tensors, refine


def describe_path(path: Path, gguf_type: str | None) -> ModelFacts:
    path = whole_model(path)
    if path.is_file():
        return _describe_gguf(path, path.parent, [all_splits(path.name)], gguf_type)
    if not path.is_dir():
        raise KtctlError(
            MODEL_NOT_FOUND.finding(f"{path} does not exist.", fix="Correct the path in `model`.")
        )
    shards, series = shard_names(path), find_ggufs(path)
    has_config = (path / CONFIG).exists()
    if series and not (has_config and any((path / name).exists() for name in shards)):
        return _describe_gguf(path, path, series, gguf_type)
    if not has_config:
        nested = next(
            iter(sorted(path.glob(f"*/{CONFIG}")) or sorted(path.glob(f"snapshots/*/{CONFIG}"))), None
        )
        fix = f"Did you mean {nested.parent}?" if nested else "Set `model` to the folder that has them."
        raise KtctlError(MODEL_NOT_FOUND.finding(f"{path} has neither {CONFIG} nor GGUF files.", fix=fix))
    source = Source(
        name=str(path),
        folder=path,
        identity=checkpoint_identity(path, shards),
        support_files=_files(path, support_names(entry.name for entry in path.iterdir())),
        shards=_files(path, shards),
    )
    try:
        facts = facts_from_config(read_json(path / CONFIG), source)
    except KtctlError as error:
        if series and error.findings[0].id == DENSE_MODEL.id:
            return _describe_gguf(path, path, series, gguf_type)
        raise
    variants = tuple(
        each for each, summary in _readable_variants(path, series, {}).items() if not summary.is_dense
    )
    return replace(_refine_from_disk(facts), gguf=variants)


def whole_model(path: Path) -> Path:
    """A checkpoint's config or any one of its shards stands for its folder."""
    is_part = path.name == CONFIG or path.suffix == ".safetensors"
    return path.parent if is_part and path.is_file() else path


def _refine_from_disk(facts: ModelFacts) -> ModelFacts:
    """Missing or damaged shards leave the config's figures: planning needs no weights."""
    folder, stats = facts.source.folder, TensorStats()
    if folder and facts.source.shards:
        with suppress(KtctlError, OSError):
            for shard in facts.source.shards:
                stats.add(count_tensors(read_header(folder / shard.name), facts.num_layers))
            return refine(facts, stats)
    return facts


def find_ggufs(folder: Path) -> list[list[str]]:
    """Publishers put large quantizations in a folder each."""
    paths = (path for pattern in ("*.gguf", "*/*.gguf") for path in folder.glob(pattern))
    return gguf_series(str(path.relative_to(folder)) for path in paths)


def preferred_variant(variants: Sequence[GgufVariant], gguf_type: str | None) -> GgufVariant:
    """Whose headers describe the model."""
    wanted = (gguf_type or "").upper()
    return min(variants, key=lambda v: (v.type != wanted, v.download_bytes > 0, v.type != "Q4_K_M", v.bytes))


def _describe_gguf(path: Path, folder: Path, series: list[list[str]], gguf_type: str | None) -> ModelFacts:
    errors: dict[tuple[str, ...], KtctlError] = {}
    summaries = _readable_variants(folder, series, errors)
    if not summaries:
        raise min(errors.values(), key=lambda error: isinstance(error, SideFileError))
    chosen = preferred_variant(list(summaries), gguf_type)
    # Side files and other models count too, as they do in the identities that lock files hold.
    damaged = {names for names, error in errors.items() if not isinstance(error, SideFileError)}
    whole = (name for names in series if tuple(names) not in damaged for name in names)
    source = Source(str(path), folder, identity=checkpoint_identity(folder, whole))
    beside = [each.name for each in folder.glob("*.gguf")]
    projector, mtp = (
        _files(folder, [name])[0] if name else None
        for name in (projector_name(beside), mtp_name(beside, chosen.files[0].name))
    )
    return replace(summaries[chosen].facts(source), gguf=tuple(summaries), projector=projector, mtp_file=mtp)


def _readable_variants(
    folder: Path, series: list[list[str]], errors: dict[tuple[str, ...], KtctlError]
) -> dict[GgufVariant, GgufSummary]:
    """A dense model that lies beside one with experts is not a variant of it."""
    summaries = {}
    for names in series:
        try:
            summary = read_summary(folder / names[0])
        except KtctlError as error:
            errors[tuple(names)] = error
            continue
        files, kind = _files(folder, names), type_in_name(names[0]) or summary.contents.type
        summaries[GgufVariant(kind, files, sum(file.size or 0 for file in files), summary.contents)] = summary
    return {variant: summary for variant, summary in summaries.items() if not summary.is_dense} or summaries


def _files(folder: Path, names: Iterable[str]) -> tuple[ModelFile, ...]:
    return tuple(
        ModelFile(name, (folder / name).stat().st_size, True)
        if (folder / name).is_file()
        else ModelFile(name, None)
        for name in names
    )
