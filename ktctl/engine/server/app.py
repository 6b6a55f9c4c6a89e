"""The routes, and the queue's limit."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ktctl.api.adapter import Adapter, Json, TokenizerEndpoint
from ktctl.api.errors import ApiError, stopping
from ktctl.api.events import Event
from ktctl.api.keys import ApiKeys
from ktctl.api.protocols import adapters_by_path
from ktctl.api.queueing import MAX_WAITING, FairQueue, Ticket, queue_full
from ktctl.api.routing import AsgiApp, Router
from ktctl.api.transport import CLIENT_LEFT, authorize, read_body, send_reply
from ktctl.engine.config import EngineConfig
from ktctl.engine.runner import SlotCheck
from ktctl.engine.scheduler import Scheduler
from ktctl.engine.server.inputs import InputProcessor, PreparedRequest
from ktctl.engine.server.metrics import Metrics
from ktctl.engine.server.response_stream import ResponseStream, timings
from ktctl.engine.text.chat import ChatFormat
from ktctl.engine.text.model_files import ModelFiles

log = logging.getLogger(__name__)


class EngineApp:
    """Answers 503 until `open` gives it a scheduler. Used from the event loop's thread."""

    def __init__(self, config: EngineConfig, files: ModelFiles, api_key: str | None) -> None:
        self._config = config
        self._files = files
        self._keys = ApiKeys(api_key, config.api_keys_file)
        self._aliases = config.aliases.replace(",", " ").split()
        self._chat_format = ChatFormat.of(files)
        self._scheduler: Scheduler | None = None
        self._metrics = Metrics()
        self._created = int(time.time())
        # Named keys take turns here. Otherwise requests wait in the scheduler, which knows their prompts.
        in_turn = MAX_WAITING if config.api_keys_file else 0
        self._queue = FairQueue(config.concurrency + MAX_WAITING - in_turn, in_turn)
        self._tokenizer_queue = FairQueue(1, MAX_WAITING)
        self._streams: dict[ResponseStream, str] = {}  # with the key's name
        # Parsing, templating and tokenizing can take a while; one at a time bounds their memory.
        self._preparer = ThreadPoolExecutor(1, "prepare")
        self.asgi = Router(
            [
                Route("/health", self._health),
                Route("/metrics", self._show_metrics),
                Route("/expert-cache/check", self._check_expert_cache, methods=["POST"]),
                Route("/v1/models", self._list_models),
                Route("/v1/models/{name:path}", self._show_model),
                *(
                    Route(path, AsgiApp(partial(self._generate, adapter)), methods=["POST"])
                    for path, adapter in adapters_by_path().items()
                    if issubclass(adapter, Adapter)
                ),
                *(
                    Route(path, partial(self._tokenize, endpoint), methods=["POST"])
                    for path, endpoint in adapters_by_path().items()
                    if issubclass(endpoint, TokenizerEndpoint)
                ),
            ],
            config.cors_origins.replace(",", " ").split(),
        )

    def open(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._metrics.watch(scheduler, self._queue)

    def abort(self) -> None:
        """Answer 503 to whatever is unfinished, without waiting for a batch that may be long."""
        self._queue.refuse_waiting(stopping())
        for stream in self._streams:
            stream.abort(stopping())

    def close(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        if self._chat_format:
            self._chat_format.close()

    async def _health(self, request: Request) -> Response:
        status = "loading" if not self._scheduler else "stalled" if self._scheduler.is_stalled else "ok"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def _show_metrics(self, request: Request) -> Response:
        authorize(request, self._keys)
        return self._metrics.response()

    async def _check_expert_cache(self, request: Request) -> Response:
        authorize(request, self._keys)
        scheduler = self._loaded()
        check = await asyncio.wrap_future(scheduler.call(scheduler.runner.check_expert_cache))
        return JSONResponse((check or SlotCheck(0, 0))._asdict())

    async def _list_models(self, request: Request) -> Response:
        authorize(request, self._keys)
        return JSONResponse({"object": "list", "data": [self._model_card()]})

    async def _show_model(self, request: Request) -> Response:
        authorize(request, self._keys)
        if request.path_params["name"] not in (self._config.served_name, *self._aliases):
            message = f"This server's only model is {self._config.served_name}."
            raise ApiError(message, status=404, code="model_not_found", param="model")
        return JSONResponse(self._model_card())

    def _model_card(self) -> Json:
        return {
            "id": self._config.served_name,
            "aliases": self._aliases,
            "object": "model",
            "created": self._created,
            "owned_by": "ktctl",
            "max_model_len": self._config.context,
        }

    async def _tokenize(self, endpoint: type[TokenizerEndpoint], request: Request) -> Response:
        name = authorize(request, self._keys)
        try:
            body = await read_body(request)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        inputs = self._inputs()
        with self._tokenizer_queue.ticket(name) as ticket:
            await ticket.admission()
            answer = partial(endpoint.answer, body, inputs)
            return JSONResponse(await asyncio.get_running_loop().run_in_executor(self._preparer, answer))

    async def _generate(self, protocol: type[Adapter], scope: Scope, receive: Receive, send: Send) -> None:
        status, name, request = 500, None, Request(scope, receive)
        try:
            name = authorize(request, self._keys)
            body = await read_body(request)  # with no place in the queue, since that may stall
            with self._queue.ticket(name) as ticket:
                status = await self._answer(protocol, body, ticket, request, send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except ApiError as error:
            status = error.status
            raise
        finally:
            self._metrics.count(status, name)
            if status != 200:
                log.info("POST %s %d", scope["path"], status)

    async def _answer(
        self, protocol: type[Adapter], body: bytes, ticket: Ticket, request: Request, send: Send
    ) -> int:
        scheduler = self._loaded()
        prepare = partial(self._prepare, protocol, body)
        adapter, prepared = await asyncio.get_running_loop().run_in_executor(self._preparer, prepare)
        queued = sum(len(other.jobs) for other, name in self._streams.items() if name == ticket.name)
        if queued + len(prepared.choices) > self._config.concurrency + MAX_WAITING:
            raise queue_full()
        stream = ResponseStream(prepared, self._files.tokenizer)

        async def events() -> AsyncIterator[Event]:
            await ticket.admission()
            scheduler.submit(stream.jobs)
            async for event in stream:
                yield event

        self._streams[stream] = ticket.name
        try:
            status = await send_reply(adapter, events(), request, send)
        finally:
            del self._streams[stream]
            for job in stream.jobs:
                scheduler.cancel(job)
            if any(job.num_generated or job.finish_reason for job in stream.jobs):  # also if its client left
                usage = stream.usage()
                self._metrics.count_tokens(ticket.name, usage.prompt_tokens, usage.completion_tokens)
        if status == 200:
            self._record(adapter.id, stream)
        return status

    def _loaded(self) -> Scheduler:
        if self._scheduler is None:
            raise ApiError("The model is still loading.", status=503, code="loading")
        return self._scheduler

    def _inputs(self) -> InputProcessor:
        runner = self._loaded().runner
        limits = self._config.context, runner.vocab_size
        return InputProcessor(self._files, self._chat_format, *limits, runner.sizes.takes_checkpoints)

    def _prepare(self, protocol: type[Adapter], body: bytes) -> tuple[Adapter, PreparedRequest]:
        adapter = protocol(body, self._config.served_name)
        try:
            return adapter, self._inputs().prepare(adapter.request)
        except ApiError as error:
            raise adapter.refusal(error) from None

    def _record(self, reply_id: str, stream: ResponseStream) -> None:
        for job in stream.jobs:
            self._metrics.observe(job)
            log.info(
                "%(id)s: %(cache_n)d cached, %(prompt_n)d prefilled at %(prompt_per_second).0f tok/s, "
                "%(predicted_n)d generated at %(predicted_per_second).1f tok/s",
                {"id": reply_id, **timings(job)},
            )
