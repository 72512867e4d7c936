"""Chat prompts: DeepSeek's own encoder for V4, and the checkpoint's Jinja template for the others."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from dsjax.config import Config, V4Config
from dsjax.errors import CheckpointError, InputError
from dsjax.text.conversation import Conversation, Json
from dsjax.text.markup import END_THINK, GLM, THINK, Markup, dsml
from dsjax.text.reply import ReplyForm
from dsjax.text.tokenizer import Tokenizer, require_unicode

_DSML = dsml("tool_calls")


class Prompt(NamedTuple):
    text: str
    encode: Callable[[], list[int]]  # only the template's own markers become control tokens, never a message's
    form: ReplyForm


class ChatFormat:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer

    def render(self, chat: Conversation, schema: Any = None) -> Prompt:
        """V4 is told the `schema` that its answer must follow. Other models' templates have no place for it."""
        require_unicode(json.dumps([chat.messages, chat.tools, schema], ensure_ascii=False))
        guard = secrets.token_hex(12)
        if isinstance(self._config, V4Config) and any(token in _DSML.opener for token in self._tokenizer.controls):
            markup: Markup | None = _DSML
            text, encode = self._by_recipe(chat, schema, preview=self._config.dspark is None)
        else:
            source = self._tokenizer.settings.get("chat_template")
            if isinstance(source, list):  # several, by name
                named = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
                source = (chat.tools and named.get("tool_use")) or named.get("default")
            if not isinstance(source, str):
                raise InputError("the checkpoint has no chat template; put one beside it as chat_template.jinja")
            blocks = [name for name in ("function_calls", "tool_calls") if "DSML" in source and name in source]
            markup = GLM if "<arg_key>" in source else dsml(blocks[0]) if blocks else None
            _require_honoured(source, chat, markup)
            text, encode = self._by_template(source, chat, guard)
        thinking = text.rstrip().endswith(THINK)
        if thinking and chat.thinking is False:
            raise InputError("this model's chat template always thinks, so thinking cannot be turned off")
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in chat.tools}
        opens = bool(chat.thinking) and not thinking and not text.rstrip().endswith(END_THINK)
        form = ReplyForm(thinking, markup if chat.tools else None, schemas, chat.parallel, opens)
        return Prompt(text.replace(guard, ""), encode, form)

    @functools.cached_property
    def _encoding(self) -> Any:
        import deepseek_recipe as recipe

        return recipe.DeepseekV4Encoding().with_tokenizer(recipe.Tokenizer.from_str(self._tokenizer.backend.to_str()))

    def _by_recipe(self, chat: Conversation, schema: Any, *, preview: bool) -> tuple[str, Callable[[], list[int]]]:
        import deepseek_recipe as recipe

        def spelled(message: Json) -> Json:
            if message["role"] == "developer":
                raise InputError("DeepSeek's encoder for V4 has no role developer; use system or user")
            calls = [
                c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
                for c in message.get("tool_calls", [])
            ]
            return _with_parts(message) | ({"tool_calls": calls} if calls else {})

        # The encoder has the final releases' efforts. The previews had only that of "high", and called it "max".
        effort = ("high" if chat.effort == "max" else "low") if preview else chat.effort
        body = {
            "model": "DeepSeek-V4-Pro",
            "messages": list(map(spelled, chat.messages)),
            "reasoning_effort": "none" if chat.thinking is False else effort,
            "tools": chat.tools or None,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        }
        try:
            # As JSON text, since the conversion from Python objects overflows on integers of more than 64 bits.
            request = recipe.ChatCompletionRequest(json.dumps({name: value for name, value in body.items() if value}))
            conversation = request.convert(recipe.ConversionOptions()).conversation
        except (ValueError, recipe.ConversionError) as error:
            raise InputError(f"DeepSeek's encoder refused the conversation: {error}") from None
        return self._encoding.render_conversation(conversation).prompt, lambda: self._encoding.encode(conversation)

    def _by_template(self, source: str, chat: Conversation, guard: str) -> tuple[str, Callable[[], list[int]]]:
        """A control token that a message spells is broken by a `guard`, which comes out again after the split."""
        tokenizer = self._tokenizer

        def guarded(value: Any, spared: tuple[str, ...] = ()) -> Any:
            if isinstance(value, str):
                broken = tokenizer.break_controls(value, guard, spared)
                return broken if spared else broken.replace(THINK, f"<{guard}{THINK[1:]}")
            if isinstance(value, dict):
                return {guarded(key): guarded(item, spared if key == "content" else ()) for key, item in value.items()}
            return list(map(guarded, value)) if isinstance(value, list) else value

        def plain(message: Json) -> Json:
            if message["role"] == "latest_reminder":
                raise InputError("only DeepSeek-V4 has the role latest_reminder")
            role = "system" if message["role"] == "developer" else message["role"]
            spared = (THINK, END_THINK) if role == "assistant" else ()  # templates look for these in earlier replies
            return guarded(message | {"role": role, "content": "".join(message["content"])}, spared)

        names = {
            k: v.get("content") if isinstance(v, dict) else v
            for k, v in tokenizer.settings.items()
            if k.endswith("_token")
        }
        switches = {"enable_thinking": chat.thinking, "thinking": chat.thinking, "reasoning_effort": chat.effort}
        variables = {name: value for name, value in (names | switches).items() if value is not None}
        messages, template = list(map(plain, chat.messages)), _compile(source)
        try:
            text = template.render(
                messages=messages, tools=guarded(chat.tools) or None, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refused the conversation: {error}".replace(guard, "")) from None
        return text, lambda: tokenizer.encode_guarded(text, guard)


def _with_parts(message: Json) -> Json:
    content = message["content"]
    return message | {
        "content": content if isinstance(content, str) else [{"type": "text", "text": t} for t in content]
    }


def _require_honoured(source: str, chat: Conversation, markup: Markup | None) -> None:
    """A template ignores whatever it has no use for."""
    if chat.tools and not (markup and re.search(r"\btools\b", source)):
        raise InputError("tools need a chat template with GLM's or DeepSeek's DSML markup for calls")
    if chat.thinking and THINK not in source:
        raise InputError("this model's chat template has no thinking mode")
    if chat.effort and not ("reasoning_effort" in source and re.search(rf"(?i)['\"]{chat.effort}['\"]", source)):
        raise InputError(f"this model's chat template has no reasoning_effort {chat.effort!r}")


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """In a sandbox, with the settings and helpers that transformers gives its templates."""
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    try:
        return environment.from_string(source, helpers)
    except jinja2.TemplateError as error:
        raise CheckpointError(f"the checkpoint's chat template is not valid: {error}") from None
