"""The thread that runs the engine for the server. The event loop never waits for a step: it only sends messages."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from dsjax.errors import ComputationError, InputError
from dsjax.serve.engine import Engine
from dsjax.serve.hosts import KEEPALIVE_INTERVAL_SECONDS, send_keepalive
from dsjax.serve.openai import Call


@dataclass(eq=False)
class Job:
    """`events` gets a stream's lists of chunks, and then None once the call is done. An exception ends it early."""

    call: Call
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    first_token: float | None = None  # by the monotonic clock

    def send(self, *events: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            for event in events:
                self.loop.call_soon_threadsafe(self.events.put_nowait, event)


def _log_failure(operation: str, error: BaseException) -> ComputationError:
    """Logs the traceback, and returns the error for the client."""
    logging.getLogger("uvicorn.error").error("%s failed", operation.capitalize(), exc_info=error)
    if isinstance(error, ComputationError):
        return error
    return ComputationError(f"{operation} failed with {type(error).__name__}; see the server's log")


class Worker(threading.Thread):
    def __init__(self, engine: Engine) -> None:
        super().__init__(name="dsjax-engine", daemon=True)
        self.engine, self._jobs = engine, dict[Job, None]()
        self._inbox: queue.SimpleQueue[tuple[Job | None, bool]] = queue.SimpleQueue()

    def submit(self, job: Job) -> None:
        self._inbox.put((job, True))

    def cancel(self, job: Job) -> None:
        self._inbox.put((job, False))

    def stop(self) -> None:
        self._inbox.put((None, False))
        self.join()

    def run(self) -> None:
        while self._read_inbox():
            try:
                self.engine.step() if self._jobs else send_keepalive()
            except BaseException as error:  # also a Rust panic. The engine has restarted, and can take new requests
                failure = _log_failure("a step", error)
                for job in list(self._jobs):
                    self._end(job, failure)
            for job in list(self._jobs):
                self._publish(job)

    def _read_inbox(self) -> bool:
        with contextlib.suppress(queue.Empty):
            while True:
                job, adding = self._inbox.get(block=not self._jobs, timeout=KEEPALIVE_INTERVAL_SECONDS)
                if job is None:
                    return False
                if adding:
                    self._jobs[job] = None
                    self.engine.add(job.call.requests, group=job)
                elif job in self._jobs:
                    self._end(job)
        return True

    def _publish(self, job: Job) -> None:
        call = job.call
        if job.first_token is None and call.requests[0].accepted:
            job.first_token = time.monotonic()
        try:
            if call.stream and (chunks := call.chunks()):
                job.send(chunks)
            if call.done:
                for request in call.requests:
                    request.require_no_failure()
                self._end(job, None)
        except InputError as error:
            self._end(job, error)
        except BaseException as error:
            self._end(job, _log_failure("a request", error))

    def _end(self, job: Job, *events: Any) -> None:
        self.engine.cancel(job.call.requests)
        del self._jobs[job]
        job.send(*events)
