"""Converts between safetensors and Orbax, a piece at a time, so that it needs little memory and survives a kill."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from etils.epath import Path

from dsjax.checkpoint import orbax
from dsjax.checkpoint.files import INDEX, write_atomically, write_file
from dsjax.checkpoint.plan import match_tensors
from dsjax.checkpoint.recode import Recoding, recoded_settings, recodings
from dsjax.checkpoint.source import COMPANIONS, JOURNAL, Source
from dsjax.checkpoint.target import begin, held, record, require_free
from dsjax.checkpoint.tensors import Tensor
from dsjax.errors import CheckpointError, InputError, require_choice
from dsjax.model.build import abstract_model
from dsjax.model.layers import Setup
from dsjax.progress import progress_bar
from dsjax.sharding.layout import without_context_mesh
from dsjax.sharding.spec import MeshSpec

PIECE_BYTES = 1 << 30  # a safetensors file, and the work that the journal counts
_WRITERS = 8
_BUSY_PIECES = 3

Piece = list[Recoding]


@without_context_mesh()
def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    to: str = "orbax",
    dtype: str | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
) -> None:
    """Converts whatever `load` takes. If it is interrupted, the same call resumes it.

    Args:
        to: "orbax", or "safetensors" for the published layout.
        dtype: "bfloat16" widens FP8 and FP4 matrices. By default every tensor keeps its bits.
        quantize: "fp8" packs the matrices that releases pack, and "fp4" packs the routed experts further.
        overwrite: Whether a checkpoint that is already at `target` may be replaced.
    """
    require_choice("to", to, ("orbax", "safetensors"))
    require_choice("dtype", dtype, (None, "bfloat16"))
    require_choice("quantize", quantize, (None, "fp8", "fp4"))
    if not isinstance(target, str | os.PathLike):
        raise InputError(f"the target must be a folder's path, not {target!r}")
    if dtype and quantize:
        raise InputError("dtype widens and quantize packs, so only one of them can be given")
    origin, folder, form = Source.find(source), Path(target).expanduser(), dtype or quantize
    require_free(folder, origin, overwrite)
    config, settings = origin.config(), recoded_settings(origin.settings(), form)
    model = abstract_model(config, Setup.of(MeshSpec(), jax.local_devices(backend="cpu")))
    found, placements = match_tensors(model, origin.tensors(config))
    work = {r.targets[0].name: r for placement in placements for r in recodings(placement, found, form and settings)}  # type: ignore[arg-type]
    pieces = _cut(list(work.values()))
    job = {"source": origin.identities(config)[-1], "to": to, "form": form, "pieces": len(pieces)}

    try:
        with held(folder):
            done = begin(folder, origin, job, _bytes(*pieces), overwrite)
            _write_pieces(folder, job, pieces, done, config.moe.experts)
            for name in COMPANIONS:
                if (origin.folder / name).exists():
                    write_atomically(folder / name, (origin.folder / name).read_bytes())
            _commit(folder, to, pieces, _json(settings) if form else (origin.folder / "config.json").read_bytes())
            (folder / JOURNAL).unlink()
    except (OSError, ValueError) as error:  # TensorStore raises the second
        cause = getattr(error, "strerror", None) or str(error).partition(" [")[0]
        raise CheckpointError(f"cannot write to {folder}: {cause}; the same command resumes") from error


def _targets(*pieces: Piece) -> list[Tensor]:
    return [tensor for piece in pieces for recoding in piece for tensor in recoding.targets]


def _bytes(*pieces: Piece) -> int:
    return sum(tensor.nbytes for tensor in _targets(*pieces))


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _file_name(index: int, pieces: list[Piece]) -> str:
    return f"model-{index + 1:05}-of-{len(pieces):05}.safetensors"


def _cut(work: list[Recoding]) -> list[Piece]:
    pieces: list[Piece] = []
    room = 0
    for recoding in work:
        if room < (size := _bytes([recoding])):
            pieces.append([])
            room = PIECE_BYTES
        pieces[-1].append(recoding)
        room -= size
    return pieces


def _write_pieces(folder: Path, job: dict[str, Any], pieces: list[Piece], done: int, experts: int) -> None:
    bar = progress_bar("Converting", _bytes(*pieces), initial=_bytes(*pieces[:done]), unit="B", unit_scale=True)

    def blocks(recoding: Recoding) -> Iterator[Any]:
        for block in recoding.blocks():
            yield block
            bar.update(block[2].nbytes)

    def tasks(index: int) -> list[Callable[[], object]]:
        piece = pieces[index]
        if job["to"] == "safetensors":
            rows = (block[2] for recoding in piece for block in blocks(recoding))
            return [lambda: write_file(folder / _file_name(index, pieces), _targets(piece), rows)]
        writer = orbax.Writer(folder, _targets(piece), experts)
        return [functools.partial(writer.write, blocks(recoding)) for recoding in piece]

    pool, queued = ThreadPoolExecutor(_WRITERS), {}
    try:
        for index in range(done, len(pieces)):
            for ahead in range(index, min(index + _BUSY_PIECES, len(pieces))):
                if ahead not in queued:
                    queued[ahead] = [pool.submit(task) for task in tasks(ahead)]
            for future in queued.pop(index):
                future.result()
            record(folder, job, index + 1)
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()


def _commit(folder: Path, to: str, pieces: list[Piece], settings: bytes) -> None:
    write_atomically(folder / "config.json", settings)
    if to == "orbax":
        orbax.commit(folder, _targets(*pieces))
        return
    files = {tensor.name: _file_name(index, pieces) for index, piece in enumerate(pieces) for tensor in _targets(piece)}
    write_atomically(folder / INDEX, _json({"metadata": {"total_size": _bytes(*pieces)}, "weight_map": files}))
