"""One run of a deployment, as any later command sees it: its state, its API, and how to stop it."""

import os
import re
import shlex
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ktctl.api.keys import USABLE_KEY, read_keys
from ktctl.deploy import processes, rules
from ktctl.deploy.client import Client, address_of
from ktctl.deploy.log import last_lines, older
from ktctl.deploy.processes import ProcessId, Usage
from ktctl.deploy.settings import arithmetic_settings
from ktctl.deploy.state import Deployment, Exit, Run, all_deployments
from ktctl.deploy.supervisor import DRAIN_SECONDS
from ktctl.deploy.verify.prober import VerifyTarget
from ktctl.deploy.verify.reference import Reference
from ktctl.deploy.verify.suite import Depth, Report, verify
from ktctl.deploy.watchdog import Observation, Watchdog, stall_seconds
from ktctl.findings import Finding, KtctlError, Severity, has_errors
from ktctl.progress import Progress

GATEWAY = "gateway"  # in place of a backend's name
RESPONSE_SECONDS = 5.0  # a process that has not responded by then counts as unresponsive
_EXIT_SECONDS = 3.0
_PLACEHOLDER = re.compile(r"(?<= )(NAME|PROFILE)(?=[ `])")


class ServerHandle:
    def __init__(self, deployment: Deployment, run: Run) -> None:
        self.deployment = deployment
        self.run = run

    @property
    def name(self) -> str:
        return self.deployment.name

    @property
    def url(self) -> str:
        return f"http://{address_of(self.run.endpoint.host, self.run.endpoint.port)}/v1"

    @property
    def task(self) -> str:
        return str(self.run.settings.get("task", "generate"))

    @property
    def is_gateway(self) -> bool:
        return bool(self.run.settings["backend"] == GATEWAY)

    @property
    def models(self) -> list[dict[str, Any]]:
        """Of a gateway."""
        return list(self.run.settings.get("models", ()))

    def alive(self) -> bool:
        return self.run.boot_id == processes.boot_id() and self.run.supervisor.alive()

    def backend_processes(self) -> list[ProcessId]:
        return self.run.supervisor.descendants() if self.alive() else []

    def usage(self) -> Usage:
        return processes.usage_of(self.backend_processes())

    def observe(self) -> Observation:
        lines = last_lines(self.deployment.log_path, 50)
        # Our own health checks show in some backends' logs, and are no progress.
        others = [line for line in lines if self.run.endpoint.health_path not in line]
        return Observation(time.monotonic(), self.usage(), others[-1] if others else "")

    def healthy(self, timeout: float = 5.0) -> bool:
        return Client(self.url, "").health(self.run.endpoint.health_path, timeout) == HTTPStatus.OK

    def client(self, key: str | None = None) -> Client:
        """Its requests wait as long as the backend works, and fail if it is stuck."""
        endpoint = self.run.endpoint
        key = key or next(iter(read_api_keys(endpoint.api_key_env, endpoint.api_keys_file)), None)
        return Client(self.url, endpoint.served_name, key, _StallCheck(self))

    def verify(self, depth: Depth, progress: Progress, runs: int | None = None) -> Report:
        """If the server dies during the checks, the report begins with why."""
        report = verify(self.target(), depth, progress, runs)
        report.findings = self.explain(report.findings)
        return report

    def target(self) -> VerifyTarget:
        settings, endpoint = self.run.settings, self.run.endpoint
        return VerifyTarget(
            client=self.client(),
            context=settings["context"],
            chunk_size=settings["placement.chunk_size"],
            gpu_prefill_threshold=settings["placement.gpu_prefill_threshold"],
            known_answer=self.run.known_answer,
            task=self.task,
            uncached_options=endpoint.uncached_fields,
            flush_path=endpoint.flush_path,
            conversion=Path(self.run.conversion) if self.run.conversion else None,
            reference=Reference(self.deployment.folder / "reference.json", arithmetic_settings(settings)),
            on_gpu=bool(settings.get("on_gpu")),
            caches_experts=(settings["backend"], settings.get("placement.expert_cache")) == ("bundled", "on"),
        )

    def explain(self, findings: Sequence[Finding]) -> list[Finding]:
        """A broken connection is only a symptom if the backend has died."""
        broken = any(finding.id == rules.SERVER_UNREACHABLE.id for finding in findings)
        if broken:
            processes.wait_until_gone([self.run.supervisor], _EXIT_SECONDS)
        if not has_errors(findings) or self.alive():
            return self.fill_placeholders(findings)
        causes = self.diagnose_exit() or [
            rules.STOPPED_MEANWHILE.finding(f"{self.name} was stopped meanwhile.")
        ]
        symptoms = (rules.SERVER_UNREACHABLE.id, rules.BACKEND_EXITED.id) if has_errors(causes) else ()
        return self.fill_placeholders(
            [*causes, *(finding for finding in findings if finding.id not in symptoms)]
        )

    def update(self, **fields: Any) -> None:
        self.run = replace(self.run, **fields)
        latest = self.deployment.read_run()
        if latest and latest.id == self.run.id and latest != self.run:  # a full disk takes no needless write
            self.deployment.write_run(self.run)

    def read_exit(self) -> Exit | None:
        return self.deployment.read_exit(self.run)

    def stalled(self, why: str) -> Finding:
        evidence = last_lines(self.deployment.log_path, 5)
        return rules.BACKEND_STALLED.finding(f"The backend of {self.name} {why}.", evidence=evidence)

    def fill_placeholders(self, findings: Iterable[Finding]) -> list[Finding]:
        """The same findings, with this deployment in place of NAME and PROFILE in their fixes."""
        words = {
            "NAME": shlex.quote(as_argument(self.name)),
            "PROFILE": shlex.quote(self.run.profile or "PROFILE"),
        }
        return [
            replace(each, fix=_PLACEHOLDER.sub(lambda word: words[word[0]], each.fix)) for each in findings
        ]

    def diagnose_exit(self) -> list[Finding]:
        """Why a server that is no longer alive ended. Nothing, if it was simply stopped."""
        exit_record = self.read_exit()
        if self.run.failure:
            return [Finding.from_json(finding) for finding in self.run.failure]
        if exit_record is None:
            rebooted = self.run.boot_id != processes.boot_id()
            cause = "the machine restarted" if rebooted else "its supervisor was killed"
            return [rules.BACKEND_LOST.finding(f"{self.name} ended when {cause}.")]
        if exit_record.requested:
            return []
        restarts = self.deployment.read_restarts(self.run)
        after = f", after {restarts.count} restarts" if restarts else ""
        return self._diagnose(self.deployment.log_path, exit_record.status, after)

    def diagnose_restart(self) -> list[Finding]:
        """Why it was last restarted, if it was. It is up again, so these are warnings."""
        if not (restarts := self.deployment.read_restarts(self.run)):
            return []
        log, status = older(self.deployment.log_path, 1), restarts.status
        what = "stopped answering" if restarts.hung else _describe_exit(status)
        times = "once" if restarts.count == 1 else f"{restarts.count} times"
        restarted = rules.RESTARTED.finding(f"{self.name} was restarted {times}. Last time, it {what}.")
        causes = [] if restarts.hung else self._diagnose(log, status)
        causes = [each for each in causes if each.id != rules.BACKEND_EXITED.id]
        return self.fill_placeholders([restarted, *(replace(c, severity=Severity.WARNING) for c in causes)])

    def _diagnose(self, log: Path, status: int | None, after: str = "") -> list[Finding]:
        from ktctl.doctor.logs import diagnose_log  # only a failure pays for its signatures

        causes = diagnose_log(log, status, self.run.settings) if log.exists() else []
        message = f"The backend of {self.name} {_describe_exit(status or 0)}{after}. Its log is {log}."
        exited = rules.BACKEND_EXITED.finding(message, evidence=() if causes else last_lines(log, 5))
        errors = [cause for cause in causes if cause.severity is Severity.ERROR]
        return [*errors, exited, *(cause for cause in causes if cause.severity is Severity.WARNING)]

    def stop(self, *, at_once: bool = False) -> None:
        """Let requests drain, unless `at_once`; then make sure that no process of this run is left."""
        supervisor = self.run.supervisor
        was_alive = self.alive()
        if was_alive:
            supervisor.signal(signal.SIGTERM)
            supervisor.signal(signal.SIGCONT)
            try:
                processes.wait_until_gone([supervisor], 0.2 if at_once else DRAIN_SECONDS)
            finally:  # a second Ctrl-C cuts the wait short
                processes.kill_all(self.backend_processes())
            if not processes.wait_until_gone([supervisor], RESPONSE_SECONDS):
                processes.kill_all([supervisor])
        processes.kill_all(processes.with_run_id(self.run.id))
        if was_alive and self.read_exit() is None:  # it was ended before it could say so
            self.record_as_stopped()

    def record_as_stopped(self) -> None:
        """If a full disk takes no record, the run is forgotten, or `status` would call it lost."""
        exit_record = self.read_exit()
        if exit_record and exit_record.requested:
            return
        try:
            self.deployment.write_exit(
                Exit(self.run.id, exit_record.status if exit_record else None, requested=True)
            )
        except OSError:
            with suppress(OSError):
                self.deployment.run_path.unlink()

    def abort(self, findings: Sequence[Finding]) -> None:
        """Stop a server that is of no use, and remember why."""
        reasons = [finding.to_json() for finding in findings] if self.alive() else []
        try:
            if reasons:
                with suppress(OSError):  # a full disk must not hide the findings
                    self.update(failure=reasons)
        finally:
            self.stop(at_once=True)

    def to_json(self) -> dict[str, Any]:
        run = self.run
        return {
            "name": self.name,
            "url": self.url,
            "port": run.endpoint.port,
            "served_name": run.endpoint.served_name,
            "backend": run.settings["backend"],
            "model": run.settings["model"],
            "method": run.settings["placement.method"],
            "context": run.settings["context"],
            "profile": run.profile,
            "log": str(self.deployment.log_path),
            **({"models": [model["name"] for model in self.models]} if self.is_gateway else {}),
        }


