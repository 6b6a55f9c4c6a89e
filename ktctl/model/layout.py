"""Which files make up a model, and what its tensors are called whatever wraps the language model."""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ktctl.findings import KtctlError
from ktctl.model.config import read_json
from ktctl.model.reading import damaged, opened
from ktctl.model.rules import UNSAFE_NAME

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
MAX_SHARDS = 100_000

_SAMPLE_BYTES = 1024
_SUPPORT_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".py", "merges.txt", "vocab.txt")
_NUMBERED = re.compile(r"(.*[-_])(\d{1,6})(-of-(\d{1,6})\.\w+)")
_NESTING = re.compile(r"^(?:model\.language_model\.|language_model\.(?:model\.)?)")


def checked_name(name: object, origin: object) -> str:
    """A file name from an index or a hub, refused unless it stays inside the model's folder."""
    parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
    if any(part in ("", ".", "..") or "\\" in part or len(part.encode()) > 255 for part in parts):
        raise KtctlError(
            UNSAFE_NAME.finding(f"{origin} names {name!r:.200}, which is not inside its folder.")
        )
    return "/".join(parts)


def support_names(names: Iterable[str]) -> list[str]:
    """The config, index, tokenizer, chat template and model code."""
    return sorted(
        name
        for name in names
        if "/" not in name
        and name.endswith(_SUPPORT_SUFFIXES)
        and (name == INDEX or not name.endswith(".index.json"))
    )


def shard_names(folder: Path, names: Collection[str] | None = None) -> list[str]:
    """The safetensors files that the model should have, given those on offer (by default, in `folder`)."""
    if names is None:
        names = [path.name for path in folder.iterdir()]
    # transformers, too, prefers the single file to an index that was left behind.
    if SINGLE_SHARD in names:
        return [SINGLE_SHARD]
    if INDEX in names:
        return sorted(set(read_index(folder).values()))
    found = [name for name in names if name.endswith(".safetensors") and not re.search(r"/|^\.", name)]
    # Mistral's repositories hold a second copy, in their own layout.
    preferred = [name for name in found if name.startswith("model")] or found
    series = {name for first in _one_of_each_series(preferred) for name in all_splits(first)}
    return sorted(series)


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's shard."""
    path = folder / INDEX
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise damaged(path, "has no weight_map of file names")
    distinct = set(shards.values())
    if len(distinct) > MAX_SHARDS:
        raise damaged(path, f"names {len(distinct):,} shards; the limit is {MAX_SHARDS:,}")
    for name in distinct:
        checked_name(name, path)
    return shards


def all_splits(name: str) -> list[str]:
    """The whole series that `m-00002-of-00003.gguf` belongs to; any other name stands alone."""
    match = _NUMBERED.fullmatch(name)
    if not match or not 0 < int(match[2]) <= int(match[4]) <= MAX_SHARDS:
        return [name]
    return [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)]


def gguf_series(names: Iterable[str], *, with_imatrix: bool = False) -> list[list[str]]:
    """The models among some GGUF files, each as its splits. A few have `imatrix` in their names."""
    left_out = r"mmproj|^\." if with_imatrix else r"mmproj|imatrix|^\."
    models = (
        name
        for name in sorted(names)
        if name.lower().endswith(".gguf") and not re.search(left_out, PurePosixPath(name).name)
    )
    return [all_splits(name) for name in _one_of_each_series(models)]


def projector_name(names: Iterable[str]) -> str | None:
    """F16 runs on every device, and F32 is twice its size for nothing."""
    found = (name for name in names if re.search(r"mmproj[^/]*\.gguf$", name))
    ranks = {"F16": 0, "BF16": 1, "F32": 3}
    return min(
        found, key=lambda name: (ranks.get(re.split(r"[-.]", name.upper())[-2], 2), name), default=None
    )


def mtp_name(names: Iterable[str], model: str) -> str | None:
    """Of the `mtp-` files that are named after the GGUF `model`, the one nearest to 4 bits."""
    bits = {}
    for name in names:
        match = re.fullmatch(
            r"mtp-(.+?)[-.](?:UD-)?[A-Z]+(\d+)\w*\.gguf", PurePosixPath(name).name, re.IGNORECASE
        )
        if match and PurePosixPath(model).name.lower().startswith(match[1].lower()):
            bits[name] = int(match[2])
    return min(bits, key=lambda name: (abs(bits[name] - 4), name), default=None)


def _one_of_each_series(names: Iterable[str]) -> Iterable[str]:
    return {_NUMBERED.sub(r"\1\3", name): name for name in names}.values()


def checkpoint_identity(folder: Path, shards: Iterable[str]) -> str:
    """Survives a move of the folder and edits to its config, such as a longer context."""
    digest = hashlib.sha256()
    for name in shards:
        with suppress(KtctlError, OSError), opened(folder / name) as (read, size):
            digest.update(repr((name, size, (folder / name).stat().st_mtime_ns)).encode())
            # Images and archives give every file one time, and a fine-tune has its base's sizes.
            for quarter in (1, 2, 3):
                digest.update(read(size * quarter // 4, _SAMPLE_BYTES))
    return f"local-{digest.hexdigest()[:32]}"


def plain_tensor_name(name: str) -> str:
    """`model.layers.0...` and `lm_head.weight`, also where a vision model nests them."""
    if "language_model." not in name:
        return name
    return _NESTING.sub("model.", name).replace("model.lm_head.", "lm_head.")
