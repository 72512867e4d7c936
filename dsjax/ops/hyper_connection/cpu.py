import functools
from typing import Any

from dsjax.ops import cpu
from dsjax.ops.formats import Weight
from dsjax.ops.hyper_connection import reference
from dsjax.ops.linear.cpu import multiply


def is_supported(streams: reference.Streams, gate: reference.Gate, *_: Any, **__: Any) -> bool:
    return cpu.supports_weight(Weight(gate.weight))


mix_streams = functools.partial(reference.mix_streams, multiply=multiply)
