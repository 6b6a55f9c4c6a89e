"""A GGUF, read as the checkpoint that it was made from."""

import math
import os
from collections.abc import KeysView
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktctl.findings import KtctlError
from ktctl.model.config_reader import ConfigReader
from ktctl.model.facts import NgramEmbeddings
from ktctl.model.gguf import facts_of_file, read_headers
from ktctl.model.gguf_own_keys import GEMMA4_ROTARY_FRACTION
from ktctl.model.gguf_tensors import GgufSlice, find_roles
from ktctl.model.tensor_names import MODEL_TENSORS, layer_tensor_names
from ktctl.weights.checkpoint import Checkpoint
from ktctl.weights.experts import Expert
from ktctl.weights.matrices import Blocks, Floats, GgufMatrix, Matrix, RowGather, RowSlice
from ktctl.weights.ngram_table import NgramTable
from ktctl.weights.rules import UNREADABLE_FORMAT
from ktctl.weights.tensors import Tensor

Rows = NDArray[np.intp]


class GgufCheckpoint(Checkpoint):
    """Undoes the converter's changes, but for `DeltaNet.tiled_output`: that would cut quantized blocks."""

    def __init__(self, path: Path) -> None:
        """`path` is any one of its splits."""
        headers = read_headers(path)
        self.folder = path
        self.facts = facts_of_file(path, headers)
        self._stored = {
            name: (split, tensor)
            for split, header in headers.items()
            for name, tensor in header.tensors.items()
        }
        self._metadata = next(iter(headers.values())).metadata
        if self.facts.family.parallel_mlp:
            self._check_rotary_fraction()

    def __contains__(self, name: str) -> bool:
        return name in self._roles

    @property
    def names(self) -> KeysView[str]:
        return self._roles.keys()

    def with_mtp_layer(self, file: Path | None = None) -> "GgufCheckpoint":
        longer, variant = GgufCheckpoint(self.folder), self.facts.gguf[0]
        for split, header in (read_headers(file) if file else {}).items():
            longer._stored = {name: (split, each) for name, each in header.tensors.items()} | longer._stored
        assert variant.contents
        contents = replace(
            variant.contents, tensors={name: each for name, (_, each) in longer._stored.items()}
        )
        longer.facts = replace(self.facts.with_mtp_layer(), gguf=(replace(variant, contents=contents),))
        return longer

    def read(self, name: str) -> Floats:
        layer, role = self._role(name)
        if not (found := self._slices[layer].get(role)):
            return self.matrix(name).read()
        values = self._floats(found)
        if (order := self._row_order(role, len(values))) is not None:
            values = values[order]
        if role == "delta_a_log" or role.endswith(".A_log"):  # stored as -exp(A_log)
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.log(-values)
        if role.endswith("_norm") and role != "delta_norm":  # stored with the offset added
            return values - np.float32(self.facts.family.norm_offset)
        return values

    def matrix(self, name: str) -> Matrix:
        layer, role = self._role(name)
        slices = self._slices[layer]
        if role == "indexer_input":
            parts = [self._rows(slices[part]) for part in ("indexer_query", "indexer_pooled")]
            return JoinedRows(parts, np.arange(sum(part.shape[0] for part in parts)))
        if role not in slices:
            return self._expansion(slices) if role == "kv_b" else self._grouped_by_key_head(slices)
        matrix = self._rows(slices[role])
        order = self._row_order(role, matrix.shape[0])
        return matrix if order is None else RowGather(matrix, order)

    def expert(self, layer: int, index: int) -> Expert:
        slices, roles = self._slices[layer], ("expert_gate", "expert_up", "expert_down")
        gate, up, down = (self._rows(slices[role], index) for role in roles)
        biases = (slices.get(f"{role}_bias") for role in roles)
        return Expert(gate, up, down, *(bias and self._floats(bias, index) for bias in biases))

    def ngram_table(self, shape: NgramEmbeddings, layer: int) -> NgramTable:
        found = self._slices[None]["ngram_table"]
        own = ConfigReader(self._metadata, self.facts.source.name)
        prefix = f"{own.text('general.architecture')}.ple."
        multipliers, sizes, offsets = (
            np.array(own.items(prefix + key)).astype(np.int64)
            for key in ("layer_multipliers", "head_vocab_sizes", "head_offsets")
        )
        factor = self._scales[found.scale][0] if found.scale else 1.0

        def decode(rows: NDArray[np.uint8]) -> Floats:
            return GgufMatrix(rows, found.type, found.shape[1], factor).read()

        return NgramTable(shape, multipliers, sizes, offsets, [self._bytes(found.name)], decode)

    def drop_from_cache(self) -> None:
        for split in {split for split, _ in self._stored.values()}:
            with split.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @cached_property
    def _slices(self) -> dict[int | None, dict[str, GgufSlice]]:
        return find_roles(self.facts)

    @cached_property
    def _roles(self) -> dict[str, tuple[int | None, str]]:
        """By the name in a checkpoint, with those of matrices that the converter takes apart."""
        roles: dict[str, tuple[int | None, str]] = {}
        named = set(self.facts.family.gguf.names.values()) if self.facts.family.gguf else set()
        for layer, slices in self._slices.items():
            own = [role for role in slices if not role.startswith(("expert_", "ngram_table", "rope_"))]
            own += ["indexer_input"] * ("indexer_query" in slices)
            own += ["kv_b"] * ("key_b" in slices) + ["delta_qkvz"] * ("delta_ba" in slices)
            for role in own:
                if role in named:
                    roles[role if layer is None else f"model.layers.{layer}.{role}"] = layer, role
                    continue
                names = layer_tensor_names(self.facts.family, layer or 0, role)
                roles[MODEL_TENSORS[role] if layer is None else next(names)] = layer, role
        return roles

    def _role(self, name: str) -> tuple[int | None, str]:
        if name not in self._roles:
            raise self._missing(name)
        return self._roles[name]

    def _whole(self, name: str, factor: float = 1.0) -> Matrix:
        """A tensor of any rank, with all of its rows one under another."""
        _, tensor = self._stored[name]
        return _StoredRows(self._bytes(name), tensor.type, tensor.shape[0], factor)

    def _bytes(self, name: str) -> Tensor:
        split, (_, (_, *others), size, offset) = self._stored[name]
        rows = math.prod(others)
        return Tensor(name, split, np.dtype(np.uint8), (rows, size // rows), offset)

    def _check_rotary_fraction(self) -> None:
        """Gemma 4's file keeps a pair from rotating by dividing its frequency by a huge number."""
        if (
            rotated := np.mean(self._floats(self._slices[None]["rope_divisors"]) == 1)
        ) != GEMMA4_ROTARY_FRACTION:
            message = (
                f"{self.folder} rotates {rotated:.0%} of each global head, which no Gemma 4 release does."
            )
            raise KtctlError(UNREADABLE_FORMAT.finding(message, fix="Set backend to llama.cpp."))

    def _rows(self, found: GgufSlice, expert: int | None = None) -> Matrix:
        scales = self._scales[found.scale] if found.scale else [1.0]
        whole = self._whole(found.name, scales[(expert or 0) % len(scales)])
        if expert is None:
            return RowSlice(whole, found.first, math.prod(found.shape[:-1]), 1)
        return RowSlice(whole, whole.shape[0] // found.shape[0] * expert + found.first, found.shape[1], 1)

    @cached_property
    def _scales(self) -> dict[str, list[float]]:
        names = {each.scale for slices in self._slices.values() for each in slices.values() if each.scale}
        return {name: self._whole(name).read().ravel().tolist() for name in names}

    def _floats(self, found: GgufSlice, expert: int | None = None) -> Floats:
        whole = self._whole(found.name)
        if expert is None and len(found.shape) == 2:
            return self._rows(found).read()
        if expert is None and len(found.shape) > 2:
            return whole.read().reshape(found.shape)
        values = whole.read() if expert is None else whole.read(expert, expert + 1)
        return values.ravel()[found.first :][: found.shape[-1]]

    def _row_order(self, role: str, count: int) -> Rows | None:
        """Where each of the checkpoint's rows is stored, if the converter moved any."""
        layout, delta, rows = self.facts.family.gguf, self.facts.delta_net, np.arange(count)
        if layout and layout.paired_rotary_rows and role.removesuffix("_bias") in ("query", "key"):
            return rows.reshape(-1, self.facts.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if not (delta and delta.tiled_output and role.startswith("delta_")) or role in (
            "delta_norm",
            "delta_output",
        ):
            return None
        first = count - delta.value_channels if role in ("delta_qkv", "delta_conv") else 0
        by_head = rows[first:].reshape(delta.value_heads // delta.key_heads, delta.key_heads, -1)
        return np.concatenate([rows[:first], by_head.swapaxes(0, 1).ravel()])

    def _expansion(self, slices: dict[str, GgufSlice]) -> Matrix:
        return _Expansion(self._rows(slices["key_b"]), self._rows(slices["value_b"]), self.facts.num_heads)

    def _grouped_by_key_head(self, slices: dict[str, GgufSlice]) -> Matrix:
        """Qwen3-Next's `delta_qkvz`."""
        delta = self.facts.delta_net
        assert delta is not None
        keys = delta.key_heads * delta.key_dim
        parts = np.split(np.arange(delta.channels + delta.value_channels), [keys, 2 * keys, delta.channels])
        order = np.concatenate([part.reshape(delta.key_heads, -1) for part in parts], axis=1).ravel()
        return JoinedRows([self._rows(slices[role]) for role in ("delta_qkv", "delta_z")], order)


class JoinedRows(Matrix):
    """The rows of several matrices, in any order. Each may have its own type, so multiply them one by one."""

    def __init__(self, parts: list[Matrix], order: Rows) -> None:
        self.parts, self.order = parts, order
        self.shape = len(order), parts[0].shape[1]

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        return np.concatenate([part.read() for part in self.parts])[self.order[start:stop]]


class _Expansion(Matrix):
    """Latent attention's `kv_b`. It has no encoding: the blocks of its keys' part run down columns."""

    def __init__(self, keys: Matrix, values: Matrix, heads: int) -> None:
        self._key_part, self._value_part = keys, values
        self._key_dim, self._value_dim = keys.shape[1], values.shape[0] // heads
        self.shape = heads * (self._key_dim + self._value_dim), values.shape[1]

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        rank, dim, size = self.shape[1], self._value_dim, self._key_dim + self._value_dim
        first, last = start // size, -(-stop // size)
        keys = self._key_part.read(first * rank, last * rank).reshape(-1, rank, self._key_dim)
        values = self._value_part.read(first * dim, last * dim).reshape(-1, dim, rank)
        rows = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, rank)
        return rows[start - first * size : stop - first * size]


class _StoredRows(Matrix):
    """Reads no more of the file than it is asked for, and keeps none of it."""

    def __init__(self, blocks: Tensor, kind: str, columns: int, factor: float) -> None:
        self._tensor, self._kind, self._factor = blocks, kind, factor
        self.shape, self.encoding = (blocks.shape[0], columns), kind.lower()

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        return self._read(start, stop).read_uncast()

    def _blocks(self, start: int, stop: int) -> Blocks:
        return self._read(start, stop).blocks()

    def _read(self, start: int, stop: int) -> Matrix:
        return GgufMatrix(self._tensor.rows(start, stop), self._kind, self.shape[1], self._factor)
