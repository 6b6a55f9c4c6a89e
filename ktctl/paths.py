"""Where ktctl keeps its own data, and where the files that ship with it are."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent


def home() -> Path:
    override = os.environ.get("KTCTL_HOME")
    return Path(override).expanduser().absolute() if override else platformdirs.user_data_path("ktctl")


def weights_dir() -> Path:
    return home() / "weights"


def runtimes_dir() -> Path:
    return home() / "runtimes"


def deployments_dir() -> Path:
    return home() / "deployments"


def cache_dir() -> Path:
    """Measurements and look-ups that can be made again."""
    return home() / "cache"


def shipped(folder: str) -> Path:
    """`profiles` or `templates`: inside the package in a wheel, beside it in a checkout."""
    in_checkout = _PACKAGE.parent / folder
    return in_checkout if (_PACKAGE.parent / "kernels/CMakeLists.txt").exists() else _PACKAGE / folder
