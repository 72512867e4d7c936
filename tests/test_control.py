"""The control channel of three hosts, as threads with a real coordination service on loopback."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jaxlib import _jax

from dsjax import HostError
from dsjax.serve.control import WINDOW_SIZE, ControlChannel
from tests.helpers import find_free_address

HOST_COUNT = 3


def map_concurrently(function, arguments):
    with ThreadPoolExecutor(HOST_COUNT) as executor:
        return list(executor.map(function, arguments))


def create_channels(clients, timeout_seconds=60):
    return [ControlChannel(client, index, HOST_COUNT, timeout_seconds) for index, client in enumerate(clients)]


@pytest.fixture
def clients():
    address = find_free_address()
    service = _jax.get_distributed_runtime_service(address, HOST_COUNT)
    clients = [_jax.get_distributed_runtime_client(address, index) for index in range(HOST_COUNT)]
    map_concurrently(lambda client: client.connect(), clients)
    yield clients
    map_concurrently(lambda client: client.shutdown(), clients)
    service.shutdown()


def test_broadcasts_arrive_in_order_and_consumed_keys_are_deleted(clients):
    message_count = 11 * WINDOW_SIZE + 3
    leader, *_ = channels = create_channels(clients)

    def broadcast_all(channel):
        return [channel.broadcast(np.int32(index) if channel is leader else None) for index in range(message_count)]

    assert map_concurrently(broadcast_all, channels) == [list(range(message_count))] * HOST_COUNT
    assert len(clients[0].key_value_dir_get("dsjax")) == 3


def test_broadcast_of_grammar_masks_for_256_requests(clients):
    message = np.random.default_rng(0).bytes(256 * 131_072 // 8).hex()
    leader, *followers = create_channels(clients)
    leader.broadcast(message)
    assert all(follower.broadcast(None) == message for follower in followers)


def test_gather_returns_values_by_host_index(clients):
    leader, first_follower, second_follower = create_channels(clients)
    assert second_follower.gather({"bytes": 1 << 40}) == first_follower.gather("text") == []
    assert leader.gather(None) == [None, "text", {"bytes": 1 << 40}]
    assert clients[0].key_value_dir_get("dsjax") == []


def test_read_continues_after_the_poll_interval(clients):
    leader, follower, _ = create_channels(clients)
    with ThreadPoolExecutor(1) as executor:
        received = executor.submit(follower.broadcast, None)
        time.sleep(2.5)
        leader.broadcast("delayed")
        assert received.result() == "delayed"


def test_follower_times_out_without_a_broadcast(clients):
    with pytest.raises(HostError, match="host 2 received no control message from host 0 within 1 s"):
        create_channels(clients, timeout_seconds=1)[2].broadcast(None)


def test_leader_blocks_only_at_the_end_of_a_window_and_names_the_unresponsive_host(clients):
    leader, follower, _ = create_channels(clients, timeout_seconds=1)
    for index in range(WINDOW_SIZE - 1):
        leader.broadcast(index)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: [follower.broadcast(None) for _ in range(WINDOW_SIZE)])
        with pytest.raises(HostError, match="host 0 received no control message from host 2 within 1 s"):
            leader.broadcast(WINDOW_SIZE - 1)
