"""`dsjax bench --ops` and `dsjax bench --tune`."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence

import jax

from dsjax.analysis.costs import Work
from dsjax.analysis.op_bench import record_work_calls, time_calls
from dsjax.analysis.tune import tune_block_sizes
from dsjax.cli.flags import writing
from dsjax.errors import InputError
from dsjax.model.transformer import Model
from dsjax.ops.gpu.config import get_tuned_table_path

_TUNING_SECONDS = 240  # a candidate that has started to compile is still measured after this

type Workloads = Mapping[str, tuple[Model, Sequence[Work]]]


def print_op_timings(workloads: Workloads, *, as_json: bool) -> None:
    records = []
    for name, (model, works) in workloads.items():
        if not as_json:
            print(f"\n{name}\nrequests  tokens    depth          us      XLA us roofline us  of roofline  op")
        for timing in time_calls(record_work_calls(model, works), model.setup.backend):
            records.append({"model": name, **dataclasses.asdict(timing)})
            if not as_json:
                step = f"{timing.requests:8}{timing.tokens:8}{timing.depth:9}"
                times = "".join(
                    f"{1e6 * x:12,.1f}" for x in (timing.seconds, timing.xla_seconds, timing.roofline_seconds)
                )
                print(f"{step}{times}{timing.roofline_seconds / timing.seconds:13.0%}  {timing.op}", flush=True)
    if as_json:
        print(json.dumps(records, indent=2))


def write_tuned_table(workloads: Workloads) -> None:
    """Writes the table after each entry, so that an interrupted run keeps what it has found."""
    start, backend = time.monotonic(), next(iter(workloads.values()))[0].setup.backend
    if not (gpu := backend.gpu):
        raise InputError(
            "--tune sweeps the block sizes of the GPU kernels, so it needs an NVIDIA GPU and --kernels auto"
        )
    path = get_tuned_table_path(jax.local_devices()[0].device_kind)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    calls = [call for model, works in workloads.values() for call in record_work_calls(model, works)]
    for entry in tune_block_sizes(calls, backend, _TUNING_SECONDS - (time.monotonic() - start)):
        if entry.seconds is None or entry.seconds_before is None:
            print(f"{entry.name:26}skipped, because the time limit was reached")
        else:
            print(
                f"{entry.name:26}{1e6 * entry.seconds_before:11,.1f} us ->{1e6 * entry.seconds:11,.1f} us", flush=True
            )
        gpu = gpu.replace_entries({entry.name: entry.sizes})
        with writing(path):
            path.with_suffix(".tmp").write_text(gpu.format_table(), encoding="utf-8")
            path.with_suffix(".tmp").replace(path)
    print(f"Wrote {path}, which dsjax now uses on this kind of GPU.")
