"""Converting granite to 4 bits with ktctl and llama.cpp in turn; then how long `ktctl up -d` takes."""

import shutil
import statistics
import tempfile
from pathlib import Path

import peers
from serving import KTCTL, free_port, write_profile

TURNS = 3


def convert_both(profile: Path) -> tuple[float, float]:
    shutil.rmtree(peers.FOLDER / "home/weights", ignore_errors=True)
    ours = peers.run(*KTCTL, "pull", profile)
    with tempfile.TemporaryDirectory(dir=peers.FOLDER) as folder:
        wide, narrow = Path(folder, "bf16.gguf"), Path(folder, "Q4_0.gguf")
        return ours, peers.convert_to_gguf(wide) + peers.quantize_gguf(wide, narrow, "Q4_0")


def start_and_stop(profile: Path) -> float:
    try:
        return peers.run(*KTCTL, "up", profile, "-d")
    finally:
        peers.run(*KTCTL, "down", profile)


def main() -> None:
    profile = write_profile("int4", free_port())
    peers.granite_folder()
    ours, theirs = map(statistics.median, zip(*(convert_both(profile) for _ in range(TURNS)), strict=True))
    print(f"\nktctl pull: {ours:.1f} s; llama.cpp to Q4_0: {theirs:.1f} s; {theirs / ours:.2f}x")
    print(
        f"ktctl up -d, to verified: {statistics.median(start_and_stop(profile) for _ in range(TURNS)):.1f} s"
    )


if __name__ == "__main__":
    main()
