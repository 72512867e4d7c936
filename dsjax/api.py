"""`load`, and the object that it returns."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from dsjax.cache.size import PAGE_TOKENS
from dsjax.checkpoint.source import Source
from dsjax.checkpoint.tensors import Tensor
from dsjax.checkpoint.weights import Weights
from dsjax.errors import InputError, MeshError, parse_bytes, require_choice, require_count
from dsjax.model.build import abstract_model
from dsjax.model.checks import validate_kernels
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.ops.expert_cache import ExpertStats
from dsjax.progress import clocks_hidden, progress_bar
from dsjax.serve.capture import NAMES, capture
from dsjax.serve.compilation_cache import configure_compilation_cache
from dsjax.serve.engine import Engine
from dsjax.serve.fit import Fitted, device_memory, fit_cache, fit_default_mesh
from dsjax.serve.options import SamplingOptions
from dsjax.serve.prompts import encode_prompt, require_tokenizer
from dsjax.serve.requests import Completion, Reply, Request
from dsjax.serve.scheduler import Stats
from dsjax.serve.steps import require_model
from dsjax.sharding.layout import without_context_mesh
from dsjax.sharding.spec import MeshSpec, parse_mesh
from dsjax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


class LLM:
    """A loaded model, with its tokenizer and its engine."""

    def __init__(self, weights: Weights, source: Source, engine: Engine) -> None:
        self.source, self.engine, self._weights = source, engine, weights

    def __repr__(self) -> str:
        config, setup = self.model.config, self.model.setup
        kind = f"{config.model_type}, {config.layers} layers, {setup.dtype}"
        return f"LLM({kind}, {self.mesh}, max_context={self.max_context})"

    @property
    def model(self) -> Model:
        """The model that every method runs. Edits to it, and assignments to this attribute, apply to the next call."""
        return self._weights.model

    @model.setter
    def model(self, model: Model) -> None:
        require_model(model)
        self._weights.model = model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.engine.tokenizer

    @property
    def mesh(self) -> str:
        return str(self.model.setup.layout.spec)

    @property
    def max_context(self) -> int:
        """The most tokens in one request: its prompt and its new tokens."""
        return self.engine.size.max_context

    @property
    def stats(self) -> Stats:
        return copy.deepcopy(self.engine.stats)

    @property
    def expert_stats(self) -> ExpertStats | None:
        """The hits, misses and bytes read of `expert_cache`, if there is one."""
        return dataclasses.replace(self._weights.cache.stats) if self._weights.cache else None

    def generate(
        self, prompts: str | Sequence[Prompt], *, per_prompt: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> list[Completion]:
        """Continues one string, or each string or list of token ids in a list: `n` completions for each, in order.

        `options` are those of `SamplingOptions`. `per_prompt` has further options for each prompt.
        """
        prompts = _as_list(prompts)
        if per_prompt is None:
            settings = [SamplingOptions.of(self.model.config, options)] * len(prompts)
        elif isinstance(per_prompt, Sequence) and [isinstance(x, Mapping) for x in per_prompt] == [True] * len(prompts):
            settings = [SamplingOptions.of(self.model.config, options, own) for own in per_prompt]
        else:
            raise InputError(f"per_prompt must be a list of {len(prompts)} dicts, one for each prompt")
        requests = [r for pair in zip(prompts, settings, strict=True) for r in self.engine.intake.samplings(*pair)]
        self._finish(requests, "Generating")
        return [request.completion() for request in requests]

    def chat(self, messages: Sequence[Any], **options: Any) -> list[Reply]:
        """Replies to a conversation, or to each in a list of them: `n` replies for each, in order.

        Messages have OpenAI's form. The options are `generate`'s, and `tools`, `tool_choice`, `parallel_tool_calls`,
        `thinking` and `reasoning_effort`.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        requests = [
            r for one in (messages if several else [messages]) for r in self.engine.intake.replies(one, options)
        ]
        self._finish(requests, "Generating")
        return [cast(Reply, request.completion()) for request in requests]

    def chat_prompt(self, messages: Sequence[Any], **options: Any) -> str:
        """The text that `chat` would have the model continue."""
        return self.engine.intake.render(messages, options)[1].text

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields one completion's text as it is made. Closing the iterator cancels the request."""
        require_tokenizer(self.tokenizer, "stream text")
        request, *others = self.engine.intake.samplings(prompt, SamplingOptions.of(self.model.config, options))
        if others:
            raise InputError("stream gives one completion; use generate for n above 1")

        def pieces() -> Iterator[str]:
            self._synchronize_engine()
            with self.engine.running([request]):
                done = begun = False
                while not done:
                    if self.engine.runner.has_stale_values():  # the consumer may edit the model between pieces
                        self._synchronize_engine()
                    with clocks_hidden(begun):
                        self.engine.step()
                    done = request.done
                    if request.text and (piece := request.text.take()):
                        begun = True
                        yield piece
            request.require_no_failure()

        return pieces()

    def logits(self, prompt: Prompt) -> np.ndarray:
        """Float32 [tokens, vocabulary]: row t follows the first t + 1 tokens."""
        reading = self.engine.intake.reading(prompt, logits=True)
        self._finish([reading], "Computing logits")
        return reading.values

    def score(self, prompts: str | Sequence[Prompt]) -> list[np.ndarray]:
        """For each prompt, the log-probability of every token but the first, given those before it."""
        readings = [self.engine.intake.reading(prompt, logits=False) for prompt in _as_list(prompts)]
        self._finish(readings, "Scoring")
        return [reading.values[:-1] for reading in readings]

    @without_context_mesh()
    def capture(self, prompt: Prompt, names: str | Sequence[str] = NAMES) -> dict[str, Any]:
        """`dsjax.capture` for one prompt: NumPy arrays [tokens, ...], by name and then by layer."""
        tokens = encode_prompt(prompt, self.tokenizer, self.model.config.vocab, self.max_context)
        self._synchronize_engine()
        padding = min(-len(tokens) % PAGE_TOKENS, self.max_context - len(tokens))  # so that few lengths are compiled
        found = capture(self.model, np.array([tokens + [0] * padding]), np.array([len(tokens)]), names)
        return jax.tree.map(lambda x: np.asarray(x)[0, : len(tokens)], found)

    @without_context_mesh()
    def update_weights(self, weights: Model | str | os.PathLike[str]) -> None:
        """Swaps in a checkpoint's weights, or those of a model like `self.model`. Nothing is compiled again.

        Shapes and formats must stay the same. Shared prefixes are dropped, and requests that are under way go on
        from the tokens that they have.
        """
        source = self.source if isinstance(weights, Model) else Source.find(weights)
        change = self._weights.change_to(weights if isinstance(weights, Model) else source)
        with self.engine.changing_weights(self.model):
            change()
        self.source = source

    def warm_up(self) -> None:
        """Compiles every program now, instead of when it is first needed."""
        self._synchronize_engine()
        self.engine.warm_up()

    @without_context_mesh()
    def _synchronize_engine(self) -> None:
        """Passes any change of `self.model` to the engine, which then drops its cache."""
        if not self.engine.is_current(self.model):
            self._weights.shard_parameters()
            self.engine.use_model(self.model)

    def _finish(self, requests: Sequence[Request], description: str) -> None:
        self._synchronize_engine()
        with self.engine.running(requests), progress_bar(description, len(requests), unit=" requests") as bar:
            for request in requests:
                while not request.done:
                    bar.update(len(self.engine.step()))


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple | np.ndarray | jax.Array):
        raise InputError(f"prompts must be a string or a list, not {type(prompts).__name__}")
    if len(prompts) and isinstance(prompts[0], int | np.integer):
        raise InputError("prompts must be a list of prompts: put one list of token ids in a list of its own")
    return list(prompts)


