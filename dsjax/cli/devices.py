"""The commands that measure and check the attached devices."""

import dataclasses
import functools
import gc
import itertools
import json
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from dsjax.cli.flags import MODEL, SHAPES, numbers, picture, with_flags, writing
from dsjax.errors import ComputationError, InputError, require_choice


@with_flags(model=MODEL)
def check(
    model: dict[str, Any],
    text: Annotated[Path | None, typer.Option(help="Print the model's perplexity on this file instead.")] = None,
) -> None:
    """Compare every op, and a tiny model of each family, with the reference ops on these devices."""
    if text:
        _compare_perplexities(text, model)
        return
    if others := model.keys() - {"mesh", "kernels"}:
        raise InputError(f"--{min(others).replace('_', '-')} applies to a checkpoint's perplexity, which needs --text")
    from dsjax.analysis.check import FAMILIES, WIDTHS, check_family, check_preset_ops

    print(_devices())
    ops = (check_preset_ops(preset, kernels=model.get("kernels", "auto")) for preset in WIDTHS)
    failed = []
    for outcome in itertools.chain(*ops, *(check_family(preset, **model) for preset in FAMILIES)):
        verdict = "ok" if outcome.passed else "FAILED"
        print(f"{verdict:7}{outcome.name:62} error {outcome.error:.1e}, limit {outcome.limit:.0e}", flush=True)
        failed += [] if outcome.passed else [outcome.name]
    if failed:
        raise ComputationError(f'{len(failed)} checks failed, the first being {failed[0]}; try kernels="xla"')
    print("All checks passed.")


def _compare_perplexities(text: Path, model: dict[str, Any]) -> None:
    from dsjax.analysis.check import perplexity

    for kernels in [model["kernels"]] if "kernels" in model else ["auto", "xla"]:
        value, tokens = perplexity(text, **model | {"kernels": kernels})
        print(f"kernels={kernels}: perplexity {value:.4f} over {tokens:,} tokens", flush=True)


@with_flags(model=SHAPES)
def bench(
    model: dict[str, Any],
    batch: Annotated[str | None, typer.Option(help="Requests to decode on each rank, such as 1,64, or 0.")] = None,
    depth: Annotated[str | None, typer.Option(help="Tokens that each request has already, such as 0,8K.")] = None,
    prefill: Annotated[str | None, typer.Option(help="Lengths of a prompt to time, or 0 for none.")] = None,
    attention: Annotated[str, typer.Option(help="Forms to compare: auto,gathered,masked,expanded,dense.")] = "auto",
    profile: Annotated[bool, typer.Option("--profile", help="Print the time by part, and write traces.")] = False,
    traces: Annotated[Path, typer.Option(help="The folder for --profile's traces.")] = Path("dsjax-traces"),
    plot: Annotated[
        Path | None, typer.Option(callback=picture, help="Draw time against depth to this PNG, SVG or PDF file.")
    ] = None,
    ops: Annotated[bool, typer.Option("--ops", help="Time each op beside XLA's and its roofline instead.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Sweep this GPU's block sizes, and save the best.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list in JSON.")] = False,
) -> None:
    """Time prefill and decode on random weights, against the measured limits of these devices.

    Without --model, it times the demo's shapes on a CPU, and v4-flash-8 and glm-5.2-4 on an accelerator.
    """
    given = numbers("batch", batch), numbers("depth", depth), numbers("prefill", prefill)
    import jax

    from dsjax.analysis.bench import Bench, default_models, default_works, measure_limits
    from dsjax.analysis.shapes import attached_model, build_op_model
    from dsjax.ops.attention import AttentionForm

    forms: list[Any] = attention.replace(" ", "").split(",")
    for form in forms:
        require_choice("--attention", form, get_args(AttentionForm))
    names = [model.pop("model")] if "model" in model else default_models()
    if (profile and forms != ["auto"]) or (plot and len(names) > 1):
        raise InputError("--profile is for the default --attention, and --plot is for one --model")
    if ops or tune:
        if profile or plot or forms != ["auto"] or (tune and as_json):
            raise InputError("--ops and --tune take no --profile, --plot or --attention, and --tune takes no --json")
        from dsjax.analysis.tune import TUNED_WORKS
        from dsjax.cli.ops import print_op_timings, write_tuned_table

        fixed_works = TUNED_WORKS if tune and not any(given) else None
        workloads = {
            name: (build_op_model(name, **model), fixed_works or default_works(name, *given)) for name in names
        }
        write_tuned_table(workloads) if tune else print_op_timings(workloads, as_json=as_json)
        return
    if plot:
        from dsjax.analysis.plots import plot_depths
    say, rows, timings = (lambda *_, **__: None) if as_json else functools.partial(print, flush=True), [], []
    for name in names:
        works = default_works(name, *given)
        chunk: dict[str, Any] = {"prefill_chunk": min(8192, max(work.tokens for work in works))}
        gc.collect()  # frees the last model's weights
        runs = Bench(attached_model(name, **({} if jax.default_backend() == "cpu" else chunk) | model), works)
        limits = measure_limits(jax.local_devices()[0])
        say(f"\n{name} on {runs.layout.spec}. {_devices()}")
        say(f"One device streams {limits.bandwidth / 1e9:,.0f} GB/s, and multiplies {limits.rate / 1e12:,.2f} TFLOP/s")
        say("         requests  tokens    depth         ms   tokens/s  live GB  bandwidth  rate  attention")
        for work, t in ((each, timing) for each in works for timing in runs.compare(each, forms)):
            timings.append(t)
            rows.append({"model": name, "mesh": str(runs.layout.spec), **dataclasses.asdict(t), **limits._asdict()})
            times = f"{1e3 * t.seconds:11,.2f}{t.tokens_per_second:11,.1f}{t.live_bytes / 1e9:9.3f}"
            shares = f"{t.bandwidth_share:11.0%}{t.rate_share:6.0%}"
            say(f"{t.kind:8}{t.requests:9}{t.tokens:8}{t.depth:9}{times}{shares}  {t.attention}")
            if profile:
                folder, costs = (
                    traces / f"{Path(name).stem}-{t.kind}-{t.requests}x{t.tokens}-at-{t.depth}",
                    runs.costs(work),
                )
                with writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                parts = {
                    part: {"seconds": seconds, "bytes": costs[part].bytes if part in costs else 0}
                    for part, seconds in runs.profile(work, t.seconds, folder).items()
                }
                rows[-1] |= {"parts": parts, "trace": str(folder)}
                say(_parts(parts, t.seconds), f"    Traces: {folder}", sep="\n")
        del runs
    if as_json:
        print(json.dumps(rows, indent=2))
    if plot:
        with writing(plot):
            plot_depths(timings, f"{names[0]}, {_devices()}").savefig(plot)


def _parts(parts: dict[str, dict[str, float]], step: float) -> str:
    def line(name: str, seconds: float, size: float) -> str:
        moved = f"{size / 1e6:12,.1f} MB{size / seconds / 1e9:9,.1f} GB/s" if size and seconds else ""
        return f"    {name:13}{1e3 * seconds:10,.2f} ms{seconds / step:6.0%}{moved}"

    totals = (sum(part[column] for part in parts.values()) for column in ("seconds", "bytes"))
    return "\n".join([*(line(name, *part.values()) for name, part in parts.items()), line("all", *totals)])


def _devices() -> str:
    import jax

    return f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"
