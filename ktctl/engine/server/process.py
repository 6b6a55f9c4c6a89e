"""The engine process: listen, load, serve, and say why if it fails."""

import gc
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import wait
from typing import NoReturn

from ktctl.api.listener import listen
from ktctl.engine.config import API_KEY_VARIABLE, EngineConfig
from ktctl.engine.rules import BAD_SETTING, CANNOT_LISTEN, MODEL_FAILED, OUT_OF_MEMORY
from ktctl.engine.server.model_thread import RUNNERS, Loader, ModelThread, load_runner
from ktctl.findings import Finding, KtctlError

log = logging.getLogger(__name__)

# How long the runner gets to end its batch and save what it keeps between runs.
_CLOSE_SECONDS, _SAVE_SECONDS = 3, 20


def main(arguments: Sequence[str], load: Loader = load_runner) -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The kernels idle while the scheduler waits for the GIL, which by default can take 5 ms.
    sys.setswitchinterval(0.0005)
    config = EngineConfig.from_arguments(arguments)
    try:
        _serve(config, load)
        findings: Sequence[Finding] = ()
    except KtctlError as error:
        findings = error.findings
    except Exception as error:
        traceback.print_exc()
        rule = OUT_OF_MEMORY if isinstance(error, MemoryError) else MODEL_FAILED
        findings = [rule.finding(f"The engine stopped: {error!r}.")]
    for finding in findings:
        evidence = "".join(f"  | {line}\n" for line in finding.evidence)
        sys.stderr.write(
            f"{finding.severity}[{finding.id}]: {finding.message}\n{evidence}  fix: {finding.fix}\n"
        )
    sys.stderr.flush()
    # The model's thread may still be inside native code, which an orderly exit would pull apart under it.
    os._exit(1 if findings else 0)


def _serve(config: EngineConfig, load: Loader) -> None:
    _check(config)
    api_key = os.environ.pop(API_KEY_VARIABLE, None)
    listener = _listen(config.host, config.port)
    log.info("Listening on %s port %d", *listener.getsockname()[:2])
    model = ModelThread(config, load)
    model.start()

    # Imported only now, so that it overlaps the load.
    from ktctl.engine.server.server import HttpServer

    server = HttpServer(config, model, api_key)
    # Later collections skip the libraries' and the model's objects.
    model.loaded.add_done_callback(lambda _: gc.freeze())
    server.run([listener])
    patience = _SAVE_SECONDS if config.saved_cache else _CLOSE_SECONDS
    wait([model.ended], patience if model.loaded.done() else 0)
    if model.ended.done():
        model.ended.result()


def _check(config: EngineConfig) -> None:
    if config.runner not in RUNNERS:
        raise KtctlError(BAD_SETTING.finding(f"The runner must be one of {', '.join(RUNNERS)}."))
    for name in ("context", "concurrency", "chunk_size"):
        if getattr(config, name) < 1:
            raise KtctlError(BAD_SETTING.finding(f"{name} must be at least 1."))
    if config.cache_misses not in ("", "copy", "split"):
        raise KtctlError(BAD_SETTING.finding("cache_misses must be copy or split."))
    if not 0 <= config.resident_experts <= config.gpu_experts:
        raise KtctlError(BAD_SETTING.finding("resident_experts must be from 0 to gpu_experts."))
    if config.kv_tokens and config.kv_tokens < config.context:
        raise KtctlError(BAD_SETTING.finding("kv_tokens must be at least the context."))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, OverflowError) as error:
        raise KtctlError(CANNOT_LISTEN.finding(f"Cannot listen on {host} port {port}: {error}.")) from error
