"""Telling from SGLang's source, without importing it, whether its layerwise prefill has the staging race."""

import ast
from collections.abc import Iterator

SOURCE_FILE = "srt/layers/moe/kt_ep_wrapper.py"
_LOADER_PREFIX = "_prepare_weight_"

Position = tuple[int, int]  # line and column


def racing_loaders(source: str) -> dict[str, bool]:
    """Whether each loader races, by its suffix (`fp8`, `bf16`). Those that cannot be judged are left out."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    return {
        method.name.removeprefix(_LOADER_PREFIX): _races(method)
        for owner in classes
        for method in owner.body
        if isinstance(method, ast.FunctionDef) and method.name.startswith(_LOADER_PREFIX) and _waits(method)
    }


def _races(loader: ast.FunctionDef) -> bool:
    """A slot is safe to refill once every rank has waited for its own copy and all have met at a barrier."""
    writer_only = (
        node for node in ast.walk(loader) if isinstance(node, ast.If) and ast.unparse(node.test) == "do_write"
    )
    if any(_waits(block) for block in writer_only):
        return True
    wait = min(_waits(loader))
    later = sorted(call for call in _calls(loader) if call[0] > wait)
    steps = (name for _, name in later if name.endswith("barrier") or "submit_write" in name)
    return not next(steps, "").endswith("barrier")


def _waits(node: ast.AST) -> list[Position]:
    """The places that wait for a copy out of a slot."""
    return [
        place for place, name in _calls(node) if name.startswith("events[") and name.endswith("synchronize")
    ]


def _calls(node: ast.AST) -> Iterator[tuple[Position, str]]:
    return (
        ((call.lineno, call.col_offset), ast.unparse(call.func))
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    )
