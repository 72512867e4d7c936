"""The `dsjax` command. JAX is imported inside the commands, so that help and mistakes in flags come at once."""

import dataclasses
import json
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import typer

import dsjax
from dsjax.cli import devices, plan
from dsjax.cli.flags import HOSTS, MODEL, SAMPLING, with_flags
from dsjax.errors import BatchError, needs_extra

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Inference for DeepSeek-V4 and GLM-DSA in JAX."""
    from tqdm import tqdm

    # The default lock is a named semaphore, which Python reports as leaked after SIGTERM or `os._exit`.
    tqdm.set_lock(threading.RLock())


@app.command()
@with_flags(model=MODEL, sampling=SAMPLING)
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: dict[str, Any],
    sampling: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print each completion as a line of JSON.")] = False,
) -> None:
    """Print a prompt's continuation as it is generated."""
    _check(model, sampling)
    llm = dsjax.load(**model)
    if as_json or sampling.keys() & {"logprobs", "prompt_logprobs"}:
        for completion in llm.generate(prompt, **sampling):
            print(json.dumps(dataclasses.asdict(completion), ensure_ascii=False))
    elif sampling.get("n", 1) > 1:
        print("\n\n".join(completion.text for completion in llm.generate(prompt, **sampling)))
    else:
        for piece in llm.stream(prompt, **sampling):
            print(piece, end="", flush=True)
        print()
    _report(llm)


@app.command()
@with_flags(model=MODEL, sampling=SAMPLING, hosts=HOSTS)
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, a prompt in each.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines, an answer in each.")],
    model: dict[str, Any],
    sampling: dict[str, Any],
    hosts: dict[str, Any],
) -> None:
    """Generate for every row of a file. Run the same command again to resume."""
    from dsjax.serve import hosts as cluster
    from dsjax.serve.batch.run import BatchJob

    cluster.initialize_distributed(**hosts)
    with cluster.abort_on_error(), ExitStack() as stack:
        _check(model, sampling)
        # The first host alone touches the files. It opens them first, so that a mistake shows before the long load.
        job: Any = cluster.run_on_leader(lambda: stack.enter_context(closing(BatchJob(source, target))))
        llm, digests = _load_on_every_host(model)
        name = model.get("model", "demo")
        settings = {
            "dtypes": [str(llm.model.setup.dtype), str(llm.model.setup.cache_dtype)],
            "layers": llm.model.config.layers,
            "limits": [model.get("max_context"), model.get("cache_tokens")],
        }

        def run_job() -> Any:
            # New rows get the digest of all bytes. Rows from earlier versions have one of a sample.
            exact = cluster.run_with_keepalives(lambda: llm.source.identities(llm.model.config, read_all_bytes=True))
            return job.run(llm.engine, name, [exact[0], *digests], settings, sampling)

        summary = cluster.run_on_leader(run_job, llm.engine.runner)
    if summary:
        print(
            f"{target} has all {summary.rows:,} rows, {summary.errors:,} of them errors. This run wrote "
            f"{summary.rows - summary.resumed:,}: {summary.tokens:,} tokens in {summary.seconds:,.0f} s.",
            file=sys.stderr,
        )
        _report(llm)
        if 0 < summary.rows == summary.errors:
            raise BatchError(f"every row failed; see the error field of each row in {target}")


@app.command()
@with_flags(model=MODEL, hosts=HOSTS)
def serve(
    model: dict[str, Any],
    hosts: dict[str, Any],
    host: Annotated[str, typer.Option(help="The address to listen on. All but loopback need a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(help="A key that clients may send. Repeatable. Or DSJAX_API_KEY, one per line.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model. By default, --model.")] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Completions that may wait for a slot.")] = 1024,
) -> None:
    """Answer OpenAI's chat and completion requests over HTTP."""
    from dsjax.serve import hosts as cluster

    with needs_extra("serve", "the server"):
        from dsjax.serve.http.access import create_listener, read_api_keys
        from dsjax.serve.http.app import Server

    api_keys = read_api_keys(api_key)
    cluster.initialize_distributed(**hosts)
    with cluster.abort_on_error():
        listener: Any = cluster.run_on_leader(lambda: create_listener(host, port, api_keys))
        llm, _ = _load_on_every_host(model)
        llm.warm_up()
        name = name or model.get("model", "demo")
        cluster.run_on_leader(lambda: Server(llm.engine, name, api_keys, max_queue).run(listener), llm.engine.runner)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A Hub id, a folder, or demo.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="A new or empty folder.")],
    to: Annotated[str, typer.Option(help="orbax, or safetensors for the published layout.")] = "orbax",
    dtype: Annotated[str | None, typer.Option(help="bfloat16 widens FP8 and FP4. By default, bits are kept.")] = None,
    quantize: Annotated[str | None, typer.Option(help="fp8, or fp4 to pack the routed experts further.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is at DST.")] = False,
) -> None:
    """Convert a checkpoint to Orbax or to safetensors. Run the same command again to resume."""
    dsjax.convert(source, target, to=to, dtype=dtype, quantize=quantize, overwrite=overwrite)


app.command()(plan.plan)
app.command()(devices.bench)
app.command()(devices.check)


def _load_on_every_host(model: dict[str, Any]) -> "tuple[dsjax.LLM, list[str]]":
    """Also gives the checkpoint's digests without and with its draft layers, which change no output."""
    from dsjax.serve.hosts import require_same_on_all_hosts

    require_same_on_all_hosts("options", {name: value for name, value in model.items() if name != "model"})
    llm = dsjax.load(**model)
    digests = llm.source.identities(llm.model.config)
    require_same_on_all_hosts("checkpoints", digests)
    return llm, digests


def _report(llm: "dsjax.LLM") -> None:
    if acceptance := llm.stats.acceptance:
        print(f"Drafts accepted, by position: {', '.join(f'{share:.0%}' for share in acceptance)}.", file=sys.stderr)
    if experts := llm.expert_stats:
        print(f"Expert cache: {experts.hit_rate:.1%} hits, {experts.bytes_read / 1e9:,.3f} GB read.", file=sys.stderr)


def _check(model: dict[str, Any], sampling: dict[str, Any]) -> None:
    """Refuses bad sampling options before the weights are loaded."""
    from dsjax.checkpoint.source import Source
    from dsjax.serve.options import SamplingOptions

    SamplingOptions.of(Source.find(model.get("model", "demo")).config(), sampling)


def main() -> None:
    try:
        app(prog_name="dsjax")
    except dsjax.DsjaxError as error:
        sys.exit(f"dsjax: {error}")
