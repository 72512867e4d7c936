"""The routes, their limits, and errors in OpenAI's form."""

import asyncio
import contextlib
import io
import json
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from dsjax.errors import DsjaxError, InputError, require_count
from dsjax.serve.engine import Engine
from dsjax.serve.http.access import authenticate_client, format_url
from dsjax.serve.http.body import HTTP_CLIENT_CLOSED_REQUEST, BodyReader
from dsjax.serve.http.connection import STALL_TIMEOUT_SECONDS, StallTimeoutProtocol
from dsjax.serve.http.metrics import Metrics
from dsjax.serve.http.worker import Job, Worker
from dsjax.serve.openai import CALLS, Json, prompts_of

MAX_CHOICES = 256  # in one request: its prompts times `n`
MAX_STOPS, MAX_STOP = 32, 256  # strings, and characters in each
DRAIN_SECONDS = 300
_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}


class Server:
    def __init__(self, engine: Engine, name: str, api_keys: Sequence[str], max_queue: int) -> None:
        """`max_queue` completions may wait, beyond those that the engine's slots hold."""
        self.name, self.worker, self.metrics, self._api_keys = name, Worker(engine), Metrics(engine), api_keys
        self.body_reader = BodyReader()
        self._room, self._created = max_queue + engine.size.slots * len(engine.scheduler.ranks), int(time.time())
        self._capacity = self._room
        self.app = FastAPI(
            openapi_url=None, exception_handlers=dict.fromkeys((HTTPException, DsjaxError, Exception), self.error)
        )
        guarded = [Depends(self._authorize)]
        self.app.get("/health")(self._health)
        self.app.get("/metrics", dependencies=guarded)(self._metrics)
        self.app.get("/v1/models", dependencies=guarded)(self._models)
        self.app.get("/v1/models/{name:path}", dependencies=guarded)(self._model)
        for path in CALLS:
            self.app.post(path, dependencies=guarded)(self._complete)

    def create_http_server(self) -> uvicorn.Server:
        config = uvicorn.Config(
            self.app,
            http=StallTimeoutProtocol,
            log_level="warning",
            timeout_graceful_shutdown=DRAIN_SECONDS,
            timeout_keep_alive=STALL_TIMEOUT_SECONDS,
        )
        return uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Until SIGTERM or Ctrl-C. Then it takes no more connections, and finishes the requests that it has."""
        server = self.create_http_server()
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained
            signal.signal(number, server.handle_exit)
        self.worker.start()
        try:
            print(f"Serving {self.name} at {format_url(listener)}/v1", file=sys.stderr, flush=True)
            server.run([listener])
        finally:
            self.worker.stop()

    async def _authorize(self, request: Request) -> None:
        request.state.tenant_id = authenticate_client(request.headers, self._api_keys)

    async def _health(self) -> Response:
        if not self.worker.is_alive():
            raise HTTPException(503, "the engine has stopped")
        return _json({"status": "ok"})

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._described(self.name)]})

    async def _model(self, name: str) -> Response:
        return _json(self._described(name))

    def _described(self, name: object) -> Json:
        if name != self.name:
            raise HTTPException(404, f"this server runs the model {self.name!r}, not {name!r:.200}")
        most = self.worker.engine.size.max_context
        return {"id": name, "object": "model", "created": self._created, "owned_by": "dsjax", "max_model_len": most}

    async def _complete(self, request: Request) -> Response:
        start, call_type = time.monotonic(), CALLS[request.scope["route"].path]
        async with self.body_reader.read_json(request) as body:
            self._described(body.get("model") or self.name)
            with contextlib.ExitStack() as held:
                held.enter_context(self._places(_count_choices(body, min(MAX_CHOICES, self._capacity))))
                # Every request has a seed, or the hosts would have to agree on one.
                intake, defaults = self.worker.engine.intake, {"seed": secrets.randbits(63)}
                call = await run_in_threadpool(call_type, body, intake, defaults, self.name, request.state.tenant_id)
                return _Answer(self, Job(call), start, held.pop_all())

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if count > self._room:
            raise HTTPException(429, "the queue is full; try again shortly", {"Retry-After": "1"})
        self._room -= count
        try:
            yield
        finally:
            self._room += count

    async def error(self, _: Request | None, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message, headers = error.status_code, error.detail, error.headers
        else:
            message = str(error) if isinstance(error, DsjaxError) else f"the server failed with {type(error).__name__}"
            status, headers = 400 if isinstance(error, InputError) else 500, None
        self.metrics.responses.labels(status).inc()
        kind = "invalid_request_error" if status < 500 else "server_error"
        described = {"message": message[:2000], "type": kind, "param": None, "code": _CODES.get(status)}
        return _json({"error": described}, status_code=status, headers=headers)


def _json(content: Json, **options: Any) -> Response:
    return Response(json.dumps(content), media_type="application/json", **options)


def _encode_json(value: Json) -> bytes:
    """`json.dump` lets other threads run, whereas `json.dumps` holds the GIL until it returns."""
    buffer = io.StringIO()
    json.dump(value, buffer, default=list)
    return buffer.getvalue().encode()


def _encode_events(chunks: list[Json]) -> list[bytes]:
    return list(map(_encode_json, chunks))


def _count_choices(body: Json, most: int) -> int:
    """Also refuses what would slow every other request's steps."""
    each = 1 if body.get("n") is None else body["n"]
    require_count("n", each, most=most)
    if (count := each * len(prompts_of(body))) > most:
        raise InputError(f"the prompts times n come to {count:,}; one request may ask for {most}")
    stops = body["stop"] if isinstance(body.get("stop"), list) else [body.get("stop")]
    if len(stops) > MAX_STOPS or any(isinstance(stop, str) and len(stop) > MAX_STOP for stop in stops):
        raise InputError(f"stop may have {MAX_STOPS} strings of {MAX_STOP} characters")
    return int(count)


