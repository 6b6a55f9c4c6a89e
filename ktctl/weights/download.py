"""Getting a model's files onto the disk, whole."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

from ktctl.files import write_text
from ktctl.findings import KtctlError
from ktctl.hub import cache, checksums
from ktctl.hub.rules import HUB_OFFLINE
from ktctl.model import GgufVariant, ModelFacts, Source
from ktctl.model.facts import ModelFile, missing_bytes
from ktctl.model.inspect import check_files
from ktctl.model.reading import damaged
from ktctl.model.rules import MISSING_FILE
from ktctl.model.threads import map_in_threads
from ktctl.progress import Progress
from ktctl.units import format_bytes
from ktctl.weights.disk import explaining_writes, require_space
from ktctl.weights.rules import DOWNLOAD_DECLINED

CONFIRM_ABOVE = 10**10
_THREADS = 8


def download(facts: ModelFacts, progress: Progress, *, weights: bool = True) -> Path:
    """The model's folder, with its config and tokenizer and, if `weights`, its safetensors."""
    source = facts.source
    if weights and source.repo and not source.shards:
        if constants.HF_HUB_OFFLINE:
            raise KtctlError(HUB_OFFLINE.finding(f"The weights of {source.name} are not in the cache."))
        raise KtctlError(MISSING_FILE.finding(f"No safetensors files of {source.name} could be found."))
    folder = _fetch(
        source, source.support_files, source.shards if weights else (), facts.checkpoint_bytes, progress
    )
    return _checked(folder) if weights else folder


def download_gguf(facts: ModelFacts, variant: GgufVariant, progress: Progress) -> Path:
    """The variant's file, or its first split."""
    return _checked(_fetch(facts.source, (), variant.files, variant.bytes, progress) / variant.files[0].name)


def download_side_file(facts: ModelFacts, file: ModelFile | None, progress: Progress) -> None:
    if file:
        _fetch(facts.source, (), [file], file.size or 0, progress)


def find_damaged(paths: Sequence[Path], progress: Progress, *, reread: bool = False) -> list[Path]:
    """Those files in the hub's cache that are not what the hub published."""
    unread = _to_check(paths, reread=reread)
    if not unread:
        return []
    with progress.stage("Checking the download", total=sum(path.stat().st_size for path in unread)) as stage:
        intact = map_in_threads(
            lambda path: checksums.matches(path, unread[path], stage, reread=True), list(unread), _THREADS
        )
        stage.detail(f"{sum(intact)} of {len(intact)} files intact")
    return [path for path, whole in zip(unread, intact, strict=True) if not whole]


def check_in_background(source: Source) -> Future[None] | None:
    """Start on a download that is all there but was never checked. The future fails if it is damaged."""
    if not (source.repo and source.folder):
        return None
    shards = [source.folder / file.name for file in source.shards]
    everything = [*shards, *(source.folder / file.name for file in source.support_files)]
    if not all(map(Path.is_file, everything)) or not _to_check(shards):
        return None
    check: Future[None] = Future()

    def run() -> None:
        try:
            if broken := find_damaged(shards, Progress()):
                raise _wrong_sha256(broken[0])
            check.set_result(None)
        except BaseException as error:
            check.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # Ctrl-C must not wait for a terabyte to be read
    return check


def _to_check(paths: Sequence[Path], *, reread: bool = False) -> dict[Path, str]:
    """Each file that has to be read, with the SHA-256 that it should have."""
    published = {path: sha256 for path in paths if (sha256 := checksums.published_sha256(path))}
    return {
        path: sha256
        for path, sha256 in published.items()
        if reread or not checksums.is_verified(path, sha256)
    }


def _wrong_sha256(path: Path) -> KtctlError:
    return damaged(path, "does not have the SHA-256 that the hub published")


def _checked(path: Path) -> Path:
    if findings := check_files(path):
        raise KtctlError(*findings)
    return path


def _fetch(
    source: Source,
    support: Sequence[ModelFile],
    weights: Sequence[ModelFile],
    weight_bytes: int,
    progress: Progress,
) -> Path:
    folder, repo, commit = source.folder, source.repo, source.commit
    if folder is None:
        raise KtctlError(MISSING_FILE.finding(f"{source.name} was described without its files."))
    if repo is None or commit is None:
        return folder
    on_disk = [folder / file.name for file in weights if (folder / file.name).is_file()]
    broken = find_damaged(on_disk, progress)
    if broken and constants.HF_HUB_OFFLINE:
        raise _wrong_sha256(broken[0])
    for path in broken:
        progress.note(f"{path.name} is damaged, and will be downloaded again.")
    whole = set(on_disk) - set(broken)
    weights = tuple(replace(file, present=folder / file.name in whole) for file in weights)
    small = [file for file in support if not (folder / file.name).is_file()]
    wanted = [*small, *(file for file in weights if not file.present)]
    if wanted:
        total = sum(file.size or 0 for file in small) + (
            missing_bytes(weights, weight_bytes) if weights else 0
        )
        with explaining_writes(cache.repo_folder(repo)):
            files = [cache.HubFile(repo, commit, file.name, file.size, file.sha256) for file in wanted]
            _transfer(repo, files, total, progress)
            _name_revision(repo, source.revision, commit)
    return folder


def _transfer(repo: str, files: Sequence[cache.HubFile], total: int, progress: Progress) -> None:
    from ktctl.hub.transfer import Transfer, remove_abandoned

    if constants.HF_HUB_OFFLINE:
        message = f"{len(files)} files of {repo} are not in the cache, and offline mode is on."
        raise KtctlError(HUB_OFFLINE.finding(message, evidence=[file.name for file in files[:5]]))
    remove_abandoned(repo)
    done = sum(checksums.partial_bytes(file) for file in files)
    require_space({cache.repo_folder(repo): total - done})
    question = f"Download {format_bytes(total - done)} of {repo} into {constants.HF_HUB_CACHE}?"
    if total - done > CONFIRM_ABOVE and not progress.confirm(question):
        raise KtctlError(DOWNLOAD_DECLINED.finding(f"{repo} was not downloaded."))
    cancel = threading.Event()
    with progress.stage(f"Downloading {repo}", total=total or None, done=done) as stage:
        try:
            map_in_threads(lambda file: Transfer(file, stage, cancel).run(), files, _THREADS)
        finally:
            cancel.set()
        size = sum(file.path.stat().st_size for file in files)
        stage.detail(format_bytes(size))


def _name_revision(repo: str, revision: str, commit: str) -> None:
    """So that other tools find the download by its branch, offline too."""
    if not commit.startswith(revision):
        with suppress(OSError):
            write_text(cache.repo_folder(repo) / "refs" / revision, commit)
