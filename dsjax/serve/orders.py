"""An order is one step as plain data: what the scheduler's plans come to, and what a runner on any host carries out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from dsjax.serve.options import SamplingOptions
from dsjax.serve.programs import NEWEST, Row
from dsjax.serve.requests import Request
from dsjax.serve.sampling import mask_bytes
from dsjax.serve.scheduler import Chunk, Copy, RankPlan


class Admission(NamedTuple):
    """A slot's new request. Slots are numbered across the ranks."""

    slot: int
    options: SamplingOptions
    key: tuple[int, int]
    limit: int
    prompt: Sequence[int]  # these two only if the options adjust logits
    generated: Sequence[int]
    guided: bool = False


class Order(NamedTuple):
    """Everything that the devices do in one step. Lists of lists are by rank."""

    admissions: list[Admission]
    page_entries: list[tuple[int, int, int]]  # slot, index in its table, page
    restores: list[list[Copy]]
    rows: list[list[Row]]
    saves: list[list[Copy]]
    targets: list[list[tuple[int, bool]]] | None = None  # as `run_scores` takes them
    logits: bool = False
    masks: Sequence[tuple[int, str]] = ()  # a slot, and in hexadecimal the bits of the tokens that it may not sample

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Order":
        def admission(slot: int, options: dict[str, Any], *rest: Any) -> Admission:
            options["logit_bias"] = {int(token): value for token, value in options["logit_bias"].items()}
            return Admission(slot, SamplingOptions(**options), *rest)

        return cls([admission(*each) for each in fields[0]], *fields[1:])


def order_for(plans: list[RankPlan], slots: int, vocab_size: int) -> Order:
    """`slots` is how many each rank has."""
    chunks = [chunk for plan in plans for chunk in plan.chunks]
    scoring = any(_scored(chunk) is not None for chunk in chunks)
    return Order(
        admissions=[_admission(cast(Request, s), i * slots) for i, plan in enumerate(plans) for s in plan.admitted],
        page_entries=[
            (i * slots + slot, at, page) for i, plan in enumerate(plans) for slot, at, page in plan.page_entries
        ],
        restores=[plan.restores for plan in plans],
        rows=[[row for chunk in plan.chunks for row in _rows(chunk)] for plan in plans],
        saves=[plan.saves for plan in plans],
        targets=[[row for c in plan.chunks for row in _scored_rows(c)] for plan in plans] if scoring else None,
        logits=any(cast(Request, chunk.sequence).wants_logits for chunk in chunks),
        masks=[
            (i * slots + c.slot, _mask(c, vocab_size))
            for i, plan in enumerate(plans)
            for c in plan.chunks
            if _masked(c)
        ],
    )


def _scored(chunk: Chunk) -> int | None:
    return cast(Request, chunk.sequence).wants_scores(chunk.start)


def _scored_rows(chunk: Chunk) -> list[tuple[int, bool]]:
    with_top = bool(_scored(chunk))
    return [(target, with_top) for target in _targets(chunk)]


def _masked(chunk: Chunk) -> bool:
    return bool(chunk.samples and cast(Request, chunk.sequence).guide)


def _mask(chunk: Chunk, vocab_size: int) -> str:
    """If the grammar raises, the mask bans every token, which ends that request alone."""
    request = cast(Request, chunk.sequence)
    assert request.guide
    try:
        return request.guide.banned(request.tokens[request.prompt_length :]).hex()
    except Exception as error:
        request.error = error
        return "ff" * mask_bytes(vocab_size)


def _admission(request: Request, first_slot: int) -> Admission:
    tokens, split = request.tokens if request.options.adjusts_logits else [], request.prompt_length
    return Admission(
        first_slot + request.slot,
        request.options,
        request.key,
        request.limit,
        tokens[:split],
        tokens[split:],
        bool(request.guide),
    )


def _rows(chunk: Chunk) -> list[Row]:
    sequence, last = chunk.sequence, chunk.end - max(1, chunk.samples)
    tokens = sequence.tokens[chunk.start : last + 1] or [NEWEST]
    tokens += [NEWEST - depth for depth in range(1, chunk.samples)]
    places = zip(range(chunk.start, chunk.end), tokens, _targets(chunk), strict=True)
    return [Row(token, at, chunk.slot, chunk.samples > 0 and at >= last, following) for at, token, following in places]


def _targets(chunk: Chunk) -> list[int]:
    following = chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1]
    return following + [0] * (chunk.end - chunk.start - len(following))
