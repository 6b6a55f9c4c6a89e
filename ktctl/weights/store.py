"""The one store of converted weights: a folder for each checkpoint and recipe."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ktctl import paths
from ktctl.files import DAMAGED_RECORD
from ktctl.findings import Finding, KtctlError
from ktctl.model import Source
from ktctl.model.waiting import exclusively
from ktctl.progress import Progress
from ktctl.weights.converting import Converter, clear_leftovers, parts_to_write, recheck
from ktctl.weights.disk import explaining_writes
from ktctl.weights.locks import USE_LOCK, WRITE_LOCK, in_use, unused
from ktctl.weights.manifest import MANIFEST, Conversion, open_conversion
from ktctl.weights.recipe import Encoder, Recipe, conversion_name
from ktctl.weights.rules import DAMAGED_PART, UNFINISHED, UNKNOWN_CONVERSION


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or paths.weights_dir()

    def folder(self, source: Source, recipe: Recipe) -> Path:
        return self.root / conversion_name(source, recipe)

    def folders(self) -> Sequence[Path]:
        """Those that ktctl made. The root may hold anything else of the user's."""
        marks = (mark for name in (MANIFEST, USE_LOCK) for mark in self.root.glob(f"*/{name}"))
        return sorted({mark.parent for mark in marks})

    def list(self) -> Sequence[Conversion]:
        """Those whose manifest can be read, finished or not."""
        conversions = []
        for folder in self.folders():
            with suppress(KtctlError, OSError):
                conversions.append(open_conversion(folder))
        return conversions

    def find(self, name: str) -> Path:
        """A conversion's folder, by its name or its path."""
        for folder in self.folders():
            if name == folder.name or Path(name).absolute() == folder.absolute():
                return folder
        raise KtctlError(UNKNOWN_CONVERSION.finding(f"{self.root} has no conversion named {name}."))

    def is_ready(self, source: Source, encoder: Encoder) -> bool:
        conversion = self._current(source, encoder.recipe)
        return all(conversion.is_untouched(part.name) for part in encoder.parts() if not part.intermediate)

    def missing_bytes(self, source: Source, encoder: Encoder) -> int:
        """The disk that `convert` would still take, at its peak."""
        finished = self._current(source, encoder.recipe).finished
        return sum(part.size for part in parts_to_write(encoder.parts(), finished))

    def convert(self, source: Source, encoder: Encoder, progress: Progress) -> Conversion:
        """Write whichever of the encoder's parts are missing or damaged. With none, nothing is written."""
        conversion = self._current(source, encoder.recipe)
        if self.is_ready(source, encoder) and not any(
            part.intermediate for part in conversion.parts.values()
        ):
            return conversion
        with explaining_writes(conversion.folder), _writing(conversion.folder, progress):
            return Converter(self._current(source, encoder.recipe), encoder, progress).run()

    def _current(self, source: Source, recipe: Recipe) -> Conversion:
        """An absent or damaged manifest vouches for nothing. A newer one is refused."""
        folder = self.folder(source, recipe)
        try:
            return open_conversion(folder)
        except KtctlError as error:
            if error.findings[0].id not in (UNFINISHED.id, DAMAGED_RECORD.id):
                raise
            return Conversion(folder, source.name, source.identity, recipe, {})


def verify(folder: Path, progress: Progress) -> list[Finding]:
    """Read every part. Damaged ones are marked unfinished, so that the next `pull` or `up` remakes them."""
    with in_use(folder):
        before = open_conversion(folder)
        _, damaged = recheck(before, before.parts, progress)
        if damaged:
            with suppress(OSError), _writing(folder, progress):  # a read-only store can still be judged
                recheck(open_conversion(folder), damaged, Progress())[0].save()
    findings = [
        DAMAGED_PART.finding(f"{folder / name} is missing, cut short or altered.") for name in damaged
    ]
    unwritten = [name for name, part in before.parts.items() if not (part.crc32 or part.intermediate)]
    if unwritten:
        findings.append(
            UNFINISHED.finding(f"{folder.name} lacks {len(unwritten)} of {len(before.parts)} parts.")
        )
    return findings


def remove(folder: Path) -> Sequence[Path]:
    """Delete what ktctl wrote there. Returns what was left because it is someone else's."""
    with unused(folder):
        try:
            names = list(open_conversion(folder).parts)
        except KtctlError as error:
            if error.findings[0].id not in (UNFINISHED.id, DAMAGED_RECORD.id):
                raise
            names = []
        clear_leftovers(folder)
        # The manifest goes last, so that an interrupted removal can be repeated.
        for name in (*names, MANIFEST, WRITE_LOCK, USE_LOCK):
            (folder / name).unlink(missing_ok=True)
        left = sorted(folder.iterdir())
    if not left:
        with suppress(OSError):  # a link to another disk, or a conversion that has just begun again
            folder.rmdir()
    return left


@contextmanager
def _writing(folder: Path, progress: Progress) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / USE_LOCK).touch()
    with in_use(folder), ExitStack() as waiting:
        stages = []

        def show_waiting() -> None:
            if not stages:
                stages.append(waiting.enter_context(progress.stage("Waiting for another ktctl's conversion")))
            with suppress(KtctlError):
                conversion = open_conversion(folder)
                stages[0].detail(f"{len(conversion.finished)} of {len(conversion.parts)} parts")

        with exclusively(folder / WRITE_LOCK, show_waiting):
            waiting.close()
            yield
