"""Control messages between hosts, through the key-value store of JAX's coordination service. No device is involved."""

import json
import time
from typing import Any

import jax
import numpy as np

from dsjax.errors import HostError

TIMEOUT_VARIABLE = "DSJAX_HOST_TIMEOUT"
WINDOW_SIZE = 32  # broadcasts per acknowledgement, which is also the maximum that the store holds
_POLL_INTERVAL_MILLISECONDS = 1000  # Python runs signal handlers only between blocking reads


class ControlChannel:
    """Collective operations on JSON values. All hosts call them in the same order, from one thread at a time.

    Host 0 is the leader, and the others are followers. Every read raises `HostError` after `timeout_seconds`.
    """

    def __init__(self, client: Any, host_index: int, host_count: int, timeout_seconds: int) -> None:
        self._client, self._host_index, self._host_count = client, host_index, host_count
        self._broadcast_count = self._gather_count = 0
        self.timeout_seconds = timeout_seconds
        self.last_broadcast_time = time.monotonic()

    def broadcast(self, value: Any) -> Any:
        """Returns the leader's `value`, decoded from JSON on the followers.

        The leader blocks only at the end of a window, until every follower has read it, and then deletes its keys.
        """
        window_index, offset = divmod(self._broadcast_count, WINDOW_SIZE)
        window_directory = f"dsjax/broadcast/{window_index}"
        self._broadcast_count += 1
        self.last_broadcast_time = time.monotonic()
        if self._host_index == 0:
            self._write_value(f"{window_directory}/{offset}", value)
        else:
            value = self._read_value(f"{window_directory}/{offset}", sender_index=0)
        if offset == WINDOW_SIZE - 1:
            self.gather(None)
            if self._host_index == 0:
                self._client.key_value_delete(window_directory)
        return value

    def gather(self, value: Any) -> list[Any]:
        """Returns every host's `value`, by host index, on the leader. Followers do not block, and get an empty list."""
        directory = f"dsjax/gather/{self._gather_count}"
        self._gather_count += 1
        self._write_value(f"{directory}/{self._host_index}", value)
        if self._host_index != 0:
            return []
        values = [self._read_value(f"{directory}/{index}", sender_index=index) for index in range(self._host_count)]
        self._client.key_value_delete(directory)
        return values

    def _write_value(self, key: str, value: Any) -> None:
        payload = json.dumps(value, default=lambda x: x.item() if isinstance(x, np.generic) else vars(x))
        try:
            self._client.key_value_set(key, payload)
        except jax.errors.JaxRuntimeError as error:
            raise self._create_connection_error(error) from None

    def _read_value(self, key: str, sender_index: int) -> Any:
        deadline = time.monotonic() + self.timeout_seconds
        while time.monotonic() < deadline:
            try:
                return json.loads(self._client.blocking_key_value_get(key, _POLL_INTERVAL_MILLISECONDS))
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith("DEADLINE_EXCEEDED"):
                    raise self._create_connection_error(error) from None
        raise HostError(
            f"host {self._host_index} received no control message from host {sender_index} "
            f"within {self.timeout_seconds} s ({TIMEOUT_VARIABLE})"
        )

    def _create_connection_error(self, cause: Exception) -> HostError:
        reason = str(cause).partition("\n")[0]
        return HostError(f"host {self._host_index} lost its connection to the coordinator: {reason}")
