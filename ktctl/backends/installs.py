"""Runtimes that ktctl builds. One counts as installed once it has its record, which is written last."""

import fcntl
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from ktctl.backends.children import run_child
from ktctl.files import read_record, write_record
from ktctl.findings import Kind, Rule
from ktctl.progress import Progress, Stage

INSTALL_FAILED = Rule(
    "runtime-install-failed",
    Kind.PACKAGE_MISMATCH,
    "A backend's runtime could not be installed.",
    "Remove the cause that the lines show and run the command again, "
    "or name an installation in runtime.path.",
)

_RECORD = "ktctl-runtime.json"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class Build:
    """A runtime being made in an empty folder."""

    folder: Path
    title: str
    stage: Stage
    lock: int  # children hold it too, so that one who outlives a killed ktctl still keeps the next build out

    @property
    def python(self) -> Path:
        return python_in(self.folder)

    def run(self, *command: str | Path, env: Mapping[str, str] | None = None) -> None:
        run_child(
            command,
            self.title,
            INSTALL_FAILED,
            on_line=self.stage.detail,
            env={**os.environ, **(env or {})},
            pass_fds=[self.lock],
        )

    def make_environment(self, python: str, *requirements: str) -> None:
        """Make the folder a virtual environment. `python` is an interpreter's path or a range of versions."""
        uv = find_uv_bin()
        self.run(uv, "venv", "--no-project", "--python", python, self.folder)
        self.run(uv, "pip", "install", "--python", self.python, *requirements)


def python_in(environment: Path) -> Path:
    return environment / "bin/python"


def is_installed(folder: Path) -> bool:
    try:
        read_record(folder / _RECORD, _RECORD_VERSION)
    except FileNotFoundError:
        return False
    return True


def install(folder: Path, title: str, progress: Progress, make: Callable[[Build], None]) -> None:
    """Have `make` fill `folder`, unless that is done. In place, since environments cannot be moved."""
    if is_installed(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock, progress.stage(title) as stage:
        stage.detail("waiting for another ktctl that is doing the same")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(folder):
            stage.detail("starting")
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
            make(Build(folder, title, stage, lock.fileno()))
            os.sync()
            write_record(folder / _RECORD, _RECORD_VERSION, {})
        stage.detail(f"in {folder}")
