"""Two processes on loopback, with two CPU devices each, as one mesh."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from dsjax import InputError
from dsjax.serve.hosts import get_control_channel
from tests.helpers import COMMAND, find_free_address, json_schema, run_command, serving
from tests.test_batch import read, stories, wait_for_size, write

ENVIRONMENT = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
FLAGS = ["--mesh", "tp=2,ep=2", "--dtype", "float32", "--prefill-chunk", "4", "--max-requests", "4", "--layers", "2"]
PROGRAM_HEADER = """
import sys, time, types
import jax
from dsjax.serve import hosts
hosts.initialize_distributed(coordinator=sys.argv[1], hosts=2, host_index=int(sys.argv[2]))
host_index = jax.process_index()
"""


@contextmanager
def start_program_on_two_hosts(program, timeout_seconds=600):
    command = [sys.executable, "-u", "-c", PROGRAM_HEADER + textwrap.dedent(program), find_free_address()]
    options = {
        "env": ENVIRONMENT | {"DSJAX_HOST_TIMEOUT": str(timeout_seconds)},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen([*command, index], **options)) for index in "01"]
        for process in processes:
            stack.callback(process.kill)
        yield processes


def run_program_on_two_hosts(program, timeout_seconds=600):
    with start_program_on_two_hosts(program, timeout_seconds) as processes:
        outputs = [process.communicate(timeout=300) for process in processes]
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


@contextmanager
def two_hosts(source, out, second=()):
    address = find_free_address()
    with ExitStack() as stack:
        hosts = []
        for index in range(2):
            # Only the first host needs the files.
            files = [source, out] if index == 0 else ["absent-in", "absent-out", *second]
            command = [
                *COMMAND,
                "batch",
                *files,
                *FLAGS,
                "--coordinator",
                address,
                "--hosts",
                "2",
                "--host-index",
                str(index),
            ]
            log = stack.enter_context((out.parent / f"{index}.log").open("w"))
            hosts.append(stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT, stdout=log, stderr=log)))
            stack.callback(hosts[-1].kill)
        yield hosts


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An input, and one process's output for it."""
    folder = tmp_path_factory.mktemp("hosts")
    rows = stories(300)
    rows[1] |= {"logit_bias": {"40": 3}, "repetition_penalty": 1.2, "n": 2}
    rows[2] |= {"stop": " ", "max_tokens": 99}  # an end that only the first host sees (pitfall 26)
    source = write(folder / "in.jsonl", [*rows, "malformed"])
    assert run_command("batch", source, folder / "one.jsonl", *FLAGS[2:]).returncode == 0
    return source, read(folder / "one.jsonl")


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_dead_host_ends_the_other_and_the_run_resumes(job, tmp_path, victim):
    """Pitfall 26."""
    (source, expected), out = job, tmp_path / "out.jsonl"
    with two_hosts(source, out) as hosts:
        wait_for_size(out, 8000, hosts[0])
        hosts[victim].kill()
        assert hosts[1 - victim].wait(timeout=60) != 0
    assert out.read_bytes().count(b"\n") < len(expected)
    with two_hosts(source, out) as hosts:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0], (tmp_path / "0.log").read_text()
    assert read(out) == expected


def test_the_first_hosts_error_ends_all(job, tmp_path):
    (tmp_path / "out.jsonl").write_text("my notes\n")
    with two_hosts(job[0], tmp_path / "out.jsonl") as hosts:
        assert [host.wait(timeout=120) for host in hosts] == [1, 1]
    assert all("not this batch's output" in (tmp_path / f"{index}.log").read_text() for index in range(2))


@pytest.mark.full
def test_a_host_that_fails_alone_ends_all(job, tmp_path):
    with two_hosts(job[0], tmp_path / "out.jsonl", second=["--model", "./absent"]) as hosts:
        assert hosts[1].wait(timeout=60) == 1
        assert hosts[0].wait(timeout=60) != 0
    assert "is not a folder" in (tmp_path / "1.log").read_text()


def test_hosts_that_make_the_same_calls_get_the_same_samples():
    results = run_program_on_two_hosts("""
        import dsjax
        llm = dsjax.load(mesh="tp=2,ep=2", dtype="float32", prefill_chunk=4, max_requests=4, layers=2)
        print([out.token_ids for out in llm.generate(["Once", "Long"], max_tokens=5, temperature=2, ignore_eos=True)])
    """)
    first, second = (json.loads(result.stdout.splitlines()[-1]) for result in results)
    assert first == second
    assert list(map(len, first)) == [5, 5]


def test_collectives_use_no_device_and_a_mismatch_fails_on_every_host():
    results = run_program_on_two_hosts("""
        with hosts.abort_on_error(), jax.transfer_guard("disallow_explicit"):
            print(hosts.broadcast_object(f"from-{host_index}"), hosts.all_reduce_min(2**40 - host_index))
            hosts.require_same_on_all_hosts("options", {"layers": (1, 2)})
            hosts.require_same_on_all_hosts("checkpoints", host_index)
    """)
    for result in results:
        assert result.stdout.splitlines()[-1] == f"from-0 {2**40 - 1}"
        assert result.returncode == 1
        assert "dsjax: host 1 and host 0 differ in their checkpoints" in result.stderr


def test_followers_of_an_idle_server_do_not_time_out():
    program = """
        from dsjax.serve.http.worker import Worker

        def run_idle_worker():
            worker = Worker(engine=None)
            worker.start()
            time.sleep(8)
            worker.stop()

        hosts.run_on_leader(run_idle_worker, runner=types.SimpleNamespace())
    """
    for result in run_program_on_two_hosts(program, timeout_seconds=5):
        assert result.returncode == 0, result.stderr


