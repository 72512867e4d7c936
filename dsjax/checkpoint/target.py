"""The folder that a conversion writes to: what may be replaced there, its lock, and its journal.

It is written in place, since a bucket cannot rename a folder. The journal says which pieces are on the disk, and
nothing loads while it is there.
"""

import fcntl
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etils.epath import Path

from dsjax.checkpoint import orbax
from dsjax.checkpoint.files import INDEX, is_local, read_json, write_atomically
from dsjax.checkpoint.source import COMPANIONS, JOURNAL, Source
from dsjax.errors import CheckpointError


def require_free(folder: Path, origin: Source, overwrite: bool) -> None:
    # A subdirectory of the source is part of its checkpoint only if it is a Zarr array.
    entries = [entry for entry in origin.folder.iterdir() if not entry.is_dir() or (entry / "zarr.json").exists()]
    here, *sources = (Path(os.path.realpath(path)) for path in (folder, origin.folder, *entries))
    if contained_path := next((path for path in sources if path.is_relative_to(here)), None):
        raise CheckpointError(f"{folder} holds the source ({contained_path}); convert to another directory")
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, not a folder")
    names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if JOURNAL in names or not names - {f"{JOURNAL}.partial"}:
        return
    if "config.json" not in names or not any(
        name in (orbax.TREE, orbax.DETAILS) or name.endswith(".safetensors") for name in names
    ):
        raise CheckpointError(f"{folder} holds files that are not a checkpoint; convert to an empty or a new folder")
    if not overwrite:
        raise CheckpointError(f"{folder} already holds a whole checkpoint; --overwrite replaces it")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keeps a second conversion out of a local folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if not is_local(folder):
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    except BlockingIOError:
        raise CheckpointError(f"another conversion is writing to {folder}") from None
    finally:
        os.close(descriptor)


def _checkpoint_entries(folder: Path) -> list[Path]:
    """What belongs to a checkpoint in this folder, its commit marks first. Users' other files are left alone."""
    marks = (orbax.TREE, INDEX, "config.json")

    def belongs(entry: Path) -> bool:
        name = entry.name.removesuffix(".partial")
        if entry.is_dir():
            return (
                bool(re.match(r"(model|layers|mtp|embed|(lm_|hc_)?head|norm)[._]", name))
                and (entry / "zarr.json").exists()
            )
        named = {*marks, *COMPANIONS, orbax.DETAILS, "commit_success.txt"} - {"LICENSE"}
        return name in named or bool(re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name))

    return sorted(filter(belongs, folder.iterdir()), key=lambda entry: entry.name not in marks)


def begin(folder: Path, origin: Source, job: dict[str, Any], needed: int, overwrite: bool) -> int:
    """Returns how many pieces an earlier run has left. Nothing is removed until the new checkpoint is known to fit."""
    journal = read_json(folder / JOURNAL) if (folder / JOURNAL).exists() else None
    resumes = journal is not None and journal.get("job") == job
    if journal is not None and journal.get("job") and not resumes and not overwrite:
        raise CheckpointError(
            f"{folder} holds an unfinished conversion of another source or with other options; --overwrite replaces it"
        )
    require_free(folder, origin, overwrite)  # another conversion may have finished since the first look
    done, old = journal["done"] if journal and resumes else 0, [] if resumes else _checkpoint_entries(folder)
    if is_local(folder):
        files = (file for entry in _checkpoint_entries(folder) for file in (entry, *pathlib.Path(entry).rglob("*")))
        free = shutil.disk_usage(folder).free + sum(os.lstat(file).st_size for file in files)
        if needed > free:
            raise CheckpointError(
                f"the checkpoint needs {needed / 1e9:,.2f} GB, but {folder} has room for {free / 1e9:,.2f} GB"
            )
    if not resumes:
        record(folder, None, 0)
        for entry in old:
            _remove(entry)
        record(folder, job, 0)
    return done


def record(folder: Path, job: dict[str, Any] | None, done: int) -> None:
    write_atomically(folder / JOURNAL, json.dumps({"job": job, "done": done}).encode())


def _remove(entry: Path) -> None:
    """An array's chunks go before the file that marks it as an array, so that a kill leaves it recognisable."""
    if not entry.is_dir():
        entry.unlink()
        return
    (entry / "c").rmtree(missing_ok=True)
    entry.rmtree()
