"""The programs that can serve a model, each behind `interface.Backend` and imported only when asked for."""

import importlib
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ktctl.backends.interface import Backend

_PACKAGES = {"bundled": "bundled", "ktransformers": "ktransformers", "llama.cpp": "llamacpp"}
BACKEND_NAMES = tuple(_PACKAGES)


@cache
def get_backend(name: str) -> "Backend":
    backend: Backend = importlib.import_module(f"{__name__}.{_PACKAGES[name]}.backend").BACKEND
    return backend
