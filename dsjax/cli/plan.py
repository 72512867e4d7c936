"""The command that compares meshes."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dsjax
from dsjax.cli.flags import MODEL, SHAPES, numbers, picture, with_flags, writing
from dsjax.errors import CapacityError, InputError

if TYPE_CHECKING:
    from dsjax.analysis.plan import MeshPlan

_COLUMNS = {
    "weight_bytes": ("", "weights"),
    "cache_bytes": ("batch's", "cache"),
    "cache_tokens": ("tokens", "that fit"),
    "collectives": ("collectives", "in a step"),
    "sent_bytes": ("sent in", "a step"),
    "decode_estimate": ("decode", "estimate"),
    "prefill_estimate": ("prefill", "estimate"),
    "argument_bytes": ("compiled", "arguments"),
    "temp_bytes": ("compiled", "temporaries"),
    "decode_measured": ("decode", "measured"),
    "prefill_measured": ("prefill", "measured"),
}


@with_flags(model=SHAPES | {"speculate": MODEL["speculate"]})
def plan(
    model: dict[str, Any],
    hardware: Annotated[str | None, typer.Option(help="Such as h100:8. By default, the attached devices.")] = None,
    batch: Annotated[int, typer.Option(help="Requests that decode together, over the whole mesh.")] = 16,
    context: Annotated[str | None, typer.Option(help="Tokens in each request (8K by default).")] = None,
    compiled: Annotated[bool, typer.Option("--compile", help="Add the compiler's figures.")] = False,
    measure: Annotated[bool, typer.Option("--measure", help="Time the meshes on the attached devices.")] = False,
    plot: Annotated[
        Path | None, typer.Option(callback=picture, help="Draw the comparison to this PNG, SVG or PDF file.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the first mesh to this new TOML file, for --mesh.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list in JSON.")] = False,
) -> None:
    """List the meshes that a model can take, best first. It needs no weights, and no such hardware."""
    from dsjax.sharding.spec import parse_mesh

    if len(lengths := numbers("context", context, 2) or []) > 1:
        raise InputError("--context takes one length")
    if save and save.exists():
        raise InputError(f"{save} exists; choose a new file for --save")
    if plot:
        from dsjax.analysis.plots import plot_plan
    tokens = lengths[0] if lengths else None
    rows = dsjax.plan(hardware=hardware, batch=batch, context=tokens, compile=compiled, measure=measure, **model)
    work = f"{batch} requests of {rows[0].context:,} tokens"
    title = f"{model.get('model', 'demo')} on {hardware or 'the attached devices'}, {work}"
    print(json.dumps(list(map(dataclasses.asdict, rows)), indent=2) if as_json else f"{title}\n\n{_table(rows)}")
    if save:
        if not rows[0].fits:
            raise CapacityError(f"no mesh fits, so {save} was not written")
        with writing(save):
            save.write_text(parse_mesh(model.get("mesh", rows[0].mesh)).as_toml())
    if plot:
        with writing(plot):
            plot_plan(rows, title).savefig(plot)


def _table(rows: "list[MeshPlan]") -> str:
    from tqdm import tqdm

    def cell(name: str, row: "MeshPlan") -> str:
        value = getattr(row, name) or 0
        return tqdm.format_sizeof(value, "B") if name.endswith("bytes") else f"{value:,.0f}"

    shown = [name for name in _COLUMNS if getattr(rows[0], name) is not None]
    columns = [[*_COLUMNS[name], *(cell(name, row) for row in rows)] for name in shown]
    cells = map("".join, zip(*([text.rjust(max(map(len, c)) + 2) for text in c] for c in columns), strict=True))
    reasons = [None, None, *(row.reason and f"  does not fit: {row.reason}" for row in rows)]
    meshes = ["", "mesh", *(row.mesh for row in rows)]
    lines = [f"{mesh:17}{reason or text}" for mesh, reason, text in zip(meshes, reasons, cells, strict=True)]
    legend = (
        "Bytes are on each device. Speeds are tokens a second in all; an estimate is a roofline, not a measurement."
    )
    hint = [] if rows[0].fits else ["With --expert-cache, generate, batch and serve leave the routed experts on disk."]
    return "\n".join([*lines, "", legend, *hint])
