"""A checkpoint's matrices in the row order that the kernels want, still read a few rows at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ktctl.engine.spec import PANEL_ROWS
from ktctl.weights.matrices import Matrix

# Reads a matrix's rows from start to stop, cut short at its end: as floats or FP8 records.
Reader = Callable[[Matrix, int, int], NDArray[Any]]


class Arrangement(Protocol):
    @property
    def matrices(self) -> Sequence[Matrix]: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    def read(self, reader: Reader, start: int, stop: int) -> NDArray[Any]:
        """`start` and `stop` are multiples of a tile's rows."""


class Stacked:
    """One matrix under another."""

    def __init__(self, *matrices: Matrix) -> None:
        self.matrices = matrices
        self.shape = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]

    def read(self, reader: Reader, start: int, stop: int) -> NDArray[Any]:
        pieces = []
        for matrix in self.matrices:
            if start < matrix.shape[0] and stop > 0:
                pieces.append(reader(matrix, max(start, 0), stop))
            start, stop = start - matrix.shape[0], stop - matrix.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Interleaved:
    """A panel of gate rows, then the panel of up rows that it multiplies."""

    def __init__(self, gate: Matrix, up: Matrix) -> None:
        self.matrices = gate, up
        self.shape = 2 * -(-gate.shape[0] // PANEL_ROWS) * PANEL_ROWS, gate.shape[1]

    def read(self, reader: Reader, start: int, stop: int) -> NDArray[Any]:
        return interleave(*(reader(matrix, start // 2, stop // 2) for matrix in self.matrices))


@lru_cache(maxsize=1024)
def row_places(
    kind: type[Arrangement], heights: tuple[int, ...], start: int, stop: int
) -> list[tuple[int, int, NDArray[np.int32]]]:
    """For each matrix with rows from `start` to `stop`: its index, its first such row, and where they go."""
    places, starts = [], accumulate(heights, initial=0)
    for index, (height, before) in enumerate(zip(heights, starts, strict=False)):
        if kind is Interleaved:
            rows = np.arange(start // 2, min(stop // 2, height))
            own = rows + (rows // PANEL_ROWS + index) * PANEL_ROWS
        else:
            rows = np.arange(max(start - before, 0), min(stop - before, height))
            own = rows + before
        if len(rows):
            places.append((index, int(rows[0]), (own - start).astype(np.int32)))
    return places


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    if missing := -len(gate) % PANEL_ROWS:
        gate, up = (
            np.concatenate([half, np.zeros_like(half, shape=(missing, *half.shape[1:]))])
            for half in (gate, up)
        )
    panels = (half.reshape(-1, PANEL_ROWS, *half.shape[1:]) for half in (gate, up))
    return np.concatenate(list(panels), axis=1).reshape(-1, *gate.shape[1:])
