"""The planner's answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ktctl.backends import get_backend
from ktctl.backends.interface import Case, Launch
from ktctl.backends.inventory import Holding, Lock, Runtime
from ktctl.backends.ledger import Ledger
from ktctl.backends.placement import Placement
from ktctl.engine.config import Pool
from ktctl.findings import Finding, has_errors


@dataclass(frozen=True)
class Speed:
    """For one request."""

    decode_tok_s: float
    decode_range: tuple[float, float]
    prefill_tok_s: float
    prefill_range: tuple[float, float]
    prefill_tokens: int  # the prompt that `prefill_tok_s` is for
    first_token_s: float  # the wait after a prompt that fills the context


@dataclass(frozen=True)
class RunnerUp:
    backend: str
    method: str
    decode_tok_s: float
    reason: str  # why it lost


@dataclass(frozen=True)
class Plan:
    """A refused plan holds the nearest attempt."""

    backend: str
    case: Case
    placement: Placement
    pools: Sequence[Pool]
    reasons: Mapping[str, str]  # by placement key, and for `backend` and `context`
    ledger: Ledger
    speed: Speed
    findings: Sequence[Finding]
    runner_up: RunnerUp | None = None

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)

    @property
    def launch(self) -> Launch:
        launch = get_backend(self.backend).launch(self.case, self.placement)
        return replace(launch, env={**launch.env, **self.case.profile.env})

    @property
    def lock(self) -> Lock:
        return Lock(self.backend, self.placement)

    @property
    def holding(self) -> Holding:
        """What other plans must leave to this one while it runs."""
        profile, ledger = self.case.profile, self.ledger
        cpus = sorted({cpu for pool in self.pools for cpu in pool.cpus})
        return Holding(
            profile.name, ledger.ram_bytes, ledger.node_bytes, ledger.vram_bytes, cpus, profile.server.port
        )

    def with_runtime(self, runtime: Runtime) -> "Plan":
        """The same plan, once `Backend.install_runtime` has said what it runs on."""
        return replace(self, case=replace(self.case, runtime=runtime))

    def to_json(self) -> dict[str, Any]:
        model, launch = self.case.model, self.launch
        return {
            "ok": self.ok,
            "backend": self.backend,
            "context": self.placement.context,
            "placement": self.placement.settings(),
            "reasons": dict(self.reasons),
            "model": {
                "parameters": model.parameters.total,
                "active_parameters": model.active_parameters,
                "kv_bytes_per_token": model.kv_bytes_per_token,
            },
            "command": list(launch.command),
            "env": dict(launch.env),
            "findings": [finding.to_json() for finding in self.findings],
        }
