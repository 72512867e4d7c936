"""Feeds a file's rows to the engine, and writes each answer as it is finished."""

import copy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from dsjax.errors import BatchError
from dsjax.serve.batch.executor import RowExecutor
from dsjax.serve.batch.output import Output
from dsjax.serve.batch.reader import InputFile, Row, digest
from dsjax.serve.batch.rows import Task, limit_task_context, task_of
from dsjax.serve.engine import Engine
from dsjax.serve.options import SamplingOptions


class Summary(NamedTuple):
    rows: int
    resumed: int  # that were there already
    errors: int
    tokens: int  # generated in this run
    seconds: float


class BatchJob:
    """Opening one checks both files, so that a mistake shows before a model is loaded."""

    def __init__(self, source: Path, target: Path) -> None:
        self._input = InputFile(source)
        if target.exists() and target.samefile(source):
            raise BatchError(f"{target} is the input; choose another file for the output")
        self._output, keys = Output(target), set(self._input.keys)
        if orphans := [line for key, line in self._output.initial_contents.line_numbers.items() if key not in keys]:
            self.close()
            raise BatchError(
                f"line {orphans[0]} of {target} answers a row that has changed in {source}, or is not there "
                f"({len(orphans):,} in all); delete such lines, or choose another file"
            )

    def close(self) -> None:
        self._output.close()

    def run(
        self, engine: Engine, model: str, identities: list[str], settings: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Summary:
        """`identities` name the weights, and `settings` whatever else decides the tokens. Rows override `options`."""
        output, resumed_keys = self._output, self._output.initial_contents.line_numbers
        # The default `max_context` follows free memory, so every run of a batch uses that of the first.
        intake = copy.copy(engine.intake)
        intake.max_context = output.initial_contents.max_context or engine.intake.max_context
        output.begin(identities, _compute_settings_digests(engine, settings, options), intake.max_context)
        seed = options.get("seed") or 0
        start, initial_token_count = time.monotonic(), engine.stats.generated_tokens

        def create_task(row: Row) -> Task:
            task = task_of(row, intake, {**options, "seed": int(digest([seed, row.id]), 16)}, model)
            return limit_task_context(task, engine.intake.max_context, intake.max_context)

        def write_record(row: Row, record: dict[str, Any]) -> None:
            output.write(row.key, record)
            bar.update()

        def on_step() -> None:
            self._input.require_unchanged()
            rate = (engine.stats.generated_tokens - initial_token_count) / (time.monotonic() - start)
            bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            bar.update(0)

        row_count = len(self._input.keys)
        with tqdm(total=row_count, initial=len(resumed_keys), unit=" rows", mininterval=1, smoothing=0.05) as bar:
            rows = (row for row in self._input.iterate_rows() if int(row.key, 16) not in resumed_keys)
            RowExecutor(engine, create_task, write_record, on_step).run_rows(rows)
        seconds, token_count = time.monotonic() - start, engine.stats.generated_tokens - initial_token_count
        contents = output.finish()
        self._input.require_unchanged(always_read=True)
        if len(contents.line_numbers) != row_count:
            raise BatchError(f"{output.path} has {len(contents.line_numbers):,} of {row_count:,} rows; run again")
        return Summary(len(contents.line_numbers), len(resumed_keys), len(contents.error_keys), token_count, seconds)


def _compute_settings_digests(engine: Engine, settings: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Returns the digest for new rows, and then those that earlier versions computed from fewer settings."""
    defaults = SamplingOptions.of(engine.config, options)
    # Only options that differ from their defaults count, so that adding an option changes no stored stamp.
    neutral = vars(SamplingOptions()) | {"seed": 0}
    values = vars(defaults) | {"seed": defaults.seed or 0}
    sampling = {name: value for name, value in values.items() if value != neutral[name]}
    # Chat rows also depend on the template, and on whether `max_tokens` is given.
    tokenizer_settings = engine.tokenizer.settings if engine.tokenizer else {}
    chat = sampling | {"max_tokens": options.get("max_tokens"), "template": tokenizer_settings.get("chat_template")}
    current = chat | {"eos_ids": engine.config.eos_ids, "tokenizer_settings": tokenizer_settings}
    return [digest([settings, fingerprint]) for fingerprint in (current, chat, sampling)]
