"""Draws plans and timings. It needs the `plot` extra."""

from collections.abc import Sequence
from typing import Any

from dsjax.analysis.bench import Timing
from dsjax.analysis.plan import MeshPlan
from dsjax.errors import needs_extra

with needs_extra("plot", "drawing"):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter


def plot_plan(rows: Sequence[MeshPlan], title: str = "") -> Any:
    """A figure of each mesh's memory, cache and speed."""
    figure = Figure(figsize=(12, 1.6 + 0.35 * len(rows)), layout="constrained")
    memory, cache, *speeds = figure.subplots(1, 4, sharey=True)
    names = [row.mesh + ("" if row.fits else " (does not fit)") for row in rows]
    weights = [row.weight_bytes for row in rows]
    memory.barh(names, weights, label="weights")
    memory.barh(names, [row.cache_bytes for row in rows], left=weights, label="the batch's cache")
    memory.set(title="Bytes on each device", ylim=(len(rows) - 0.4, -0.6))
    cache.barh(names, [row.cache_tokens for row in rows], color="C2")
    cache.set_title("Tokens of cache that fit")
    source = "measured" if rows[0].decode_measured else "estimate"
    for axes, kind in zip(speeds, ("decode", "prefill"), strict=True):
        axes.barh(names, [getattr(row, f"{kind}_{source}") if row.fits else 0 for row in rows], color="C4")
        axes.set_title(f"{kind.capitalize()} tokens/s ({source})")
    for axes in figure.axes:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title)
    return figure


def plot_depths(timings: Sequence[Timing], title: str = "") -> Any:
    """A figure of each workload's time against the depth, with a line for each form of attention."""
    works = list(dict.fromkeys((t.kind, t.requests, t.tokens) for t in timings))
    figure = Figure(figsize=(5 * len(works), 3.8), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), squeeze=False)[0], works, strict=True):
        for color, form in enumerate(dict.fromkeys(t.attention for t in timings)):
            own = [t for t in timings if (t.kind, t.requests, t.tokens, t.attention) == (*work, form)]
            if own:
                axes.plot([t.depth for t in own], [1e3 * t.seconds for t in own], f"C{color}.-", label=form)
        name = f"Decode, batch of {work[1]}" if work[0] == "decode" else f"Prefill of {work[2]} tokens"
        axes.set(title=name, xlabel="Tokens in the cache", ylabel="Milliseconds", ylim=(0, None))
        axes.legend()
    figure.suptitle(title)
    return figure
