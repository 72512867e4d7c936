"""Reads request bodies, within limits on their size, their total size and their upload time."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from dsjax.errors import InputError
from dsjax.serve.openai import Json

HTTP_CLIENT_CLOSED_REQUEST = 499
MAX_BODY_BYTES = 16 << 20
MAX_BUFFERED_BYTES = 128 << 20  # of all bodies together
SMALL_BODY_BYTES = 64 << 10  # a body up to this size is accepted even at that limit, so uploads cannot lock others out
READ_TIMEOUT_SECONDS = 15  # without any data
UPLOAD_TIMEOUT_SECONDS = 120  # for a whole body


class BodyReader:
    """For use on one event loop."""

    def __init__(self) -> None:
        self.buffered_bytes = 0

    @asynccontextmanager
    async def read_json(self, request: Request) -> AsyncIterator[Json]:
        """Yields the parsed body, which counts against `MAX_BUFFERED_BYTES` until the block ends."""
        content = bytearray()
        try:
            await self._receive_into(content, request)
            yield _parse_object(content)
        finally:
            self.buffered_bytes -= len(content)
            content.clear()  # a traceback may keep this frame alive

    async def _receive_into(self, content: bytearray, request: Request) -> None:
        _validate_size(int(request.headers.get("content-length", 0)))
        deadline = time.monotonic() + UPLOAD_TIMEOUT_SECONDS
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS) as timeout:
                async for piece in request.stream():
                    _validate_size(size := len(content) + len(piece))
                    if size > SMALL_BODY_BYTES and self.buffered_bytes + len(piece) > MAX_BUFFERED_BYTES:
                        message = f"request bodies exceed {MAX_BUFFERED_BYTES:,} bytes in total; try again shortly"
                        raise HTTPException(429, message, {"Retry-After": "1"})
                    content += piece
                    self.buffered_bytes += len(piece)
                    delay = min(READ_TIMEOUT_SECONDS, deadline - time.monotonic())
                    timeout.reschedule(asyncio.get_running_loop().time() + delay)
        except ClientDisconnect:
            raise HTTPException(HTTP_CLIENT_CLOSED_REQUEST, "the client left") from None
        except TimeoutError:
            message = (
                f"the body must arrive within {UPLOAD_TIMEOUT_SECONDS} s, with no pause of {READ_TIMEOUT_SECONDS} s"
            )
            raise HTTPException(408, message, {"Connection": "close"}) from None


def _validate_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"a request's body may have {MAX_BODY_BYTES:,} bytes")


def _parse_object(content: bytearray) -> Json:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    return body