def test_watchdog_ends_a_leader_that_waits_for_an_unresponsive_follower():
    program = """
        from jax.experimental.multihost_utils import process_allgather

        if host_index == 1:
            time.sleep(600)
        hosts.run_on_leader(lambda: process_allgather(0), runner=types.SimpleNamespace())
    """
    leader, follower = run_program_on_two_hosts(program, timeout_seconds=5)
    assert leader.returncode == 1
    assert "dsjax: host 0 started no step within 5 s (DSJAX_HOST_TIMEOUT)" in leader.stderr
    assert follower.returncode != 0


def test_invalid_timeout_is_rejected(monkeypatch):
    for value in ("4", "-1", "10s", ""):
        monkeypatch.setenv("DSJAX_HOST_TIMEOUT", value)
        with pytest.raises(InputError, match="DSJAX_HOST_TIMEOUT must be a whole number of at least 5"):
            get_control_channel()


@pytest.mark.parametrize(
    ("signal_number", "host_index", "expected_status"),
    [(signal.SIGTERM, 0, -signal.SIGTERM), (signal.SIGTERM, 1, -signal.SIGTERM), (signal.SIGINT, 1, 1)],
)
def test_signal_ends_a_blocked_host(signal_number, host_index, expected_status):
    program = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background test run inherits SIG_IGN
        with hosts.abort_on_error():
            print("ready")
            hosts.run_on_leader(lambda: time.sleep(600))
    """
    with start_program_on_two_hosts(program) as processes:
        assert all("ready\n" in process.stdout for process in processes)
        processes[host_index].send_signal(signal_number)
        assert processes[host_index].wait(timeout=20) == expected_status
        if host_index == 0:
            assert processes[1].wait(timeout=60) != 0


@pytest.mark.full
def test_a_server_on_two_hosts():
    """It sends keepalives while idle, and SIGTERM to the leader ends both hosts."""
    cluster = [*FLAGS, "--coordinator", find_free_address(), "--hosts", "2", "--host-index"]
    with subprocess.Popen([*COMMAND, "serve", *cluster, "1"], env=ENVIRONMENT) as second, ExitStack() as stack:
        stack.callback(second.kill)
        first, url = stack.enter_context(serving(*cluster, 0, env=ENVIRONMENT))
        time.sleep(6)
        body = {"prompt": "Long ago", "response_format": json_schema({"const": 5}), "echo": True, "logprobs": 1}
        assert httpx.post(f"{url}/v1/completions", json=body).json()["choices"][0]["text"] == "Long ago5"
        first.terminate()
        assert (first.wait(60), second.wait(60)) == (0, 0)


def test_the_compilation_cache_is_used_only_if_all_hosts_share_it(tmp_path):
    """Otherwise host 0 alone has cache hits on the second start, and GPU hosts wait for its autotuning results."""
    results = run_program_on_two_hosts(f"""
        import dsjax
        from jax.experimental.compilation_cache.compilation_cache import reset_cache
        for name in ("shared", f"host-{{host_index}}"):
            jax.config.update("jax_compilation_cache_dir", "{tmp_path}/" + name)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            reset_cache()
            dsjax.load("demo", mesh="tp=2,ep=2", layers=1, max_context=128, kernels="xla")
        """)
    assert [result.returncode for result in results] == [0, 0], results
    assert {path.parent.name for path in tmp_path.glob("*/*-cache")} == {"shared"}
    assert not list(tmp_path.glob("*/dsjax-marker-*"))


@pytest.mark.full
def test_weights_are_copied_and_edited_across_hosts():
    results = run_program_on_two_hosts("""
        import dsjax
        llm = dsjax.load("demo", mesh="tp=2,ep=2", layers=1, max_context=128, kernels="xla")
        expected = -llm.logits([5])
        llm.update_weights(llm.model)
        for array in jax.tree.leaves(dsjax.widen(llm.model)):
            array.delete()
        llm.model.norm.weight[...] *= -1
        assert (llm.logits([5]) == expected).all()
        """)
    assert [result.returncode for result in results] == [0, 0], results


@pytest.mark.full
def test_followers_reset_with_a_leader_that_recovers():
    """The failure is in the leader's own processing, so every host has dispatched the same programs."""
    results = run_program_on_two_hosts("""
        import contextlib, dsjax
        llm = dsjax.load("demo", mesh="tp=2,ep=2", layers=1, max_context=128, kernels="xla", dtype="float32")
        engine, options = llm.engine, {"max_tokens": 4, "seed": 0, "ignore_eos": True}
        expected, program_names, call_program = llm.generate([[5]], **options), [], engine.runner._call
        engine.runner._call = lambda name, *rest: (program_names.append(name), call_program(name, *rest))[1]

        def fail_and_generate():
            engine._absorb = lambda flight: 1 / 0
            with contextlib.suppress(ZeroDivisionError):
                llm.generate([[6]], **options)
            del engine._absorb
            assert llm.generate([[5]], **options) == expected

        hosts.run_on_leader(fail_and_generate, engine.runner)
        print(program_names)
        """)
    assert [result.returncode for result in results] == [0, 0], results
    leader_programs, follower_programs = (result.stdout.splitlines()[-1] for result in results)
    assert "cache" in leader_programs
    assert follower_programs == leader_programs
