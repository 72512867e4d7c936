"""One request cannot crash, stall or observe the others. The server runs in this process, on loopback."""

import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

import dsjax
from dsjax.serve import hosts, openai
from dsjax.serve.http import app, body, connection
from dsjax.serve.http.access import create_listener, format_url
from dsjax.serve.options import SamplingOptions
from tests import tiny
from tests.helpers import GREEDY, assert_idle, json_schema
from tests.test_server import wait_until

SHORT_REQUEST = {"prompt": "Long ago", "max_tokens": 1}


@contextmanager
def run_server(engine):
    server = app.Server(engine, "demo", ["first", "second"], max_queue=128)
    http_server = server.create_http_server()
    with create_listener("127.0.0.1", 0, []) as listener:
        address, headers = listener.getsockname(), {"Authorization": "Bearer first"}
        with httpx.Client(base_url=format_url(listener), headers=headers, timeout=120, trust_env=False) as client:
            thread = threading.Thread(target=http_server.run, args=([listener],))
            server.worker.start()
            thread.start()
            try:
                yield SimpleNamespace(
                    server=server,
                    http_server=http_server,
                    thread=thread,
                    address=address,
                    post=lambda content, **options: client.post("/v1/completions", json=content, **options),
                )
            finally:
                http_server.should_exit = True
                thread.join()
                server.worker.stop()


@pytest.fixture
def service(llm):
    with run_server(llm("demo").engine) as service:
        yield service
    assert_idle(llm("demo"))


def start_upload(service, content, content_length):
    client = socket.create_connection(service.address, timeout=60)
    headers = f"Host: localhost\r\nAuthorization: Bearer first\r\nContent-Length: {content_length}"
    client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content)
    return client


def test_the_prefix_cache_is_partitioned_by_key_and_salt(service, llm):
    def count_cached_tokens(key, cache_salt):
        before = llm("demo").stats.reused_tokens
        content = {"prompt": tiny.TOKENS[:192], "max_tokens": 1, "cache_salt": cache_salt}
        assert service.post(content, headers={"Authorization": f"Bearer {key}"}).status_code == 200
        return llm("demo").stats.reused_tokens - before

    for key in ("first", "second"):
        for cache_salt in (None, "a", "None"):
            assert [count_cached_tokens(key, cache_salt) for _ in range(2)] == [0, 128]


def test_a_short_request_overtakes_a_large_one(service, llm):
    """The short request ends before any sample of the large one, which fills every slot."""
    demo = llm("demo")
    content = json.dumps({"prompt": "Once", "n": 64, "max_tokens": 500, "ignore_eos": True}).encode()
    generated_token_count = demo.stats.generated_tokens
    with start_upload(service, content, len(content)):
        wait_until(lambda: len(demo.engine.scheduler.ranks[0].running) == demo.engine.size.slots)
        assert service.post(SHORT_REQUEST).status_code == 200
        assert demo.stats.generated_tokens - generated_token_count < 8 * 500
    wait_until(lambda: not demo.engine.scheduler.waiting and not demo.engine.scheduler.ranks[0].running)


@pytest.mark.parametrize("stream", [False, True])
def test_other_requests_run_while_a_large_response_is_built(service, monkeypatch, stream):
    """The first decoding of a token that is only among the top log-probabilities blocks until it is released."""
    prompt, is_building, may_continue = tiny.TOKENS[:64], threading.Event(), threading.Event()
    decode_token = openai._decode_token

    def block_and_decode(tokenizer, token):
        if token not in prompt:
            is_building.set()
            assert may_continue.wait(60)
        return decode_token(tokenizer, token)

    monkeypatch.setattr(openai, "_decode_token", block_and_decode)
    content = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": stream}
    with ThreadPoolExecutor(1) as pool:
        large_response = pool.submit(service.post, content)
        assert is_building.wait(120)
        assert service.post(SHORT_REQUEST).status_code == 200
        assert not large_response.done()
        may_continue.set()
    [choice] = json.loads(large_response.result().text.removeprefix("data: ").partition("\n")[0])["choices"]
    assert len(choice["logprobs"]["top_logprobs"]) == len(prompt)


