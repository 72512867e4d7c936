"""A real server on loopback, with the official client."""

import json
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from starlette.exceptions import HTTPException

import dsjax
from dsjax.serve.http.access import authenticate_client, create_listener, read_api_keys
from dsjax.serve.http.body import MAX_BODY_BYTES
from tests.conftest import SMALL
from tests.helpers import close, json_schema, serving, tool
from tests.test_chat import ANIMAL, HELLO, WEATHER

FLAGS = [text for name, value in SMALL.items() for text in (f"--{name.replace('_', '-')}", value)]
ENDLESS = {"prompt": "Long ago", "max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def url():
    with serving(*FLAGS, "--max-queue", 60) as (_, url):
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def metrics(url):
    return {name: float(x) for name, x in re.findall(r"^dsjax_(\S+) (\S+)$", httpx.get(f"{url}/metrics").text, re.M)}


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def is_idle(url):
    return not any(map(metrics(url).get, ("running", "waiting", "used_pages")))


def send(url, body, length=None):
    """A connection on which a request has been sent, and nothing read."""
    connection, content = socket.create_connection(("127.0.0.1", httpx.URL(url).port)), json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def test_models_and_health(client, url):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("demo").id] == ["demo"]
    assert httpx.get(f"{url}/health").json() == {"status": "ok"}


