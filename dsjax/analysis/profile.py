"""Where a step's time goes: JAX's profiler times each instruction, and the compiled program says whose it is."""

import itertools
import json
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from dsjax.analysis.hlo import Program

PARTS = (
    *("projections", "compressor", "indexer", "top-k", "attention", "mixing"),
    *("router", "experts", "collectives", "sampling", "host"),
)


class Span(NamedTuple):
    """One run of one instruction, in nanoseconds."""

    start: float
    end: float
    part: str
    name: str
    lane: str


def parts_of(compiled: Any) -> dict[str, str]:
    """By instruction. Whatever has no scope of its own, such as a norm or the head, counts as a projection.

    A CUDA graph's trace names a Triton kernel and not its instruction, so each kernel gets its most frequent part.
    """
    program, parts, kernel_parts = Program(compiled), {}, defaultdict(list)
    for step in program.writes():
        scopes = [scope for scope in re.findall(r"[\w-]+", step.scope) if scope in PARTS]
        parts[step.name] = "collectives" if program.is_collective(step) else scopes[-1] if scopes else "projections"
        if kernel := re.search(r"(\w+)/dsjax_triton_call", step.scope):
            kernel_parts[kernel[1]].append(parts[step.name])
    return parts | {kernel: statistics.mode(found) for kernel, found in kernel_parts.items()}


def profile(queue: Callable[[], Any], calls: int, compiled: Any, folder: Path) -> dict[str, float]:
    """Seconds for each call, by part, on the first device. `folder` gets a trace for XProf, and one for Perfetto."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        start = time.perf_counter()
        jax.block_until_ready([queue() for _ in range(calls)])
        seconds = time.perf_counter() - start
    newest = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    spans = list(_spans(jax.profiler.ProfileData.from_file(str(newest)), parts_of(compiled)))
    (folder / "parts.json").write_text(json.dumps(_as_chrome_trace(spans)))
    busy = share_time(spans)
    return {part: busy[part] / calls for part in PARTS} | {"host": max(0, seconds - busy.total()) / calls}


def _spans(data: Any, parts: Mapping[str, str]) -> Iterator[Span]:
    """An accelerator has a plane of its own. A CPU's instructions are among the host's events."""
    by_kernel = {re.sub(r"\W", "_", name): name for name in parts}
    planes = [p for p in data.planes if re.fullmatch(r"/device:\w+:0", p.name)] or list(data.planes)
    for line in (line for plane in planes for line in plane.lines):
        for event in line.events:
            stats = dict(event.stats)
            name = stats["hlo_op"] if stats.get("hlo_op") in parts else by_kernel.get(re.sub(r"\W", "_", event.name))
            if name and not stats.get("device_ordinal"):
                yield Span(event.start_ns, event.end_ns, parts[name], name, line.name)


def share_time(spans: Sequence[Span]) -> Counter[str]:
    """Seconds by part. Instructions that run at the same moment share it evenly, so that none is counted twice."""
    edges = sorted(edge for span in spans for edge in ((span.start, 1, span.part), (span.end, -1, span.part)))
    running, seconds = Counter[str](), Counter[str]()
    for (at, change, part), (until, _, _) in itertools.pairwise(edges):
        running[part] += change
        if until > at:
            seconds.update({each: 1e-9 * (until - at) * count / running.total() for each, count in (+running).items()})  # type: ignore[arg-type]
    return seconds


def _as_chrome_trace(spans: Sequence[Span]) -> dict[str, Any]:
    lanes = {lane: number for number, lane in enumerate(dict.fromkeys(span.lane for span in spans))}
    events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": lane}} for lane, n in lanes.items()]
    for s in spans:
        times = {"ts": s.start / 1e3, "dur": (s.end - s.start) / 1e3}
        events.append({"ph": "X", "name": s.part, "tid": lanes[s.lane], "args": {"instruction": s.name}, **times})
    return {"traceEvents": [event | {"pid": 1} for event in events]}
