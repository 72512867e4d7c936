import functools
from typing import Any

from dsjax.ops.attention import AttentionForm
from dsjax.ops.dispatch import CPU
from dsjax.ops.mla import reference


def is_supported(*_: Any, form: AttentionForm, **__: Any) -> bool:
    return form != "expanded"


compute_latent_attention = functools.partial(reference.compute_latent_attention, backend=CPU)