def test_chat_whole_and_streamed(client, llm):
    options = {"model": "demo", "messages": HELLO, "seed": 3, "n": 2, "max_completion_tokens": 40, "stop": " day"}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    expected = llm("demo").chat(HELLO, seed=3, n=2, max_tokens=40, stop=" day", logprobs=2)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)
    for choice, reply in zip(whole.choices, expected, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content == reply.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [reply.finish_reason]
        assert (own[0].delta.role, choice.finish_reason) == ("assistant", reply.finish_reason)
        for entries in (choice.logprobs.content, [entry for c in own for entry in c.logprobs.content]):
            close(
                [e.logprob for e in entries], [top[t] for top, t in zip(reply.logprobs, reply.token_ids, strict=True)]
            )
            assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_reply_cut_while_thinking(client):
    for switch in ({"thinking": {"type": "enabled"}}, {"chat_template_kwargs": {"enable_thinking": True}}):
        [choice] = client.chat.completions.create(
            model="demo", messages=HELLO, max_tokens=5, seed=0, extra_body=switch
        ).choices
        assert (choice.message.content, choice.finish_reason) == ("", "length")
        assert choice.message.reasoning_content


def test_tools(client):
    options = {"model": "demo", "tools": [WEATHER], "seed": 0, "parallel_tool_calls": False}
    [choice] = client.chat.completions.create(messages=HELLO, tool_choice="required", **options).choices
    chunks = list(client.chat.completions.create(messages=HELLO, tool_choice="required", stream=True, **options))
    [call], [streamed] = choice.message.tool_calls, [c for x in chunks for c in x.choices[0].delta.tool_calls or []]
    assert (streamed.index, streamed.function.arguments) == (0, call.function.arguments)
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    assert (choice.finish_reason, chunks[-1].choices[0].finish_reason) == ("tool_calls", "tool_calls")
    assert not any(chunk.choices[0].delta.content for chunk in chunks)
    messages = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert client.chat.completions.create(messages=messages, max_tokens=3, **options).choices[0].message.content


def test_a_json_schema(client):
    options = {"messages": HELLO, "response_format": json_schema(ANIMAL), "logprobs": True, "temperature": 2, "seed": 0}
    for choice in client.chat.completions.create(model="demo", n=6, **options).choices:
        assert json.loads(choice.message.content).keys() == {"name", "legs"}
        assert (
            bytes(b for entry in choice.logprobs.content[:-1] for b in entry.bytes).decode() == choice.message.content
        )


@pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
@pytest.mark.parametrize("new", [0, 3])
def test_echo_and_token_ids(client, llm, new):
    prompts = [llm("demo").tokenizer.encode(text) for text in ("Once upon a time, 🦊", "Long ago")]
    options = {
        "model": "demo",
        "prompt": prompts,
        "echo": True,
        "logprobs": 1,
        "max_tokens": new,
        "temperature": 0,
        "n": 2,
    }
    whole, chunks = client.completions.create(**options), list(client.completions.create(stream=True, **options))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, prompts)), 4 * new)
    for choice in whole.choices:
        prompt, found = prompts[choice.index // 2], choice.logprobs
        close(found.token_logprobs[1 : len(prompt)], llm("demo").score([prompt])[0])
        assert (found.token_logprobs[0], len(found.tokens), choice.finish_reason) == (None, len(prompt) + new, "length")
        assert choice.text.startswith(llm("demo").tokenizer.decode(prompt))
        assert choice.text[found.text_offset[-1] :].endswith(found.tokens[-1].strip("\ufffd"))
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [at for c in own for at in c.logprobs.text_offset] == found.text_offset


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "other"}, 404, "runs the model 'demo'"),
        ({"temperature": -1}, 400, "temperature"),
        ({"audio": {}}, 400, "unknown option 'audio'"),
        ({"store": True}, 400, "store=True is not supported"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"n": 65}, 400, "from 1 to 64"),
        ({"stop": ["a" * 257]}, 400, "stop may have"),
        ({"reasoning_effort": "high"}, 400, "no reasoning_effort"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, 400, "given twice"),
        ({"tools": [{"type": "function", "function": tool("f")["function"] | {"strict": True}}]}, 400, "strict"),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, 400, "leaves room for 511"),
        ({"messages": [{"role": "user", "content": "a" * 10**7}]}, 400, "characters"),
    ],
)
def test_errors(client, body, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as error:
        client.chat.completions.create(model="demo", messages=HELLO, extra_body=body, stream=True)
    assert (error.value.status_code, error.value.type) == (status, "invalid_request_error")


ODD = [None, True, -1, 1.5, 10**30, "", "\ud800", [], [[]], [None], [{}], {}, {"type": []}, [["a"], 1]]


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_no_value_of_any_field_is_a_server_error(url, path):
    names = (
        "model prompt messages n stop stream stream_options echo logprobs top_logprobs logit_bias seed best_of tools"
    )
    names += (
        " tool_choice thinking reasoning_effort response_format chat_template_kwargs max_tokens top_k suffix cache_salt"
    )
    base = {"max_tokens": 1} | ({"prompt": "a"} if path == "completions" else {"messages": HELLO})
    bodies = [json.dumps(base | {name: value}) for name in names.split() for value in ODD]
    with httpx.Client() as http:
        for body in [*bodies, "", "[]", "{", "[" * 100_000, b"\xff", '{"n": NaN}']:
            response = http.post(f"{url}/v1/{path}", content=body)
            assert response.status_code == 200 or response.json()["error"]["type"] == "invalid_request_error", body


def test_a_large_body_is_refused_before_it_is_read(url):
    with send(url, {}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert httpx.post(f"{url}/v1/completions", content=iter([b" " * (MAX_BODY_BYTES + 1)])).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(url, stream):
    """Pitfall 29: some are decoding and the others queued."""
    wait_until(lambda: is_idle(url))
    before = metrics(url)
    with send(url, ENDLESS | {"n": 60, "stream": stream}), send(url, ENDLESS | {"n": 4, "stream": stream}):
        wait_until(lambda: metrics(url)["waiting"] >= 60)
        refused = httpx.post(f"{url}/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until(lambda: is_idle(url))
    after, left = metrics(url), 'responses_total{status="499"}'
    assert after["generated_tokens_total"] - before["generated_tokens_total"] < 64 * 500 / 2
    assert after[left] - before.get(left, 0) == 2
    assert httpx.post(f"{url}/v1/completions", json={"prompt": "a", "n": 64, "max_tokens": 1}).status_code == 200


def test_a_key_a_drain_and_a_quiet_log():
    body = ENDLESS | {"prompt": "A private matter", "n": 8}
    with (
        serving(*FLAGS, env=os.environ | {"DSJAX_API_KEY": "other key\nsesame"}, stdout=-1) as (process, url),
        ThreadPoolExecutor() as pool,
    ):
        key = {"Authorization": "Bearer sesame"}
        assert [httpx.get(url + path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert httpx.post(f"{url}/v1/completions", json=body | {"top_p": 2}, headers=key).status_code == 400
        answer = pool.submit(httpx.post, f"{url}/v1/completions", json=body, headers=key, timeout=120)
        wait_until(lambda: "dsjax_running 0" not in httpx.get(f"{url}/metrics", headers=key).text)
        process.terminate()
        assert answer.result().json()["usage"]["completion_tokens"] == 8 * 500
        assert process.wait(30) == 0
        assert "private" not in process.stderr.read() + process.stdout.read()


def test_authentication_without_keys():
    for headers in ({"host": "localhost:8000"}, {"host": "[::1]:80", "origin": "http://127.0.0.1"}):
        assert authenticate_client(headers, []) == 0
    for headers in (
        {"host": "site.example"},
        {"host": "localhost", "origin": "https://site.example"},
        {"host": "["},
        {},
    ):
        with pytest.raises(HTTPException, match="403"):
            authenticate_client(headers, [])


def test_authentication_with_keys(monkeypatch):
    monkeypatch.setenv("DSJAX_API_KEY", "first\n\nsecond key\n")
    assert (read_api_keys(["a", "b"]), read_api_keys([""])) == (["a", "b"], [])
    keys = read_api_keys(None)
    assert [authenticate_client({"authorization": f"Bearer {key}"}, keys) for key in ("first", "second key")] == [0, 1]
    for authorization in ("Bearer é", "first", "Basic first", "Bearer second", "Bearer "):
        with pytest.raises(HTTPException, match="401"):
            authenticate_client({"authorization": authorization}, keys)


def test_port_is_reserved_before_the_server_runs():
    with create_listener("127.0.0.1", 0, []) as listener, pytest.raises(dsjax.InputError, match="already in use"):
        create_listener("127.0.0.1", listener.getsockname()[1], [])


def test_port_is_reusable_during_time_wait():
    with create_listener("127.0.0.1", 0, []) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as client:
            listener.accept()[0].close()  # the side that closes first enters TIME_WAIT
            assert client.recv(1) == b""
    create_listener(*address, []).close()


def test_other_addresses_need_a_key(monkeypatch):
    monkeypatch.delattr(socket, "socket")  # nothing may be bound here
    for host in ("0.0.0.0", "::", "", "site.example"):
        with pytest.raises(dsjax.InputError, match="needs --api-key"):
            create_listener(host, 0, [])
