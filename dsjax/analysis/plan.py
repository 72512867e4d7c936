"""Compares the meshes that a model can take on some hardware, without the weights or the hardware."""

import dataclasses
import gc
import os
from dataclasses import dataclass
from typing import Any

import jax

from dsjax.analysis.bench import Bench, measure_limits
from dsjax.analysis.costs import Work, step_costs, step_traffic
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.shapes import model_settings, shaped_model, trace_step
from dsjax.cache.size import MOST_PAGES, PAGE_TOKENS, pages_for
from dsjax.config import parse_config
from dsjax.errors import InputError, require_count
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.serve import fit
from dsjax.sharding.layout import without_context_mesh
from dsjax.sharding.spec import MeshSpec, Rules, parse_mesh, valid_meshes

USABLE = 0.95  # of a planned device's memory
_LATENCY = {False: 10e-6, True: 25e-6}  # seconds that a collective is assumed to take, by whether it leaves the host


@dataclass(frozen=True)
class MeshPlan:
    """Bytes are on each device, and rates are tokens a second over the whole mesh."""

    mesh: str
    fits: bool
    reason: str | None  # why not
    weight_bytes: int
    cache_bytes: int  # for the batch at its full context
    cache_tokens: int  # the most that fit, over all ranks
    ranks: int
    context: int
    collectives: int  # in a decode step
    sent_bytes: int
    decode_estimate: float
    prefill_estimate: float
    # From the compiler, for a step of a whole chunk:
    argument_bytes: int | None = None
    temp_bytes: int | None = None
    # From the attached devices:
    decode_measured: float | None = None
    prefill_measured: float | None = None


@without_context_mesh()
def plan(
    model: str | os.PathLike[str] = "demo",
    hardware: str | None = None,
    *,
    batch: int = 16,
    context: int | None = None,
    mesh: str | os.PathLike[str] | None = None,
    compile: bool = False,
    measure: bool = False,
    layers: int | None = None,
    **options: Any,
) -> list[MeshPlan]:
    """Every mesh that splits the model, or only `mesh`. Those that fit come first, the fastest to decode in front.

    Args:
        model: A preset, a config.json, or whatever `load` takes. No weights are read.
        hardware: A kind and a count, such as "h100:8". By default, the attached devices.
        batch: Requests that decode together, over the whole mesh.
        context: Tokens in each of them. By default 8,192, or the model's limit.
        compile: Adds the compiler's figures to the meshes that fit. For a GPU this needs the `cuda` extra.
        measure: Times them on the attached devices, with random weights.
        options: `load`'s `dtype`, `cache_dtype`, `prefill_chunk`, `kernels` and `speculate`, which adds only bytes.
    """
    settings = model_settings(model)
    config = parse_config(settings)
    context = min(8192, config.max_positions) if context is None else context
    require_count("batch", batch, most=1 << 20)
    require_count("context", context, least=2, most=config.max_positions)
    for name in options.keys() - {"dtype", "cache_dtype", "prefill_chunk", "kernels", "speculate"}:
        raise InputError(f"unknown option {name!r}")
    if measure and hardware:
        raise InputError("measuring uses the attached devices, so leave out the hardware")
    target = _attached() if hardware is None else Hardware.parse(str(hardware))
    specs = list(valid_meshes(config, target.count, Rules())) if mesh is None else [parse_mesh(mesh)]
    specs[0].require_valid(config, target.count, f"{target} has")

    def on(spec: MeshSpec, devices: Any) -> Model:
        return shaped_model(settings, Setup.of(spec, devices, **options), layers)

    rows = []
    for spec in specs:
        shaped, requests = on(spec, None if hardware else jax.devices()), -(-batch // spec.ranks)
        chunk = min(shaped.setup.prefill_chunk, context)
        works = Work(requests, 1, context - 1), Work(1, chunk, (context - chunk) // 2)
        row, busy = _estimate(shaped, target, batch, *works), min(batch, spec.ranks)
        if compile and row.fits:
            size = fit.cache_size(requests, requests * pages_for(context), context)
            placed = on(spec, target.devices) if hardware else shaped
            step = trace_step(placed, size, size.step_tokens(chunk, placed.setup.speculate))
            used: Any = step.lower().compile().memory_analysis()
            row = dataclasses.replace(
                row, argument_bytes=used.argument_size_in_bytes, temp_bytes=used.temp_size_in_bytes
            )
        if measure and row.fits:
            gc.collect()  # frees the last mesh's weights
            decode, prefill = (timing.seconds for timing in map(Bench(shaped, works).time, works))
            row = dataclasses.replace(row, decode_measured=batch / decode, prefill_measured=busy * chunk / prefill)
        rows.append(row)
    return sorted(
        rows, key=lambda r: (not r.fits, -(r.decode_measured or r.decode_estimate) if r.fits else r.weight_bytes)
    )


def _attached() -> Hardware:
    """Its links are taken to be as fast as its memory, which holds for a CPU's devices alone: measure instead."""
    devices, limits = jax.devices(), measure_limits(jax.local_devices()[0])
    memory, bandwidth = int(fit.device_memory(devices) / USABLE), limits.bandwidth
    return Hardware(devices[0].device_kind, len(devices), memory, *limits, bandwidth, len(devices), bandwidth)


def _estimate(model: Model, hardware: Hardware, batch: int, decode: Work, prefill: Work) -> MeshPlan:
    spec, memory, context = model.setup.layout.spec, int(USABLE * hardware.memory), decode.depth + 1
    size = fit.cache_size(decode.requests, decode.requests * pages_for(context), context)
    spare = fit.room_for_cache(model, memory) - (cache := fit.cache_bytes(model, size))
    pages = min(max(0, size.pages + spare // fit.page_bytes(model)), MOST_PAGES)
    traffic = step_traffic(model, decode).values()
    return MeshPlan(
        mesh=str(spec),
        fits=spare >= 0,
        reason=None if spare >= 0 else fit.shortage(model, memory, size),
        weight_bytes=fit.weight_bytes(model),
        cache_bytes=cache,
        cache_tokens=spec.ranks * pages * PAGE_TOKENS,
        ranks=spec.ranks,
        context=context,
        collectives=sum(each.collectives for each in traffic),
        sent_bytes=int(sum(each.bytes for each in traffic)),
        decode_estimate=batch / _seconds(model, hardware, decode),
        prefill_estimate=min(batch, spec.ranks) * prefill.tokens / _seconds(model, hardware, prefill),
    )


def _seconds(model: Model, hardware: Hardware, work: Work) -> float:
    """Each part runs at the memory's speed or the multipliers', whichever is slower, and nothing overlaps."""
    spec, costs = model.setup.layout.spec, step_costs(model, work).values()
    seconds = sum(max(cost.bytes / hardware.bandwidth, cost.flops / hardware.rate) for cost in costs)
    for axis, traffic in step_traffic(model, work).items():
        far = (spec.tp if axis == "tp" else spec.tp * spec.ep) > hardware.host
        seconds += traffic.collectives * _LATENCY[far] + traffic.bytes / (hardware.network if far else hardware.link)
    return seconds