class _Answer(Response):
    """Runs a job for as long as its client stays, which is also watched while nothing is being sent."""

    def __init__(self, server: Server, job: Job, start: float, held: contextlib.ExitStack) -> None:
        super().__init__()
        self._server, self._job, self._start, self._held = server, job, start, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker, metrics, job = self._server.worker, self._server.metrics, self._job

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.events.put_nowait(HTTPException(HTTP_CLIENT_CLOSED_REQUEST, "the client left"))

        watcher = asyncio.create_task(watch())
        with self._held:
            try:
                worker.submit(job)
                if await (self._stream if job.call.stream else self._whole)(scope, receive, send):
                    metrics.responses.labels(200).inc()
                    metrics.duration.observe(time.monotonic() - self._start)
                    metrics.first_token.observe((job.first_token or self._start) - self._start)
            finally:
                watcher.cancel()
                worker.cancel(job)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> bool:
        if error := await self._job.events.get():
            response = await self._server.error(None, error)
        else:  # the engine has released the requests, so another thread may read them
            content = await run_in_threadpool(lambda: _encode_json(self._job.call.response()))
            response = Response(content, media_type="application/json")
        await response(scope, receive, send)
        return not error

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> bool:
        async def emit(events: list[bytes], more: bool) -> None:
            body = b"".join(b"data: %b\n\n" % event for event in events)
            await send({"type": "http.response.body", "body": body, "more_body": more})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # Only chunks with the prompt's log-probabilities are large enough to be worth a thread switch.
        has_large_chunks = self._job.call.requests[0].prompt_logprobs is not None
        while isinstance(event := await self._job.events.get(), list):
            events = await run_in_threadpool(_encode_events, event) if has_large_chunks else _encode_events(event)
            await emit(events, more=True)
        failure = [bytes((await self._server.error(None, event)).body)] if event else []
        await emit([*failure, b"[DONE]"], more=False)
        return not failure
