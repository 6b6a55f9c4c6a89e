"""Converts a checkpoint to the bundled format, a few rows at a time on every core."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktctl import _kernels
from ktctl.engine import sources, spec
from ktctl.engine.arrangement import Arrangement, row_places
from ktctl.engine.rules import NOT_FINITE
from ktctl.engine.spec import FP8_GROUP, PANEL_ROWS, TILE_ROWS, PackedShape
from ktctl.findings import KtctlError
from ktctl.model import ModelFacts
from ktctl.model.threads import map_in_threads
from ktctl.progress import Stage
from ktctl.weights.checkpoint import Checkpoint
from ktctl.weights.matrices import Matrix
from ktctl.weights.recipe import Part
from ktctl.weights.rules import WRONG_SHAPE
from ktctl.weights.writer import TensorWriter

# A chunk takes about ten bytes a weight on its way, so these two bound the memory for any model.
_CHUNK_WEIGHTS = 1 << 18
_MAX_THREADS = 128
# A checkpoint's rows may end inside a block, which its reader then fills up.
_LAST_BLOCK_COLUMNS = {"nvfp4": 64, "int4_g32": 32, "int4_g128": 32}


class BundledEncoder:
    """`dense` adds what the native runner needs besides the experts. Only `write` reads `folder`."""

    def __init__(self, model: ModelFacts, folder: Path, method: str, *, dense: bool) -> None:
        self.recipe = spec.recipe(method)
        self._folder = folder
        self._files = spec.files(model, method, dense=dense)
        self._num_layers = model.num_layers

    def parts(self) -> Sequence[Part]:
        return [Part(name, spec.total_bytes(stacks)) for name, stacks in self._files.items()]

    def write(self, part: Part, path: Path, stage: Stage) -> None:
        contents = self._contents(part.name)
        stacks = {
            name: _checked_shape(f"{name} of {part.name}", stack, contents.stacks[name])
            for name, stack in self._files[part.name].items()
        }
        if "router" in stacks and not all(map(fits_bfloat16, contents.stacks["router"][0].matrices)):
            stacks["router"] = replace(stacks["router"], method="f32")
        tensors: dict[str, Any] = {name: (np.uint8, stack.shape) for name, stack in stacks.items()}
        tensors |= {name: (np.float32, values.shape) for name, values in contents.floats.items()}
        chunks = [
            (name, index, start)
            for name, stack in stacks.items()
            for index in range(stack.count)
            for start in range(0, stack.rows, _chunk_rows(stack))
        ]

        def convert(chunk: tuple[str, int, int]) -> None:
            name, index, start = chunk
            stack = stacks[name]
            try:
                packed = pack_rows(
                    stack.method, contents.stacks[name][index], start, start + _chunk_rows(stack)
                )
            except FloatingPointError as error:
                where = f"matrix {index} of {name} for {part.name}"
                raise KtctlError(NOT_FINITE.finding(f"In {self._folder}, {error} ({where}).")) from error
            writer.write(name, packed, index * stack.matrix_bytes + start // PANEL_ROWS * stack.panel_bytes)
            stage.advance(packed.nbytes)

        with TensorWriter(
            path, tensors, {name: stack.describe() for name, stack in stacks.items()}
        ) as writer:
            for name, values in contents.floats.items():
                writer.write(name, values)
            map_in_threads(convert, chunks, min(len(os.sched_getaffinity(0)), _MAX_THREADS))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._folder)

    def _contents(self, file: str) -> sources.Contents:
        for layer in range(self._num_layers):
            if file == spec.experts_file(layer):
                return sources.routed_experts(self._checkpoint, layer)
            if file == spec.dense_file(layer):
                return sources.dense_layer(self._checkpoint, layer)
        return sources.embeddings(self._checkpoint)


def _checked_shape(what: str, stack: PackedShape, arrangements: Sequence[Arrangement]) -> PackedShape:
    """Checks the shapes, and keeps in bf16 what a quantized checkpoint's own codes cannot fill."""
    matrices = [matrix for arrangement in arrangements for matrix in arrangement.matrices]
    shapes = {(each.shape[0], matrix.shape[1]) for each in arrangements for matrix in each.matrices}
    if wrong := shapes - {(stack.rows, stack.columns)}:
        message = f"The tensors for {what} are {wrong.pop()}; config.json gives {stack.rows, stack.columns}."
        raise KtctlError(WRONG_SHAPE.finding(message))
    if spec.ENCODINGS[stack.method].wider and any(matrix.encoding != stack.method for matrix in matrices):
        stack = replace(stack, method="fp8")  # NVFP4 checkpoints have some matrices in it
    if stack.method == "fp8" and not all(map(has_usable_codes, matrices)):
        return replace(stack, method="bf16")
    return stack


def fits_bfloat16(matrix: Matrix) -> bool:
    """Whether a small matrix keeps every value. Checkpoints of any type may have their routers in float32."""
    return not (matrix.read().view(np.uint32) & 0xFFFF).any()


def has_usable_codes(matrix: Matrix) -> bool:
    """`spec.holds_fp8` for one matrix as it is stored."""
    rows = matrix.fp8(0, 1)
    return rows is not None and (
        spec.fits_fp8_groups(rows.group_columns) or rows.group_columns >= matrix.shape[1]
    )


def _chunk_rows(stack: PackedShape) -> int:
    return max(1, _CHUNK_WEIGHTS // (stack.columns * TILE_ROWS)) * TILE_ROWS


def pack_rows(
    method: str, arrangement: Arrangement, start: int, stop: int, target: NDArray[np.uint8] | None = None
) -> NDArray[np.uint8]:
    """A block encoding must hold each matrix's own, as `spec.common_encoding` finds it."""
    if spec.ENCODINGS[method].wider or all(matrix.encoding == method for matrix in arrangement.matrices):
        return _rearrange(method, arrangement, start, stop, target)
    if method == "fp8":
        rows = arrangement.read(_fp8_records, start, stop)
        packed = _kernels.pack_fp8(np.ascontiguousarray(rows["codes"]), np.ascontiguousarray(rows["scales"]))
    else:
        packed = _kernels.pack(method, arrangement.read(Matrix.read, start, stop))
    if target is not None:
        target[:] = packed
    return packed


def _rearrange(
    method: str, arrangement: Arrangement, start: int, stop: int, target: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    """The kernels move each row to its place. Each of numpy's calls would have threads queue for the GIL."""
    matrices, (rows, columns) = arrangement.matrices, arrangement.shape
    columns += -columns % _LAST_BLOCK_COLUMNS.get(method, 1)
    if target is None:
        target = np.empty(_kernels.packed_shape(method, min(stop, rows) - start, columns), np.uint8)
    target.fill(0)
    heights = tuple(matrix.shape[0] for matrix in matrices)
    for index, first, places in row_places(type(arrangement), heights, start, stop):
        kind, data, factor, codebook = matrices[index].blocks(first, first + len(places))
        _kernels.rearrange(method, kind, data, columns, places, target, factor, codebook)
    return target


def _fp8_records(matrix: Matrix, start: int, stop: int) -> NDArray[Any]:
    """Each row's codes and scales as one record, so that they are rearranged together."""
    rows = matrix.fp8(start, stop)
    assert rows is not None
    groups = np.arange(0, matrix.shape[1], FP8_GROUP) // rows.group_columns
    records = np.empty(len(rows.codes), [("codes", "u1", (matrix.shape[1],)), ("scales", "f4", groups.shape)])
    records["codes"], records["scales"] = rows.codes, rows.scales[:, groups]
    return records
