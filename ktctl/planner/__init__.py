"""Lists candidates, prices them, picks one and says why."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ktctl.planner.plan import Plan
    from ktctl.planner.planning import make_plan
    from ktctl.planner.tuning import neighbours

__all__ = ["Plan", "make_plan", "neighbours"]

# Loaded on first use, so that reading the planner's rules does not import every backend.
_MODULES = {"Plan": "plan", "make_plan": "planning", "neighbours": "tuning"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
