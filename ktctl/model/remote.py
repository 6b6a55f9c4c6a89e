"""Describing a repository on the hub, fetching only its config and headers, and those only once."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ktctl.findings import Kind, KtctlError
from ktctl.hub import cache
from ktctl.hub.listing import Listing, list_revision
from ktctl.hub.rules import MODEL_NOT_FOUND, NoRangesError
from ktctl.model.config import facts_from_config, read_json
from ktctl.model.facts import GgufVariant, ModelFacts, Source
from ktctl.model.layout import (
    CONFIG,
    INDEX,
    checked_name,
    gguf_series,
    mtp_name,
    projector_name,
    shard_names,
    support_names,
)
from ktctl.model.reading import ReadAt
from ktctl.model.remote_files import MALFORMED, each_header, model_file
from ktctl.model.remote_gguf import chosen_variant, describe_variants, model_variants, sized
from ktctl.model.rules import DENSE_MODEL, SIDE_FILE
from ktctl.model.safetensors import parse_header
from ktctl.model.tags import tags_of
from ktctl.model.tensor_stats import TensorStats, count_tensors, refine
from ktctl.progress import Stage


def describe_repo(
    repo: str, revision: str, choice: str | None, gguf_type: str | None, refresh: bool
) -> ModelFacts:
    """`choice` is a tag or a file, and makes that GGUF the whole model."""
    listing = list_revision(repo, revision, refresh)
    for name in listing.entries:
        checked_name(name, repo)
    source = Source(
        name=repo,
        folder=listing.folder,
        repo=repo,
        revision=revision,
        commit=listing.commit,
        identity=listing.commit,
    )
    if choice:
        variants = [chosen_variant(listing, choice)]
    else:  # those with `imatrix` in their names come second, so that a locked type keeps its files
        variants = model_variants(listing) or model_variants(listing, with_imatrix=True)
    if not choice and any(name.endswith(".safetensors") for name in listing.entries):
        try:
            facts = _describe_checkpoint(listing, source)
            return replace(facts, gguf=tuple(sized(variant, facts) for variant in variants))
        except KtctlError as error:
            if not (variants and error.findings[0].id == DENSE_MODEL.id):
                raise
    if variants:
        from_config = partial(_from_config, listing, source) if CONFIG in listing.entries else None
        facts = describe_variants(listing, source, variants, gguf_type, from_config)
        names = projector_name(listing.entries), mtp_name(listing.entries, variants[0].files[0].name)
        projector, mtp = (model_file(listing, name) if name else None for name in names)
        return replace(facts, projector=projector, mtp_file=mtp)
    if gguf_series(listing.entries):
        raise KtctlError(SIDE_FILE.finding(f"{repo} has only files that go beside a model."))
    return _describe_checkpoint(listing, source)


def tagged_variants(repo: str, revision: str) -> dict[str, GgufVariant]:
    return tags_of(model_variants(list_revision(repo, revision, refresh=False), with_imatrix=True))


def _describe_checkpoint(listing: Listing, source: Source) -> ModelFacts:
    facts = _from_config(listing, source)
    if INDEX in listing.entries:
        _fetch_small(listing, INDEX)
    shards = tuple(model_file(listing, name) for name in shard_names(listing.folder, listing.entries))
    support_files = tuple(model_file(listing, name) for name in support_names(listing.entries))
    facts = replace(facts, source=replace(source, support_files=support_files, shards=shards))
    if stats := _tensor_stats(listing, facts):
        return refine(facts, stats)
    sizes = [shard.size for shard in shards if shard.size]
    return replace(facts, checkpoint_bytes=sum(sizes)) if shards and len(sizes) == len(shards) else facts


def _from_config(listing: Listing, source: Source) -> ModelFacts:
    if CONFIG not in listing.entries:
        raise KtctlError(MODEL_NOT_FOUND.finding(f"{listing.repo} has neither {CONFIG} nor GGUF files."))
    _fetch_small(listing, CONFIG)
    return facts_from_config(read_json(listing.folder / CONFIG), source)


def _fetch_small(listing: Listing, name: str) -> None:
    if not model_file(listing, name).present:
        from ktctl.hub.client import retry_once
        from ktctl.hub.transfer import Transfer

        retry_once(Transfer(listing.file(name), Stage()).attempt)


def _tensor_stats(listing: Listing, facts: ModelFacts) -> TensorStats | None:
    """None where the headers cannot be had. That is saved only if asking again would not help."""
    name, shards = f"tensors-{listing.commit}", facts.source.shards
    if saved := cache.read_metadata(listing.repo, name):
        with suppress(*MALFORMED):
            return TensorStats(
                {role: Counter(counts) for role, counts in saved["elements"].items()}, saved["file_bytes"]
            )
        if saved.get("unreadable") and not all(shard.present for shard in shards):
            return None
    if not shards:
        return None

    def count(read: ReadAt, label: str, size: int | None) -> TensorStats:
        return count_tensors(parse_header(read, label, size), facts.num_layers)

    stats = TensorStats()
    try:
        for part in each_header(listing, shards, count, need_ranges=True):
            stats.add(part)
    except KtctlError as error:
        if isinstance(error, NoRangesError) or error.findings[0].kind is not Kind.HUB_ACCESS:
            cache.write_metadata(listing.repo, name, {"unreadable": True})
        return None
    cache.write_metadata(listing.repo, name, vars(stats))
    return stats