@pytest.mark.parametrize("limit", ["READ_TIMEOUT_SECONDS", "UPLOAD_TIMEOUT_SECONDS"])
def test_a_stalled_upload_times_out_and_does_not_block_shutdown(service, monkeypatch, limit):
    monkeypatch.setattr(body, limit, 1)
    with start_upload(service, b" " * 100, 200) as client:
        wait_until(lambda: service.server.body_reader.buffered_bytes == 100)
        service.http_server.should_exit = True
        assert client.recv(1000).startswith(b"HTTP/1.1 408")
        service.thread.join(60)
        assert (service.thread.is_alive(), service.server.body_reader.buffered_bytes) == (False, 0)


def test_buffered_bodies_are_bounded(service, monkeypatch):
    size, reader = 2 * body.SMALL_BODY_BYTES, service.server.body_reader
    monkeypatch.setattr(body, "MAX_BUFFERED_BYTES", 3 * size)
    large_request = SHORT_REQUEST | {"user": " " * size}
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(start_upload(service, b" " * size, size + 1))
        wait_until(lambda: reader.buffered_bytes == 3 * size)
        assert [service.post(content).status_code for content in (large_request, SHORT_REQUEST)] == [429, 200]
        assert reader.buffered_bytes == 3 * size
    wait_until(lambda: reader.buffered_bytes == 0)
    assert service.post(large_request).status_code == 200


def test_a_connection_with_incomplete_headers_is_closed(service, monkeypatch):
    monkeypatch.setattr(connection, "STALL_TIMEOUT_SECONDS", 0.1)
    with socket.create_connection(service.address, timeout=60) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert client.recv(1) == b""


def test_a_connection_whose_response_is_not_read_is_closed(service, monkeypatch):
    monkeypatch.setattr(connection, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(app, "_encode_json", lambda _: bytes(64 << 20))  # more than the socket buffers hold
    content, state = json.dumps(SHORT_REQUEST).encode(), service.http_server.server_state
    with start_upload(service, content, len(content)):
        wait_until(lambda: state.total_requests == 1 and not state.connections)


class PanicError(BaseException):
    """Like the exception for a panic in a Rust extension."""


def test_the_engine_thread_survives_a_panic(service, llm, monkeypatch):
    def raise_panic(*_):
        raise PanicError

    with monkeypatch.context() as patch:
        patch.setattr(llm("demo").engine.runner, "run", raise_panic)
        assert service.post(SHORT_REQUEST).status_code == 500
    assert service.post(SHORT_REQUEST).status_code == 200


@pytest.mark.parametrize(("component", "method"), [("text", "add"), ("guide", "banned")])
def test_an_exception_in_one_request_ends_only_that_request(llm, monkeypatch, component, method):
    demo, options = llm("demo"), {"max_tokens": 8, **GREEDY}
    expected = demo.generate("Long ago", **options)
    constrained = SamplingOptions.of(demo.model.config, {"response_format": json_schema({"const": "a b c"})})
    [failing] = demo.engine.intake.samplings("Once", constrained)
    monkeypatch.setattr(getattr(failing, component), method, lambda *_: 1 / 0)
    with demo.engine.running([failing]):
        assert demo.generate("Long ago", **options) == expected
        with pytest.raises(dsjax.ComputationError, match="ZeroDivisionError"):
            failing.completion()
    assert_idle(demo)


@pytest.mark.parametrize(
    ("method", "expected_event"), [("_absorb", "reset"), ("_update_tables", "abort"), ("fetch", "abort")]
)
def test_a_leader_recovers_only_if_its_followers_can(llm, monkeypatch, method, expected_event):
    """After a failure in the runner, the followers may have dispatched collectives that the leader has not."""
    demo, events = llm("demo"), []
    channel = SimpleNamespace(last_broadcast_time=math.inf, timeout_seconds=5)
    with monkeypatch.context() as patch:
        patch.setattr(hosts, "jax", SimpleNamespace(process_count=lambda: 2))
        patch.setattr(hosts, "get_control_channel", lambda: channel)
        patch.setattr(hosts, "_send_command", lambda command, *_: events.append(command))
        patch.setattr(hosts, "_abort_process", lambda _: (events.append("abort"), 1 / 0))
        patch.setattr(demo.engine if method == "_absorb" else demo.engine.runner, method, lambda *_: 1 / 0)
        with hosts._broadcast_steps(demo.engine.runner), pytest.raises(ZeroDivisionError):
            demo.generate("Long ago", max_tokens=2, seed=0)
    assert [event for event in events if event not in ("keepalive", "step")][:1] == [expected_event]
    assert_idle(demo)
