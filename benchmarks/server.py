"""Loads a real server on loopback: its throughput beside `dsjax batch`, and five minutes of clients that come and go.

python -m benchmarks.server CHECKPOINT
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

import dsjax
from dsjax.serve.batch.run import BatchJob
from tests.helpers import serving

CLIENTS = 64


async def stream(http: httpx.AsyncClient, path: str, body: dict, leave_after: int | None = None) -> str:
    async with http.stream("POST", path, json=body | {"stream": True}) as response:
        events = 0
        async for line in response.aiter_lines():
            events += bool(line)
            if events == leave_after:
                return "left"
            if line.startswith('data: {"error"'):
                return "failed"
        return str(response.status_code)


def client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None))


async def metric(http: httpx.AsyncClient, name: str) -> float:
    return float(re.search(rf"^{name} (\S+)", (await http.get("/metrics")).text, re.MULTILINE)[1])


async def soak(url: str, seconds: int) -> None:
    outcomes, rng, end, memory = Counter(), random.Random(0), time.monotonic() + seconds, []

    async def visit(http: httpx.AsyncClient) -> None:
        while time.monotonic() < end:
            body = {
                "messages": [{"role": "user", "content": "Long ago, " * rng.randrange(1, 90)}],
                "max_tokens": rng.randrange(8, 200),
            }
            outcomes[
                await stream(
                    http,
                    "/v1/chat/completions",
                    body | {"ignore_eos": True},
                    rng.randrange(1, 8) if rng.random() < 0.1 else None,
                )
            ] += 1

    async with client(url) as http:
        visitors = asyncio.gather(*(visit(http) for _ in range(CLIENTS)))
        for _ in range(5):
            await asyncio.sleep(seconds / 5)
            memory.append(f"{await metric(http, 'process_resident_memory_bytes') / 1e6:,.0f}")
        await visitors
        await asyncio.sleep(1)
        pages = await metric(http, "dsjax_used_pages")
    done, left = outcomes.pop("200"), outcomes.pop("left")
    print(
        f"| {CLIENTS} streaming clients for {seconds} s, on the demo "
        f"| {done:,} replies, {left:,} clients that left, {outcomes.total()} errors |"
    )
    print(f"| Pages still held after that | {pages:.0f} |\n| Resident MB, after each fifth | {', '.join(memory)} |")


async def serve_all(url: str, bodies: list[dict]) -> float:
    async with client(url) as http:
        start = time.perf_counter()
        assert set(await asyncio.gather(*(stream(http, "/v1/completions", body) for body in bodies))) == {"200"}
        return time.perf_counter() - start


def batch_all(llm: dsjax.LLM, bodies: list[dict]) -> float:
    """In this process, since the command's own clock would count its compilations."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_text("\n".join(map(json.dumps, bodies)))
        return BatchJob(Path(folder, "in"), Path(folder, "out")).run(llm.engine, "slice", ["slice"], {}, {}).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--seconds", type=int, default=300)
    arguments, rng = parser.parse_args(), random.Random(0)
    prompts = (rng.choices(range(2, 8000), k=rng.randrange(8, 100)) for _ in range(96))
    bodies = [{"prompt": prompt, "max_tokens": rng.randrange(8, 64), "ignore_eos": True} for prompt in prompts]
    tokens = sum(len(body["prompt"]) + body["max_tokens"] for body in bodies)
    with serving("--model", arguments.checkpoint) as (_, url):
        served = asyncio.run(serve_all(url, bodies))
    llm = dsjax.load(arguments.checkpoint)
    llm.warm_up()
    batched = batch_all(llm, bodies)
    print("| Measure | Result |\n|---|---|")
    rates = f"{tokens / served:.0f} tokens/s, and {tokens / batched:.0f} in a batch ({batched / served:.2f}x)"
    print(f"| 96 streamed requests on the V4 slice, with their prompts | {rates} |", flush=True)
    with serving() as (_, url):
        asyncio.run(soak(url, arguments.seconds))


if __name__ == "__main__":
    main()