class _StallCheck:
    """Called each second in which a request receives nothing."""

    def __init__(self, server: ServerHandle) -> None:
        self._server = server
        self._watchdog: Watchdog | None = None
        self._called_at = 0.0

    def __call__(self) -> None:
        if self._watchdog is None or time.monotonic() - self._called_at > RESPONSE_SECONDS:
            self._watchdog = Watchdog(self._server.observe())
        else:
            self._watchdog.observe(self._server.observe())
            self._check(self._watchdog)
        self._called_at = time.monotonic()

    def _check(self, watchdog: Watchdog) -> None:
        if why := watchdog.stall_reason(may_compute=True):
            raise KtctlError(self._server.stalled(why))
        idle = watchdog.idle_seconds >= RESPONSE_SECONDS
        if (idle or watchdog.stall_reason()) and not self._server.healthy(
            min(RESPONSE_SECONDS, stall_seconds())
        ):
            raise KtctlError(self._server.stalled("answers neither a request nor its health check"))


def read_api_keys(variable: str | None, file: str | Path | None) -> list[str]:
    """All that a server accepts. ktctl's own requests carry the first."""
    return [*([_key_in(variable)] if variable else []), *(read_keys(Path(file)) if file else ())]


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "")
    if not USABLE_KEY.fullmatch(key):
        problem = "holds a character that a key cannot have" if key else "is not set"
        raise KtctlError(rules.KEY_NOT_SET.finding(f"{variable}, which holds the API key, {problem}."))
    return key


