"""Pieces that every backend's memory estimate and command are built from."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ktctl import paths
from ktctl.backends.interface import PlanInputs
from ktctl.backends.memory import DiskItem
from ktctl.model import ModelFacts
from ktctl.model.facts import ModelFile
from ktctl.weights.recipe import Recipe, conversion_name


def checkpoint_folder(inputs: PlanInputs) -> Path:
    source = inputs.model.source
    return source.folder or Path(source.name)


@lru_cache(maxsize=8)
def checkpoint_item(inputs: PlanInputs) -> DiskItem:
    model = inputs.model
    return DiskItem(
        "checkpoint", model.checkpoint_bytes, "hub", model.checkpoint_bytes - model.download_bytes
    )


def conversion_folder(inputs: PlanInputs, recipe: Recipe) -> Path:
    store = inputs.profile.weights.store or paths.weights_dir()
    return store / conversion_name(inputs.model.source, recipe)


def conversion_item(inputs: PlanInputs, recipe: Recipe, size: int) -> DiskItem:
    stored = inputs.inventory.stored
    present = stored.get(conversion_folder(inputs, recipe), 0) if stored else 0
    return DiskItem(f"{recipe.method} weights", size, "store", min(size, present))


def visible_gpus(inputs: PlanInputs, indices: Iterable[int]) -> dict[str, str]:
    """Variables that show a process these GPUs alone, in this order."""
    gpus = {gpu.index: gpu for gpu in inputs.machine.gpus}
    names = (gpus[index].uuid or str(index) for index in indices if index in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}


def side_file_download(name: str, model: ModelFacts, file: ModelFile | None) -> list[DiskItem]:
    if not (file and file.size and model.source.repo):
        return []
    return [DiskItem(name, file.size, "hub", file.size * file.present)]