@without_context_mesh()
def load(
    model: str | os.PathLike[str] = "demo",
    *,
    mesh: str | os.PathLike[str] | None = None,
    dtype: str = "bfloat16",
    cache_dtype: str | None = None,
    max_context: int | None = None,
    max_requests: int | None = None,
    cache_tokens: int | None = None,
    prefill_chunk: int | None = None,
    prefix_cache: bool = True,
    speculate: int = 0,
    expert_cache: int | str | None = None,
    lock_weights: bool = False,
    layers: int | None = None,
    kernels: str = "auto",
) -> LLM:
    """Loads a checkpoint from the Hub or a folder of safetensors or Orbax, or the embedded "demo".

    Args:
        mesh: Sizes such as "tp=2,ep=4", a preset's name, or a TOML file. By default, one that fits.
        dtype: "bfloat16", or "float32" for activations, products and cache. Weights stay as published.
        cache_dtype: "bfloat16", "float32" or "fp8". By default, `dtype`.
        max_context: The most tokens in one request. By default, the model's limit or what the cache holds.
        max_requests: The most requests that run at once on each rank. By default, 64 if they fit.
        cache_tokens: The tokens that each rank's cache holds. By default, what fits.
        prefill_chunk: The most prompt tokens in one step of one rank. By default 512 on a CPU, else up to 2,048.
        prefix_cache: Whether requests reuse the cache of earlier ones that began the same way.
        speculate: How many tokens the checkpoint's draft layers propose for each step. It changes no output.
        expert_cache: Leaves the routed experts on disk, and keeps this much of them in the host's memory: bytes, or a
            size such as "8GiB". For one device.
        lock_weights: Whether weights in the host's memory are locked there, so that the system cannot page them out.
        layers: Load only this many layers, to try things out. The output is then not the model's.
        kernels: "auto", or "xla" for the XLA implementation of every op.
    """
    options: dict[str, Any] = {
        "dtype": dtype,
        "cache_dtype": cache_dtype,
        "kernels": kernels,
        "prefill_chunk": prefill_chunk,
        "speculate": speculate,
    }
    require_choice("prefix_cache", prefix_cache, (True, False))
    require_choice("lock_weights", lock_weights, (True, False))
    capacity = None if expert_cache is None else parse_bytes("expert_cache", expert_cache)
    spec = parse_mesh(mesh) if mesh is not None else None if capacity is None else MeshSpec()
    source = Source.find(model)
    config = source.config() if layers is None else source.config().first(layers)
    limits = {"max_context": max_context, "max_requests": max_requests, "cache_tokens": cache_tokens}
    for name, limit in limits.items():
        if limit is not None:
            require_count(name, limit, most=config.max_positions if name == "max_context" else None)
    if max_context and cache_tokens and cache_tokens < max_context:
        raise InputError(f"cache_tokens={cache_tokens} cannot hold one request of max_context={max_context}")
    tokenizer = source.tokenizer()

    def fit(spec: MeshSpec, tensors: Sequence[Tensor] | None) -> Fitted:
        """With no `tensors`, the formats are those that the config implies."""
        network = abstract_model(config, Setup.of(spec, jax.devices(), **options))
        weights[spec] = Weights(network, source.settings() if tensors is None else tensors, capacity, lock=lock_weights)
        memory = device_memory(network.setup.layout.devices)
        shared = weights[spec].cache.nbytes if capacity and jax.default_backend() == "cpu" else 0  # type: ignore[union-attr]
        return Fitted(network, fit_cache(network, memory - shared, **limits))

    def choose(tensors: Sequence[Tensor] | None) -> Fitted:
        return fit(spec, tensors) if spec else fit_default_mesh(config, lambda spec: fit(spec, tensors))

    if spec:
        spec.require_valid(config, jax.device_count())
        if jax.process_count() > 1 and spec.devices < jax.device_count():
            raise MeshError(f"mesh {spec} must use all {jax.device_count()} devices of the {jax.process_count()} hosts")
    weights: dict[MeshSpec, Weights] = {}
    if source.repository:
        choose(None)  # refuses a model that is too large before its weights are downloaded
    network, size = choose(source.tensors(config))
    configure_compilation_cache()
    validate_kernels(network)
    weights[network.setup.layout.spec].load()
    return LLM(weights[network.setup.layout.spec], source, Engine(network, tokenizer, size, prefix_cache=prefix_cache))
