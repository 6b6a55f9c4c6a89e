"""How often each expert was chosen, kept between runs so that the busiest ones go to the GPU."""

import logging
import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.runner import ExpertHits
from ktctl.files import NEWER_FORMAT, read_record, write_record
from ktctl.findings import KtctlError

_FORMAT_VERSION = 1
_SAVE_INTERVAL_SECONDS = 60
_TALLY_INTERVAL_SECONDS = 2  # reading the counts makes the host wait for the GPU
_log = logging.getLogger(__name__)


class RoutingCounts:
    """The counts only steer placement, so a file that cannot be read or written never stops the server."""

    def __init__(self, path: Path | None, num_layers: int, num_experts: int, device: torch.device) -> None:
        self._path = path
        self.earlier = self._read((num_layers, num_experts))
        self._order = np.argsort(-self.earlier, kind="stable")
        self.counts = torch.tensor(self.earlier, device=device)
        self._saved_at = self._tallied_at = time.monotonic()
        self._new = np.zeros_like(self.earlier)
        self.tallies = False  # set by whoever will call `tally`

    def busiest_first(self, layer: int) -> list[int]:
        return list(self._order[layer].tolist())

    def add(self, layer: int, ids: torch.Tensor, live: torch.Tensor) -> None:
        """Count the experts `ids` of each token for which `live` is 1."""
        self.counts[layer].index_add_(0, ids.flatten(), live.expand_as(ids).flatten())

    def tally(self, busiest: int) -> ExpertHits:
        """How many of this run's choices were among the busiest of earlier runs. It lags a little."""
        new = np.take_along_axis(self._new, self._order, 1)
        return ExpertHits(int(new[:, :busiest].sum()), int(new.sum()))

    def save_if_due(self) -> None:
        if self.tallies and time.monotonic() - self._tallied_at >= _TALLY_INTERVAL_SECONDS:
            self._new, self._tallied_at = self.counts.cpu().numpy() - self.earlier, time.monotonic()
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self._path is None:
            return
        try:
            write_record(self._path, _FORMAT_VERSION, {"counts": self.counts.tolist()})
        except OSError as error:
            _log.warning("Routing counts were not saved: %s", error)

    def _read(self, shape: tuple[int, int]) -> NDArray[np.int64]:
        if self._path is not None and self._path.exists():
            try:
                counts = np.array(read_record(self._path, _FORMAT_VERSION)["counts"], np.int64)
                if counts.shape == shape:
                    return counts
                _log.warning("The routing counts in %s are another model's; starting afresh.", self._path)
            except (KtctlError, OSError, KeyError, TypeError, ValueError, OverflowError) as error:
                _log.warning("Ignoring the routing counts in %s: %s", self._path, error)
                if isinstance(error, KtctlError) and error.findings[0].id == NEWER_FORMAT.id:
                    self._path = None
        return np.zeros(shape, np.int64)
