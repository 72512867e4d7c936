"""Closes connections that stall outside a request handler. uvicorn has a timeout only between requests."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_TIMEOUT_SECONDS = 75


class StallTimeoutProtocol(H11Protocol):
    """Aborts a connection whose client has not completed its headers, or has read no output, between two checks."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_progress(previous_state=None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        super().connection_lost(exc)

    def _check_progress(self, previous_state: object) -> None:
        is_between_requests = self.cycle is None or self.cycle.response_complete
        state = (self.cycle, is_between_requests, self.transport.get_write_buffer_size())
        if state == previous_state and (is_between_requests or self.flow.write_paused):
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(STALL_TIMEOUT_SECONDS, self._check_progress, state)
