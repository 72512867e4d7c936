"""The tensors of the draft layers that a model does not load, so that they are checked like all others."""

from collections.abc import Iterator

from dsjax.checkpoint.layout import Placement, placements
from dsjax.config import V4Config
from dsjax.model.drafters import make_drafter
from dsjax.model.layers import Matrix
from dsjax.model.transformer import Model


def unloaded_placements(model: Model, stage: int) -> Iterator[Placement]:
    """Everything else that a draft layer may hold."""
    config, prefix = model.config, f"drafter.stages.{stage}."
    if not (model.drafter and stage < len(model.drafter.stages)):
        stages = make_drafter(config, model.setup).stages
        yield from placements(stages[min(stage, len(stages) - 1)], config, prefix)
    if isinstance(config, V4Config):  # every draft is verified, so how sure DSpark is of it changes nothing
        unused = {"confidence_head.proj": (1, config.hidden + config.dspark.rank)} if config.dspark else {}
    else:  # copies of the main model's
        unused = dict.fromkeys(("embed_tokens", "shared_head.head"), (config.vocab, config.hidden))
    for name, shape in unused.items():
        yield from placements(Matrix(shape), config, f"{prefix}{name}.")