def latest_server(deployment: Deployment) -> ServerHandle | None:
    run = deployment.read_run()
    return ServerHandle(deployment, run) if run else None


def running_servers() -> list[ServerHandle]:
    """One deployment's unreadable record must not block the others; `status` reports it."""
    servers = []
    for deployment in all_deployments():
        with suppress(KtctlError):
            if (server := latest_server(deployment)) and server.alive():
                servers.append(server)
    return servers


def as_argument(name: str) -> str:
    """A name that starts with a dash would be taken for an option."""
    return f"./{name}" if name.startswith("-") else name


def find_profile(name_or_profile: Path) -> Path:
    """A file wins over a deployment's name."""
    if not os.path.isfile(name_or_profile):  # noqa: PTH113
        for deployment in all_deployments():
            if deployment.name == str(name_or_profile) and (run := deployment.read_run()) and run.profile:
                return Path(run.profile)
    return name_or_profile


def find_deployment(name_or_profile: str) -> Deployment:
    """A known name wins over a file of that name."""
    known = {deployment.name: deployment for deployment in all_deployments()}
    for name, deployment in known.items():
        if name_or_profile in (name, as_argument(name)):
            return deployment
    # Unlike pathlib, these take any text without raising.
    path = Path(os.path.abspath(os.path.expanduser(name_or_profile)))  # noqa: PTH100, PTH111
    # By its path first, so that a profile since deleted, broken or renamed still finds its server.
    for server in running_servers():
        if server.run.profile == str(path):
            return server.deployment
    if os.path.isfile(path):  # noqa: PTH113
        from ktctl.profile import load_profile  # pydantic takes longer than all the rest

        return Deployment(load_profile(path).name)
    guess = "".join(f" Did you mean {name}?" for name in get_close_matches(name_or_profile, known, 1))
    message = f"{name_or_profile} is neither a deployment nor a profile.{guess}"
    raise KtctlError(rules.NO_SUCH_DEPLOYMENT.finding(message))


def find_ready_server(name_or_profile: str) -> ServerHandle:
    """The server to talk to, or the reason that there is none. A gateway answers for its models."""
    for gateway in running_servers():
        for model in gateway.models:
            if name_or_profile in (model["name"], as_argument(model["name"])):
                return _as_model(gateway, model)
    deployment = find_deployment(name_or_profile)
    server = latest_server(deployment)
    if server is None or not server.alive():
        absent = rules.NOT_RUNNING.finding(f"{deployment.name} is not running.")
        raise KtctlError(
            *(server.fill_placeholders([*server.diagnose_exit(), absent]) if server else [absent])
        )
    if server.run.verified_at is None and not server.healthy():
        raise KtctlError(
            *server.fill_placeholders([rules.STILL_STARTING.finding(f"{server.name} is still loading.")])
        )
    return server


def _as_model(gateway: ServerHandle, model: dict[str, Any]) -> ServerHandle:
    run = replace(gateway.run, **{key: model[key] for key in ("known_answer", "predicted")})
    endpoint = replace(
        run.endpoint, served_name=model["served_name"], uncached_fields=model["uncached_fields"]
    )
    settings = {**model["settings"], "backend": GATEWAY, "models": gateway.models}
    return ServerHandle(gateway.deployment, replace(run, endpoint=endpoint, settings=settings))


def _describe_exit(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )
