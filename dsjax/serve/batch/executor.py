"""Runs a batch's rows on the engine. An exception that one row causes becomes that row's error record."""

from collections.abc import Callable, Iterator
from typing import Any

from dsjax.errors import CheckpointError, HostError
from dsjax.serve.batch.reader import Row
from dsjax.serve.batch.rows import Task, build_error_record
from dsjax.serve.engine import Engine
from dsjax.serve.options import SamplingOptions
from dsjax.serve.requests import Request

_FATAL_ERRORS = (KeyboardInterrupt, SystemExit, CheckpointError, HostError)  # no row causes these


def _capture_error[Result](function: Callable[..., Result], *arguments: Any) -> Result | BaseException:
    """Returns the result of `function`, or its exception. A Rust extension's panic is not an `Exception`."""
    try:
        return function(*arguments)
    except _FATAL_ERRORS:
        raise
    except BaseException as error:
        return error


class RowExecutor:
    def __init__(
        self,
        engine: Engine,
        create_task: Callable[[Row], Task],
        write_record: Callable[[Row, dict[str, Any]], None],
        on_step: Callable[[], None],
    ) -> None:
        self._engine, self._create_task, self._write_record, self._on_step = engine, create_task, write_record, on_step

    def run_rows(self, rows: Iterator[Row]) -> None:
        """Writes one record for each row. After a step fails, its rows run one at a time, to find the cause."""
        while failure := self._run_until_failure(rows):
            for row in failure[1]:
                if row_failure := self._run_until_failure(iter([row])):
                    self._require_working_engine()
                    self._write_record(row, build_error_record(row, row_failure[0]))

    def _run_until_failure(self, rows: Iterator[Row]) -> tuple[BaseException, list[Row]] | None:
        """If a step fails, returns its exception and the rows that had started but have no record."""
        engine = self._engine
        running: dict[Request, tuple[Row, Task]] = {}
        unfinished_counts: dict[str, int] = {}
        capacity = 2 * engine.size.slots * len(engine.scheduler.ranks)  # to refill every slot at once
        try:
            while True:
                while len(running) < capacity and (row := next(rows, None)):
                    if isinstance(task := _capture_error(self._create_task, row), BaseException):
                        self._write_record(row, build_error_record(row, task))
                        continue
                    running.update(dict.fromkeys(task.requests, (row, task)))
                    unfinished_counts[row.key] = len(task.requests)
                    engine.add(task.requests)
                if not running:
                    return None
                if isinstance(finished := _capture_error(engine.step), BaseException):
                    return finished, list({row.key: row for row, _ in running.values()}.values())
                for request in finished:
                    row, task = running.pop(request)
                    unfinished_counts[row.key] -= 1
                    if not unfinished_counts[row.key]:
                        del unfinished_counts[row.key]
                        if isinstance(record := _capture_error(task.answer), BaseException):
                            record = build_error_record(row, record)
                        self._write_record(row, record)
                self._on_step()
        finally:
            engine.cancel(list(running))

    def _require_working_engine(self) -> None:
        """Runs a minimal request. If that raises too, no row is the cause, and the rows must remain resumable."""
        [request] = self._engine.intake.samplings([0], SamplingOptions(max_tokens=1, seed=0))
        with self._engine.running([request]):
            while not request.done:
                self._engine.step()
