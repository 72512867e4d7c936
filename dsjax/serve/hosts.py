"""Several hosts as one mesh. Either all make the same calls, or the leader schedules the steps of the followers."""

import functools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import jax
from jax._src.distributed import global_state  # JAX has no public accessor for its coordination client

from dsjax.errors import DsjaxError, HostError, InputError, require_count
from dsjax.serve.control import TIMEOUT_VARIABLE, ControlChannel
from dsjax.serve.orders import Order
from dsjax.serve.runner import Runner

KEEPALIVE_INTERVAL_SECONDS = 1
_HEARTBEAT_TIMEOUT_SECONDS = 30  # after which JAX considers a host dead, and terminates the others
_DEFAULT_TIMEOUT_SECONDS = 600
_MIN_TIMEOUT_SECONDS = 5 * KEEPALIVE_INTERVAL_SECONDS


def initialize_distributed(
    distributed: bool = False, coordinator: str | None = None, hosts: int | None = None, host_index: int | None = None
) -> None:
    """Connects this process to the others, if any of the arguments says that there are others."""
    # The preemption service replaces the SIGTERM handler with one that only records the signal.
    jax.config.update("jax_enable_preemption_service", False)
    if (coordinator, hosts, host_index) == (None, None, None):
        if distributed:
            try:
                jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS)
            except ValueError:
                raise InputError(
                    "--distributed found no cluster; give --coordinator, --hosts and --host-index"
                ) from None
        return
    if not re.fullmatch(r".+:\d+", coordinator or "") or hosts is None or host_index is None:
        raise InputError("--coordinator HOST:PORT, --hosts and --host-index go together")
    require_count("--host-index", host_index, least=0, most=hosts - 1)
    jax.distributed.initialize(
        coordinator,
        hosts,
        host_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # JAX would listen on every interface
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
    )


@functools.cache
def get_control_channel() -> ControlChannel:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT_SECONDS))
    require_count(TIMEOUT_VARIABLE, int(text) if text.isdecimal() else text, least=_MIN_TIMEOUT_SECONDS)
    return ControlChannel(global_state.client, jax.process_index(), jax.process_count(), int(text))


def broadcast_object(value: Any) -> Any:
    """Returns the leader's `value` on every host. It must be serializable as JSON."""
    return value if jax.process_count() == 1 else get_control_channel().broadcast(value)


def all_reduce_min(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(broadcast_object(min(get_control_channel().gather(value), default=None)))


def require_same_on_all_hosts(description: str, value: Any) -> None:
    """Raises `InputError` on every host if any host's `value` differs from the leader's."""
    if jax.process_count() == 1:
        return
    values = get_control_channel().gather(value)
    if mismatched_indices := broadcast_object([index for index, other in enumerate(values) if other != values[0]]):
        raise InputError(f"host {mismatched_indices[0]} and host 0 differ in their {description}")


def run_on_leader[Result](function: Callable[[], Result], runner: Runner | None = None) -> Result | None:
    """Calls `function` on the leader. The followers run the steps that it submits to `runner`, and return None."""
    if jax.process_count() == 1:
        return function()
    if jax.process_index() != 0:
        _run_follower_loop(runner)
        return None
    try:
        with _broadcast_steps(runner) if runner else nullcontext():
            result = function()
    except DsjaxError as error:
        _stop_followers(str(error))
        raise
    _stop_followers(None)
    return result


def send_keepalive() -> None:
    """Resets the followers' timeout. An idle leader calls it every `KEEPALIVE_INTERVAL_SECONDS` in `run_on_leader`."""
    _send_command("keepalive")


def run_with_keepalives[Result](function: Callable[[], Result]) -> Result:
    """For long work on the leader that runs no step, inside `run_on_leader`."""
    if jax.process_count() == 1:
        return function()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        while wait([future], KEEPALIVE_INTERVAL_SECONDS).not_done:
            send_keepalive()
        return future.result()


@contextmanager
def abort_on_error() -> Iterator[None]:
    """With several hosts, an exception ends the process at once."""
    is_single_host = jax.process_count() == 1
    try:
        yield
    except BaseException as error:
        if is_single_host:
            raise
        _abort_process(f"dsjax: {error}" if isinstance(error, DsjaxError) else traceback.format_exc())


def _run_follower_loop(runner: Runner | None) -> None:
    channel = get_control_channel()
    while True:
        command, argument = channel.broadcast(None)
        if command == "step":
            assert runner
            runner.run(Order.from_json(argument))
        elif command == "reset":
            assert runner
            runner.reset()
        elif command == "stop":
            channel.gather(None)
            if argument is not None:
                raise HostError(f"host 0 stopped: {argument}")
            return


def _send_command(command: str, argument: Any = None) -> None:
    """A failure is fatal even to a server, which otherwise recovers from a failed step."""
    try:
        broadcast_object([command, argument])
    except HostError as error:
        _abort_process(f"dsjax: {error}")


def _stop_followers(error_message: str | None) -> None:
    """Waits for their acknowledgements, since the key-value store ends with the coordinator's process."""
    _send_command("stop", error_message)
    get_control_channel().gather(None)


@contextmanager
def _broadcast_steps(runner: Runner) -> Iterator[None]:
    """Sends the followers every step of `runner`, under a watchdog, since a wait for the devices has no timeout.

    They also repeat its resets, so that all hosts dispatch the same programs. An exception from the devices is fatal:
    the followers may have dispatched collectives that the leader has not, and the next step's would pair with those.
    """
    channel, finished = get_control_channel(), threading.Event()

    def run_watchdog() -> None:
        while not finished.wait(KEEPALIVE_INTERVAL_SECONDS):
            if time.monotonic() - channel.last_broadcast_time > channel.timeout_seconds:
                _abort_process(
                    f"dsjax: host 0 started no step within {channel.timeout_seconds} s ({TIMEOUT_VARIABLE}); "
                    "a host or a device is unresponsive"
                )

    send_keepalive()  # starts the timeout
    threading.Thread(target=run_watchdog, name="dsjax-watchdog", daemon=True).start()
    runner.broadcast_step = functools.partial(_send_command, "step")
    runner.broadcast_reset = functools.partial(_send_command, "reset")
    runner.guard_device_calls = abort_on_error
    try:
        yield
    finally:
        runner.broadcast_step = runner.broadcast_reset = None
        runner.guard_device_calls = nullcontext
        finished.set()


def _abort_process(message: str) -> NoReturn:
    """Skips JAX's shutdown barrier, which would wait minutes for hosts that are waiting for this one."""
    print(message, file=sys.stderr, flush=True)
    time.sleep(1)  # for hosts with the same error to print theirs
    os._exit(1)
