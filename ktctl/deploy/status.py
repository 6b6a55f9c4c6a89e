"""How each deployment is doing."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from ktctl import paths
from ktctl.deploy import processes
from ktctl.deploy.metrics import Metrics, read_metrics
from ktctl.deploy.server import ServerHandle, latest_server
from ktctl.deploy.state import Deployment
from ktctl.findings import Finding, KtctlError, has_errors
from ktctl.machine.gpus import vram_by_process

_HEALTH_SECONDS = 3.0


class State(StrEnum):
    PREPARING = "preparing"  # `up` is downloading or converting
    STARTING = "starting"  # `up` is loading or verifying it
    UNVERIFIED = "unverified"  # the `up` that started it was killed
    RUNNING = "running"
    RESTARTING = "restarting"  # after a failure
    UNRESPONSIVE = "unresponsive"
    FAILED = "failed"
    LOST = "lost"  # to a reboot, or with its supervisor
    STOPPED = "stopped"


@dataclass(frozen=True)
class MemoryUsage:
    predicted_ram_bytes: int
    used_ram_bytes: int
    peak_ram_bytes: int
    predicted_vram_bytes: int
    used_vram_bytes: int | None  # None where the driver does not say


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    server: ServerHandle | None = None
    memory: MemoryUsage | None = None  # only while it is alive
    pid: int | None = None  # the backend's
    findings: list[Finding] = field(default_factory=list)
    by_key: dict[str, dict[str, int]] = field(default_factory=dict)  # requests and tokens, by the key's name
    # Since it started.
    expert_hit_rate: float | None = None
    draft_acceptance: float | None = None

    @property
    def restarts(self) -> int:
        record = self.server and self.server.deployment.read_restarts(self.server.run)
        return record.count if record else 0

    @property
    def uptime_seconds(self) -> float | None:
        return max(0.0, time.time() - self.server.run.started_at) if self.server and self.memory else None

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"name": self.name, "state": self.state.value}
        if self.server:
            document |= {
                **self.server.to_json(),
                "pid": self.pid,
                "uptime_s": self.uptime_seconds and round(self.uptime_seconds, 1),
                "memory": self.memory and vars(self.memory),
                "restarts": self.restarts,
                "keys": self.by_key,
                "expert_hit_rate": self.expert_hit_rate,
                "draft_acceptance": self.draft_acceptance,
            }
        return {**document, "findings": [finding.to_json() for finding in self.findings]}


def status_of(deployment: Deployment) -> Status:
    try:
        server = latest_server(deployment)
        if server and server.alive():
            return _status_if_alive(server)
        if deployment.preparing_process():
            return Status(deployment.name, State.PREPARING)
        return _status_if_ended(server) if server else Status(deployment.name, State.STOPPED)
    except KtctlError as error:
        return Status(deployment.name, State.FAILED, findings=list(error.findings))


def _status_if_ended(server: ServerHandle) -> Status:
    findings = server.fill_placeholders(server.diagnose_exit())
    state = State.FAILED if has_errors(findings) else State.LOST if findings else State.STOPPED
    return Status(server.name, state, server, findings=findings)


def _has_named_keys(server: ServerHandle) -> bool:
    """Behind a gateway there is only the gateway's own."""
    file = server.run.endpoint.api_keys_file
    return bool(file and not Path(file).is_relative_to(paths.deployments_dir()))


def _status_if_alive(server: ServerHandle) -> Status:
    findings, restarts = [], server.deployment.read_restarts(server.run)
    if server.run.verified_at is None:
        state = State.STARTING if server.deployment.is_busy() else State.UNVERIFIED
    elif server.healthy(_HEALTH_SECONDS):
        state = State.RUNNING
    elif restarts and restarts.is_loading:
        state = State.RESTARTING
    else:
        state, findings = (
            State.UNRESPONSIVE,
            server.fill_placeholders([server.stalled("fails its health check")]),
        )
    members = server.backend_processes()
    usage, reservation = processes.usage_of(members), server.run.reservation
    vram = vram_by_process() if reservation.vram_bytes else {}
    memory = MemoryUsage(
        predicted_ram_bytes=reservation.ram_bytes,
        used_ram_bytes=usage.resident_bytes,
        peak_ram_bytes=usage.peak_resident_bytes,
        predicted_vram_bytes=sum(reservation.vram_bytes.values()),
        used_vram_bytes=sum(vram.get(member.pid, 0) for member in members) or None,
    )
    oldest = min(members, key=lambda member: (member.start_ticks, member.pid), default=None)
    is_bundled, has_keys = server.run.settings.get("backend") == "bundled", _has_named_keys(server)
    metrics = read_metrics(server) if state is State.RUNNING and (is_bundled or has_keys) else Metrics()
    findings += server.diagnose_restart()
    return Status(
        server.name,
        state,
        server,
        memory,
        oldest.pid if oldest else None,
        findings,
        metrics.by_key if has_keys else {},
        metrics.share("expert_hits", "expert_lookups"),
        metrics.share("accepted_tokens", "drafted_tokens"),
    )
