"""Lists candidates, prices them, picks one and says why."""

from ktctl.planner.plan import Plan
from ktctl.planner.planning import make_plan
from ktctl.planner.tuning import neighbours

__all__ = ["Plan", "make_plan", "neighbours"]
