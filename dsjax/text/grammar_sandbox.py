"""Compiles untrusted grammars in a subprocess with resource limits, before this process compiles them.

llguidance's own limits do not cover what a schema expands to: a chain of `$ref`s overflows its stack, and
intersections take exponential memory or time. Its native code can be neither interrupted nor recovered from.
This file is also the subprocess's script, so it imports nothing from dsjax.
"""

import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

MAX_STACK_BYTES = 1 << 20  # at most half of a thread's default, so that a grammar that passes has a margin
MAX_MEMORY_BYTES = 512 << 20
MAX_CPU_SECONDS = 2
_SUCCESS = b"\n"
_LIMITS_BY_SIGNAL = {
    signal.SIGSEGV: f"{MAX_STACK_BYTES >> 20} MiB of stack",
    signal.SIGABRT: f"{MAX_MEMORY_BYTES >> 20} MiB of memory",
    signal.SIGPROF: f"{MAX_CPU_SECONDS} s of CPU time",
}


class GrammarSandbox:
    """Thread-safe. The subprocess starts on first use, and again after a grammar has terminated it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def find_exceeded_limit(self, grammar: str) -> str | None:
        """Returns the description of the limit that compiling `grammar` exceeds, if any. Other errors are ignored."""
        payload = grammar.encode()
        with self._lock:
            # `_process` is unset during the exchange, so that an interrupted one leaves no reply for the next call.
            process, self._process = self._process, None
            if process is None or process.poll() is not None:
                process = self._start_process()
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(b"%d\n%b" % (len(payload), payload))
                process.stdin.flush()
                if process.stdout.readline() == _SUCCESS:
                    self._process = process
                    return None
                if limit := _LIMITS_BY_SIGNAL.get(-process.wait()):  # type: ignore[call-overload]
                    return str(limit)
                raise RuntimeError(f"the grammar subprocess exited with status {process.returncode}")
            finally:
                if self._process is None:
                    self._stop_process()

    def _start_process(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C does not reach it
        )
        self._stop_process = weakref.finalize(self, _kill_process, process)
        return process


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve_requests() -> None:
    """Reads length-prefixed grammars from standard input until it closes, and acknowledges each that it survives."""
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(MAX_STACK_BYTES)
    with ThreadPoolExecutor(1) as compiler_thread:
        while header := sys.stdin.buffer.readline():
            grammar = sys.stdin.buffer.read(int(header)).decode()
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            compiler_thread.submit(LLMatcher.validate_grammar, grammar).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            sys.stdout.buffer.write(_SUCCESS)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_requests()
