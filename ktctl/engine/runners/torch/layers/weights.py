"""Reads a checkpoint's dense tensors by role, and puts them on the GPU in the form that the kernels take."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from ktctl.engine.arrangement import Arrangement, Interleaved, Stacked
from ktctl.engine.config import EngineConfig
from ktctl.engine.convert import has_usable_codes
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.dense import kept_encoding, pack_matrix
from ktctl.engine.runners.torch.kernels.products import PackedMatrices
from ktctl.engine.spec import PackedShape, common_encoding
from ktctl.findings import KtctlError
from ktctl.model.decoder import decoder_config
from ktctl.weights.checkpoint import Checkpoint
from ktctl.weights.matrices import Floats, Matrix
from ktctl.weights.rules import WRONG_SHAPE


def upload_matrices(
    arrangements: Sequence[Arrangement], method: str, place: torch.device, bias: torch.Tensor | None = None
) -> PackedMatrices:
    shape = PackedShape(method, *arrangements[0].shape, len(arrangements))
    data = torch.empty(shape.shape, dtype=torch.uint8, device=place)
    for target, arrangement in zip(data, arrangements, strict=True):
        target.copy_(torch.from_numpy(pack_matrix(arrangement, method)))
    return PackedMatrices(
        method, data, shape.rows, shape.columns, None if bias is None else bias.float()[None]
    )


class Weights:
    """Of one layer, or with None of what is outside the layers. The kernels trust the shapes checked here."""

    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, place: torch.device, layer: int | None
    ) -> None:
        self._checkpoint = checkpoint
        self._layer = layer
        self.engine = config
        self.place = place
        self.facts = checkpoint.facts
        self.config = decoder_config(self.facts)
        self.method = spec.dense_method(self.facts, config)

    def __contains__(self, role: str) -> bool:
        checkpoint, layer = self._checkpoint, self._layer
        return bool(checkpoint.model_tensor(role) if layer is None else checkpoint.layer_tensor(layer, role))

    def floats(self, role: str, *shape: int) -> Floats:
        name = self._checkpoint.required_tensor(self._layer, role)
        values = self._checkpoint.read(name)
        _check_shape(name, values.shape, shape)
        return values

    def vector(self, role: str, size: int) -> torch.Tensor | None:
        return self.upload(self.floats(role, size)) if role in self else None

    def norm(self, role: str, size: int) -> torch.Tensor:
        return self.upload(self.floats(role, size) + self.config.norm_offset)

    def upload(self, values: Floats) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self.place)

    def matrix(self, role: str, rows: int, columns: int) -> Matrix:
        name = self._checkpoint.required_tensor(self._layer, role)
        matrix = self._checkpoint.matrix(name)
        _check_shape(name, matrix.shape, (rows, columns))
        return matrix

    def bias(self, role: str, rows: int) -> Floats:
        return self.floats(f"{role}_bias", rows) if f"{role}_bias" in self else np.zeros(rows, np.float32)

    def linear(self, columns: int, method: str | None = None, **rows: int) -> PackedMatrices:
        """The matrices of these roles, one under another."""
        matrices = [self.matrix(role, count, columns) for role, count in rows.items()]
        return self.stack(matrices, np.concatenate([self.bias(*each) for each in rows.items()]), method)

    def stack(
        self, matrices: Sequence[Matrix], bias: Floats | None = None, method: str | None = None
    ) -> PackedMatrices:
        method = self._encoding(matrices, method or self.method)
        uploaded = self.upload(bias) if bias is not None and bias.any() else None
        return upload_matrices([Stacked(*matrices)], method, self.place, uploaded)

    def joined(self, matrices: Sequence[Matrix], bias: Floats | None = None) -> list[PackedMatrices]:
        """For `joined_linear`. Neighbours that are stored alike share a product."""
        parts, start = [], 0
        for _, run in groupby(
            matrices, lambda matrix: (kept_encoding(self.facts, matrix), _can_hold(self.method, matrix))
        ):
            alike = list(run)
            stop = start + sum(matrix.shape[0] for matrix in alike)
            parts.append(self.stack(alike, None if bias is None else bias[start:stop]))
            start = stop
        return parts

    def joined_roles(self, columns: int, **rows: int) -> list[PackedMatrices]:
        matrices = [self.matrix(role, count, columns) for role, count in rows.items()]
        return self.joined(matrices, np.concatenate([self.bias(*each) for each in rows.items()]))

    def gate_up(self, prefix: str, width: int) -> PackedMatrices:
        pair = [self.matrix(prefix + role, width, self.facts.hidden_size) for role in ("gate", "up")]
        packed = upload_matrices([Interleaved(*pair)], self._encoding(pair, self.method), self.place)
        return replace(packed, rows=width, activation=self.config.activation)

    def by_head(self, matrices: Sequence[Matrix], method: str) -> PackedMatrices:
        method = self._encoding(matrices, method)
        return upload_matrices([Stacked(matrix) for matrix in matrices], method, self.place)

    def _encoding(self, matrices: Sequence[Matrix], method: str) -> str:
        if own := [kept for matrix in matrices if (kept := kept_encoding(self.facts, matrix))]:
            return common_encoding(*own)
        return method if all(_can_hold(method, matrix) for matrix in matrices) else "bf16"


def _can_hold(method: str, matrix: Matrix) -> bool:
    return not spec.only_keeps(method) or (
        has_usable_codes(matrix) if method == "fp8" else matrix.encoding == method
    )


def _check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise KtctlError(
            WRONG_SHAPE.finding(f"{name} is shaped {shape}, but config.json makes it {expected}.")
        )
