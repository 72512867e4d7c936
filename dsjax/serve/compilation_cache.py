"""Configures JAX's persistent compilation cache."""

import secrets
from contextlib import suppress

import jax
import platformdirs
from etils.epath import Path
from jax._src import compilation_cache  # JAX has no public way to replace a cache entry
from jax._src.lru_cache import LRUCache

from dsjax.serve.hosts import all_reduce_min, broadcast_object


class _OverwritingCache(LRUCache):
    """JAX recompiles a program whose entry is unreadable, but its own `put` then keeps the damaged file."""

    def put(self, key: str, value: bytes) -> None:
        (self.path / f"{key}-cache").unlink(missing_ok=True)
        super().put(key, value)


def configure_compilation_cache() -> None:
    """Sets the default directory if JAX has none, and disables the cache unless all hosts share that directory.

    Only host 0 writes entries. With a directory on each host, it alone would skip compilation on the next start,
    and the other hosts would wait indefinitely for its shard of XLA's GPU autotuning results.
    """
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("dsjax") / "xla"))
    if jax.process_count() > 1 and not _is_cache_shared():
        jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.LRUCache = _OverwritingCache  # type: ignore[misc]
    compilation_cache.reset_cache()


def _is_cache_shared() -> bool:
    """Returns whether every host has the cache enabled, and sees a file that host 0 creates in its directory."""
    directory = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    is_enabled = bool(directory and jax.config.jax_enable_compilation_cache)  # type: ignore[attr-defined]
    marker_name = f"dsjax-marker-{secrets.token_hex(8)}"  # only host 0 creates its own
    own_marker = Path(directory) / marker_name
    if is_enabled and jax.process_index() == 0:
        with suppress(OSError):  # a read-only directory counts as not shared
            own_marker.parent.mkdir(parents=True, exist_ok=True)
            own_marker.touch()
    try:
        leader_marker = Path(directory) / broadcast_object(marker_name)
        return bool(all_reduce_min(is_enabled and leader_marker.exists()))
    finally:
        with suppress(OSError):
            own_marker.unlink()
