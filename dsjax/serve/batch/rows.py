"""What a row asks for, and the row that answers it: in dsjax's own form, or in that of OpenAI's batches."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsjax.errors import ComputationError, InputError
from dsjax.serve import openai
from dsjax.serve.batch.reader import Row
from dsjax.serve.intake import Intake
from dsjax.serve.options import SamplingOptions
from dsjax.serve.requests import Completion, Reply, Sampling

_PROMPTS = ("prompt", "prompt_token_ids", "messages")


class Task(NamedTuple):
    requests: list[Sampling]
    answer: Callable[[], dict[str, Any]]  # once they are done


def task_of(row: Row, intake: Intake, defaults: Mapping[str, Any], model: str) -> Task:
    if row.problem:
        raise InputError(row.problem)
    if row.is_openai:
        return _openai_task(row, intake, defaults, model)
    fields = {name: value for name, value in row.fields.items() if name not in ("id", "metadata") and value is not None}
    prompts = {name: fields.pop(name) for name in _PROMPTS if name in fields}
    if len(prompts) != 1:
        raise InputError("a row needs either a prompt, prompt_token_ids or messages")
    if isinstance(prompts.get("prompt_token_ids"), str):
        raise InputError("prompt_token_ids must be a list of token ids")
    [prompt], options = prompts.values(), {**defaults, **fields}
    if "messages" in prompts:
        requests = intake.replies(prompt, options)
    else:
        requests = intake.samplings(prompt, SamplingOptions.of(intake.config, options))
    return Task(requests, lambda: _answer(row, [request.completion() for request in requests]))


def limit_task_context(task: Task, engine_max_context: int, batch_max_context: int) -> Task:
    """Fits a `task` that was created for `batch_max_context` to the engine. It fails if that changes its answer."""
    limited_requests = [request for request in task.requests if request.limit > engine_max_context]
    if not limited_requests:
        return task
    message = (
        f"the row exceeds this run's max_context={engine_max_context}, but this batch began with "
        f"max_context={batch_max_context}; delete this answer, and resume with more memory"
    )
    if limited_requests[0].prompt_length >= engine_max_context:
        raise InputError(message)
    for request in limited_requests:
        request.limit = engine_max_context

    def build_record() -> dict[str, Any]:
        if any(request.finish_reason == "length" for request in limited_requests):
            raise InputError(message)
        return task.answer()

    return Task(task.requests, build_record)


def _openai_task(row: Row, intake: Intake, defaults: Mapping[str, Any], model: str) -> Task:
    for name in row.fields.keys() - {"custom_id", "method", "url", "body", "id", "metadata"}:
        raise InputError(f"unknown field {name!r}; an OpenAI row has its options in its body")
    if not isinstance(body := row.fields.get("body"), dict):
        raise InputError("an OpenAI row needs a body")
    url = row.fields.get("url") or (openai.CHAT if "messages" in body else openai.COMPLETIONS)
    if url not in list(openai.CALLS):
        raise InputError(f"url {url!r} is not supported; use {' or '.join(openai.CALLS)}")
    if (prompts := len(openai.prompts_of(body))) > 1:
        raise InputError(f"a request may have one prompt, not {prompts}")
    if body.get("stream"):
        raise InputError(f"stream={body['stream']!r} is not supported")
    call = openai.CALLS[url](body, intake, defaults, model)

    def answer() -> dict[str, Any]:
        response = call.response() | {"id": f"{call.kinds[0]}-{row.key}"}
        return _openai(row, {"status_code": 200, "request_id": f"req_{row.key}", "body": response}, None)

    return Task(call.requests, answer)


def _answer(row: Row, completions: list[Completion]) -> dict[str, Any]:
    def sample(c: Completion) -> dict[str, Any]:
        asked = {
            "message": isinstance(c, Reply) and c.message,
            "logprobs": c.logprobs,
            "prompt_logprobs": c.prompt_logprobs,
        }
        own = {"text": c.text, "token_ids": c.token_ids, "finish_reason": c.finish_reason}
        return own | {name: value for name, value in asked.items() if value}

    samples = {"samples": [sample(completion) for completion in completions]} if len(completions) > 1 else {}
    return _own(row, **sample(completions[0]), prompt_tokens=len(completions[0].prompt_token_ids), **samples)


def build_error_record(row: Row, error: BaseException) -> dict[str, Any]:
    if isinstance(error, ComputationError) and error.__cause__:  # the engine caught it in this row's output processing
        error = error.__cause__
    is_expected = isinstance(error, InputError | ComputationError)
    message = f"line {row.line}: {'' if is_expected else f'{type(error).__name__}: '}{error}"
    if row.is_openai:
        return _openai(row, None, {"code": "invalid_request" if is_expected else "server_error", "message": message})
    return _own(row, error=message)


def _own(row: Row, **fields: Any) -> dict[str, Any]:
    return {"id": row.id, **fields, **_metadata(row)}


def _metadata(row: Row) -> dict[str, Any]:
    return {"metadata": row.fields["metadata"]} if "metadata" in row.fields else {}


def _openai(row: Row, response: dict[str, Any] | None, error: dict[str, str] | None) -> dict[str, Any]:
    return {"id": f"batch_req_{row.key}", "custom_id": row.id, "response": response, "error": error} | _metadata(row)
