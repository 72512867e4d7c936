"""Batch files: rows, errors, and resuming."""

import dataclasses
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

import dsjax
from dsjax.checkpoint.source import DEMO, Source
from dsjax.cli import main as cli
from dsjax.serve.batch import reader
from dsjax.serve.batch.output import Output
from dsjax.serve.batch.run import BatchJob
from dsjax.serve.requests import Sampling
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import COMMAND, assert_idle, json_schema, run_command

OPENINGS = ["Once upon a time", "Long ago", "The fox was", "Pip was a"]
FLAGS = [text for name, value in SMALL.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def stories(count):
    return [
        {"id": f"row-{index}", "prompt": OPENINGS[index % 4], "max_tokens": 2 + index % 7} for index in range(count)
    ]


def write(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    by_id = {row.get("custom_id", row["id"]): row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


@pytest.fixture
def run(llm, tmp_path):
    def run(rows=None, out="out.jsonl", identity="weights", **options):
        source = tmp_path / "in.jsonl" if rows is None else write(tmp_path / "in.jsonl", rows)
        try:
            with closing(BatchJob(source, tmp_path / out)) as job:
                return job.run(llm("demo").engine, "demo", [identity], {}, {"max_tokens": 6} | options)
        finally:
            assert_idle(llm("demo"))

    return run


def test_each_kind_of_row(run, llm, tmp_path):
    ids = llm("demo").tokenizer.encode("Long ago")
    rows = [
        {"prompt": "Long ago", "seed": 4, "temperature": 2, "metadata": {"k": "\u2028\ud800"}},
        {"id": "001", "prompt_token_ids": ids, "seed": 4, "temperature": 2, "n": 2, "logprobs": 0},
        {
            "custom_id": "c",
            "method": "POST",
            "url": "/v1/completions",
            "body": {"model": "m", "prompt": ["Long ago"], "seed": 4, "temperature": 2, "logprobs": 1},
        },
    ]
    assert run(rows)[:3] == (3, 0, 0)
    out, expected = (
        read(tmp_path / "out.jsonl"),
        llm("demo").generate("Long ago", max_tokens=6, seed=4, temperature=2, n=2),
    )
    assert (out[1]["text"], out[1]["token_ids"], out[1]["finish_reason"]) == (
        expected[0].text,
        expected[0].token_ids,
        "length",
    )
    assert out[1]["metadata"] == rows[0]["metadata"]
    assert [sample["token_ids"] for sample in out["001"]["samples"]] == [sample.token_ids for sample in expected]
    body = out["c"]["response"]["body"]
    assert (out["c"]["error"], out["c"]["response"]["status_code"], body["model"]) == (None, 200, "m")
    assert body["choices"][0]["text"] == "".join(body["choices"][0]["logprobs"]["tokens"]) == expected[0].text
    assert body["usage"] == {"prompt_tokens": len(ids), "completion_tokens": 6, "total_tokens": len(ids) + 6}


def test_bad_rows_stop_nothing(run, tmp_path, monkeypatch):
    """Pitfall 37."""
    monkeypatch.setattr(reader, "LONGEST_LINE", 9000)
    bad = {
        '{"prompt": ': "not valid JSON",
        "[" * 8000: "not valid JSON",
        '{"prompt": "a", "metadata": [1e999]}': "not finite",
        '{"prompt": "a", "metadata": ' + "[" * 900 + "]" * 900 + "}": "nested more than 64",
        "[1]": "not a JSON object",
        '{"prompt": "BYTES"}': "not UTF-8",
        json.dumps({"prompt": "x" * 30_000}): "9,000 characters or more",
        json.dumps({"prompt_token_ids": [5] * 600}): "600 tokens",
        '{"prompt_token_ids": [99999]}': "outside the vocabulary",
        '{"prompt_token_ids": "5"}': "must be a list",
        '{"text": "a"}': "needs either",
        '{"prompt": ""}': "empty",
        '{"prompt": "a", "temperature": -1}': "temperature",
        '{"prompt": "a", "temprature": 1}': "unknown option 'temprature'",
        '{"id": [], "prompt": "a"}': "the id must be",
        '{"messages": []}': "messages must be a list",
    }
    source = write(
        tmp_path / "in.jsonl", [*bad, {"custom_id": "c", "body": {"prompt": "a", "suffix": "b"}}, *stories(5)]
    )
    source.write_bytes(source.read_bytes().replace(b"BYTES", b"\xff"))
    assert run()[:3] == (len(bad) + 6, 0, len(bad) + 1)
    out = read(tmp_path / "out.jsonl")
    for line, message in enumerate(bad.values(), 1):
        assert message in out[line]["error"]
    assert (out["c"]["response"], "suffix" in out["c"]["error"]["message"]) == (None, True)
    assert all(out[row["id"]]["text"] for row in stories(5))


def test_a_broken_line_takes_no_other_rows_id(run, tmp_path):
    assert run([{"id": 0, "prompt": "a"}, '{"id": 1, "pro', {"id": 2, "prompt": "a"}])[:3] == (3, 0, 1)


def test_input_that_is_not_json_lines_is_refused_whole(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n', encoding="utf-16")
    with pytest.raises(dsjax.BatchError, match="must be JSON Lines"):
        run()
    assert not (tmp_path / "out.jsonl").exists()


def test_a_duplicate_id_is_reported_once(run, tmp_path):
    for _ in range(2):
        run(stories(1) * 2)
        rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert sorted(row.get("error", "")[:20] for row in rows) == ["", "line 2: duplicate id"]


@pytest.mark.parametrize(
    "save",
    [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: "\n" + t.replace("\n", "\n \n"), str.rstrip],
    ids=["bom", "crlf", "blank-lines", "no-last-newline"],
)
def test_files_as_people_save_them(run, tmp_path, save):
    run(stories(4), "clean.jsonl")
    (tmp_path / "in.jsonl").write_bytes(save((tmp_path / "in.jsonl").read_text()).encode())
    run()
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "clean.jsonl")


def test_seeds_follow_ids(run, tmp_path):
    rows = [{"id": index, "prompt": "Once upon a time", "temperature": 3} for index in range(6)]
    run(rows, "a.jsonl"), run(rows[::-1], "b.jsonl"), run(rows, "c.jsonl", seed=1)
    a, b, c = ({key: tuple(row["token_ids"]) for key, row in read(tmp_path / f"{n}.jsonl").items()} for n in "abc")
    assert a == b != c
    assert len(set(a.values())) == 6


def test_resuming_from_a_cut_at_any_byte(run, tmp_path):
    run(stories(3), "whole.jsonl")
    content = (tmp_path / "whole.jsonl").read_bytes()
    first = content.index(b"\n")
    for cut in [
        *range(0, 15),
        *range(first - 2, first + 15),
        *range(15, len(content), 23),
        len(content) - 1,
        len(content),
    ]:
        (tmp_path / "out.jsonl").write_bytes(content[:cut])
        assert run().resumed == content[: cut + 1].count(b"\n")  # a row is complete without its newline
        assert read(tmp_path / "out.jsonl") == read(tmp_path / "whole.jsonl")
    assert run(stories(5))[:2] == (5, 3)


def test_an_answer_that_was_deleted_by_hand_is_made_again(run, tmp_path):
    run(stories(3))
    whole, (first, _, last) = read(tmp_path / "out.jsonl"), (tmp_path / "out.jsonl").read_text().splitlines()
    (tmp_path / "out.jsonl").write_text(f"{first}\r\n\r\n{last}\r\n\r\n", encoding="utf-8-sig")
    assert run()[:3] == (3, 2, 0)
    rows = map(json.loads, filter(None, (tmp_path / "out.jsonl").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["id"]: row for row in rows} == whole


def test_it_does_not_resume_with_another_chat_template(run, llm, monkeypatch):
    run(stories(1))
    monkeypatch.setitem(llm("demo").tokenizer.settings, "chat_template", "{{ messages }}")
    with pytest.raises(dsjax.BatchError, match="chat template"):
        run()


def test_an_openai_row_keeps_its_metadata_and_has_no_options_outside_its_body(run, tmp_path):
    body = {"prompt": "Long ago", "max_tokens": 1}
    joined = "\ufeff" + json.dumps({"custom_id": "b", "body": body, "metadata": [1]})
    run([{"custom_id": "a", "body": body, "max_tokens": 2}, joined])
    out = read(tmp_path / "out.jsonl")
    assert "unknown field 'max_tokens'" in out["a"]["error"]["message"]
    assert (out["b"]["error"], out["b"]["metadata"]) == (None, [1])


def test_output_in_format_1_resumes(run, tmp_path):
    """The stored file is never regenerated: it stands for what users have on disk."""
    stored = shutil.copy(tiny.REFERENCES / "batch_format_1.jsonl", tmp_path / "out.jsonl").read_bytes()
    assert run(stories(3))[:3] == (3, 2, 0)
    assert (tmp_path / "out.jsonl").read_bytes().startswith(stored)
    assert run()[:3] == (3, 3, 0)


@pytest.mark.parametrize("has_old_rows", [False, True])
@pytest.mark.parametrize("setting", ["eos_token_id", "add_bos_token", "bos_token"])
def test_checkpoint_settings_are_in_the_fingerprint(run, llm, tmp_path, monkeypatch, setting, has_old_rows):
    """The digest of the stored rows lacks these settings, but that of a row added to them does not."""
    if has_old_rows:
        shutil.copy(tiny.REFERENCES / "batch_format_1.jsonl", tmp_path / "out.jsonl")
    run(stories(3))
    engine = llm("demo").engine
    if setting == "eos_token_id":
        monkeypatch.setattr(engine, "config", dataclasses.replace(engine.config, eos_ids=(1, 13)))
    else:
        monkeypatch.setitem(engine.tokenizer.settings, setting, "<|begin|>" if setting == "bos_token" else True)
    with pytest.raises(dsjax.BatchError, match="other settings"):
        run(stories(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"identity": "other"}, "another model"),
        ({"temperature": 0.1}, "other settings"),
        ({"seed": 9}, "other settings"),
        ({"max_tokens": 256}, "other settings"),  # a prompt's default, but not a chat's
        (
            {"rows": [{"id": "row-0", "prompt": "Changed"}, *stories(2)[1:]]},
            r"line \d of .* answers a row that has changed",
        ),
    ],
)
def test_it_does_not_resume_another_run(run, tmp_path, change, message):
    run(stories(2))
    (tmp_path / "out.jsonl").write_bytes(before := (tmp_path / "out.jsonl").read_bytes() + b'{"dsj')
    with pytest.raises(dsjax.BatchError, match=message):
        run(**change)
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"my notes", b"my notes\n", b'{"id": 1, "text": "a"}', b'{"id": 1, "te', b"\xff\0"]
)
def test_it_never_overwrites_a_file_that_is_not_its_own(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(dsjax.BatchError, match="not this batch's output"):
        run(stories(2))
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize("suffix", [b"\nmy notes", b'\n{"id": 1, "te', b'\n{"dsjax": "x', b" # checked"])
def test_a_foreign_last_line_is_not_deleted(run, tmp_path, suffix):
    run(stories(2))
    (tmp_path / "out.jsonl").write_bytes(content := (tmp_path / "out.jsonl").read_bytes().rstrip() + suffix)
    with pytest.raises(dsjax.BatchError, match="not this batch's output"):
        run()
    assert (tmp_path / "out.jsonl").read_bytes() == content


def test_an_edited_last_row_without_a_newline_is_kept(run, tmp_path):
    run(stories(1))
    edited = read(tmp_path / "out.jsonl")["row-0"] | {"text": "edited"}
    (tmp_path / "out.jsonl").write_text(json.dumps(edited))
    assert run(stories(2))[:3] == (2, 1, 0)
    assert read(tmp_path / "out.jsonl")["row-0"] == edited


def replace_file(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def overwrite_in_place(path):
    """Keeps the file's size and modification time."""
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"row-", b"ROW-", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


FILE_CHANGES = {
    "replaced": lambda path: replace_file(path, path.read_bytes().partition(b"\n")[2]),
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "appended": lambda path: path.write_bytes(path.read_bytes() + b'{"prompt": "a"}\n'),
    "overwritten": overwrite_in_place,
}


def call_after_write(monkeypatch, write_count, function):
    write_row, counts = Output.write, iter(range(1, 10**6))

    def write_and_call(*arguments):
        write_row(*arguments)
        if next(counts) == write_count:
            function()

    monkeypatch.setattr(Output, "write", write_and_call)


@pytest.mark.parametrize("write_count", [2, 12])
@pytest.mark.parametrize("change", FILE_CHANGES)
@pytest.mark.parametrize("name", ["in.jsonl", "out.jsonl"])
def test_a_file_that_changes_during_the_run(run, tmp_path, monkeypatch, name, change, write_count):
    """The input exceeds the read buffer. It is restored afterwards, and the output must then resume."""
    rows = [row | {"metadata": "x" * 30_000} for row in stories(12)]
    call_after_write(monkeypatch, write_count, lambda: FILE_CHANGES[change](tmp_path / name))
    with pytest.raises(dsjax.BatchError, match=f"{name}( was .* during the run|: No such file)"):
        run(rows)
    monkeypatch.undo()
    if name == "in.jsonl" or change not in ("appended", "overwritten"):
        summary = run(rows)
        assert (summary.rows, summary.errors, len(read(tmp_path / "out.jsonl"))) == (12, 0, 12)


def test_an_input_that_is_saved_again_with_the_same_rows(run, tmp_path, monkeypatch):
    source = tmp_path / "in.jsonl"
    call_after_write(monkeypatch, 1, lambda: replace_file(source, source.read_bytes().replace(b"\n", b"\r\n")))
    assert run(stories(12))[:3] == (12, 0, 0)


def test_an_output_that_changes_while_the_model_loads(run, llm, tmp_path):
    run(stories(1))
    with closing(BatchJob(write(tmp_path / "in.jsonl", stories(2)), tmp_path / "out.jsonl")) as job:
        (tmp_path / "out.jsonl").write_bytes(content := (tmp_path / "out.jsonl").read_bytes() + b"my notes\n")
        with pytest.raises(dsjax.BatchError, match="modified during the run"):
            job.run(llm("demo").engine, "demo", ["weights"], {}, {"max_tokens": 6})
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize("seed", range(5))
def test_the_writer_loses_no_row_silently(tmp_path, seed):
    """Runs are killed at random bytes, or their file is changed. One that finishes has each record once."""
    rng = random.Random(seed)
    texts = ["a", "é🦊", "\n", "\r", "\u2028", "\x85", "\ud800", '"}', "\\", "\0", '{"dsjax": "1:']
    for index in range(20):
        path = tmp_path / f"{index}.jsonl"
        records = {
            key: {"id": f"row-{key}", rng.choice(["text", "error"]): "".join(rng.choices(texts, k=4))}
            for key in range(rng.randrange(1, 12))
        }
        while True:
            fault = rng.choice([None, "killed", "killed", "zeroed", "replaced", "deleted", "truncated"])
            with closing(Output(path)) as output:
                output.begin(["model"], ["settings"], 8)
                missing_keys = sorted(records.keys() - output.initial_contents.line_numbers.keys())
                for key in rng.sample(missing_keys, len(missing_keys)):
                    output.write(f"{key:016x}", records[key])
                if fault is None:
                    contents = output.finish()
                    break
                if fault in FILE_CHANGES:
                    FILE_CHANGES[fault](path)
                    with pytest.raises(dsjax.BatchError, match="during the run"):
                        output.finish() if rng.random() < 0.5 else output.write("0", records[0])
            if fault in ("killed", "zeroed"):
                kept = path.read_bytes()[: rng.randrange(path.stat().st_size + 1)]
                path.write_bytes(kept + b"\0" * 9 * (fault == "zeroed" and b"\n" in kept))
                with closing(Output(path)) as output:
                    assert len(output.initial_contents.line_numbers) >= kept.count(b"\n")
        stamped = [{"dsjax": f"1:model:settings-8:{key:016x}"} | record for key, record in records.items()]
        assert read(path) == {record["id"]: record for record in stamped}
        assert contents.line_numbers.keys() == records.keys()
        assert contents.error_keys == {key for key, record in records.items() if "error" in record}


class PanicException(BaseException):
    """Like the exception that a Rust extension raises."""


@pytest.mark.parametrize("error_type", [OverflowError, PanicException])
@pytest.mark.parametrize("method", ["__init__", "accept", "require_no_failure"])
def test_an_exception_from_one_row_becomes_its_record(run, tmp_path, monkeypatch, method, error_type):
    run(stories(12), "clean.jsonl")
    original = getattr(Sampling, method)

    def fail_for_one_row(request, *arguments, **keywords):
        result = original(request, *arguments, **keywords)
        if request.options.top_k == 7:
            raise error_type("injected")
        return result

    monkeypatch.setattr(Sampling, method, fail_for_one_row)
    body = {"prompt": "a", "top_k": 7, "n": 2}
    assert run([*stories(12)[:3], body | {"id": "own"}, *stories(12)[3:], {"custom_id": "c", "body": body}]).errors == 2
    records = read(tmp_path / "out.jsonl")
    assert records.pop("own")["error"] == f"line 4: {error_type.__name__}: injected"
    assert records.pop("c")["error"] == {"code": "server_error", "message": f"line 14: {error_type.__name__}: injected"}
    assert records == read(tmp_path / "clean.jsonl")


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_a_failure_of_the_engine_is_no_rows_error(run, llm, tmp_path, monkeypatch, error_type):
    def fail_step(_):
        raise error_type("injected")

    call_after_write(monkeypatch, 2, lambda: monkeypatch.setattr(llm("demo").engine.runner, "run", fail_step))
    with pytest.raises(error_type, match="injected"):
        run(stories(12))
    monkeypatch.undo()
    assert run().errors == 0
    assert len(read(tmp_path / "out.jsonl")) == 12


@pytest.mark.parametrize(("prompts", "exit_code"), [(["", ""], 1), (["", "a"], 0), ([], 0)])
def test_the_exit_status_is_1_if_every_row_fails(llm, tmp_path, monkeypatch, prompts, exit_code):
    source, demo = write(tmp_path / "in.jsonl", [{"prompt": text, "max_tokens": 1} for text in prompts]), llm("demo")
    monkeypatch.setattr(dsjax, "load", lambda: demo)
    monkeypatch.setattr(sys, "argv", ["dsjax", "batch", str(source), str(tmp_path / "out.jsonl")])
    with pytest.raises(SystemExit) as raised:
        cli.main()
    message = f"dsjax: every row failed; see the error field of each row in {tmp_path / 'out.jsonl'}"
    assert raised.value.code == (message if exit_code else 0)  # `sys.exit` gives status 1 for a string
    assert len(read(tmp_path / "out.jsonl")) == len(prompts)


def test_mistaken_paths(run, tmp_path):
    with pytest.raises(dsjax.BatchError, match="does not exist"):
        run()
    for out, message in [("in.jsonl", "is the input"), (".", "not a regular file"), ("absent/out", "cannot write")]:
        with pytest.raises(dsjax.BatchError, match=message):
            run(stories(1), out)
    with (
        closing(BatchJob(tmp_path / "in.jsonl", tmp_path / "out.jsonl")),
        pytest.raises(dsjax.BatchError, match="another dsjax"),
    ):
        run()


def test_a_models_identity_follows_its_contents(tmp_path):
    def identity(folder):
        return Source.find(folder).identities(Source.find(folder).config())[1]

    tuned = tiny.edited_copy(DEMO, tmp_path / "tuned", lambda tensors: tensors["norm.weight"].fill(1))
    shutil.copy(DEMO / "tokenizer.json", tuned)
    assert identity(shutil.copytree(DEMO, tmp_path / "moved")) == identity(DEMO) != identity(tuned)
    assert Source(DEMO).identities(Source(DEMO).config())[0] == "90bba1ff500f9b6b"  # as stored output has it


def test_the_model_digest_covers_every_weight(tmp_path):
    """One value in the last embedding row, as when a special token is initialized."""

    def edit(tensors):
        tensors["embed.weight"][-1, -1] += 1

    def compute_digests(directory):
        shutil.copy(DEMO / "tokenizer.json", directory)
        source = Source.find(directory)
        return [source.identities(source.config(), read_all_bytes=flag)[0] for flag in (False, True)]

    original, edited = tiny.edited_copy(DEMO, tmp_path / "copy"), tiny.edited_copy(DEMO, tmp_path / "edited", edit)
    (sampled, exact), (edited_sampled, edited_exact) = map(compute_digests, (original, edited))
    assert sampled == edited_sampled
    assert exact == Source(DEMO).identities(Source(DEMO).config(), read_all_bytes=True)[0] != edited_exact


def test_a_full_disk_is_a_clear_error_and_resumes(run, tmp_path):
    """A limit on file size fails a write part of the way through, as a full disk does."""
    run(stories(40), "whole.jsonl")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(
            dsjax.BatchError, match=r"cannot write .*out\.jsonl: File too large; .* run again to resume"
        ):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < run().resumed < 40
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "whole.jsonl")


def wait_for_size(path, size, process):
    deadline = time.monotonic() + 300
    while not path.exists() or path.stat().st_size < size:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(("rows", "kills"), [(1500, 2), pytest.param(10_000, 5, marks=pytest.mark.full)])
def test_a_run_that_is_killed_again_and_again(tmp_path, rows, kills):
    source, out, rng = write(tmp_path / "in.jsonl", stories(rows)), tmp_path / "out.jsonl", random.Random(0)
    unbroken = run_command("batch", source, tmp_path / "whole.jsonl", *FLAGS)
    assert (unbroken.returncode, unbroken.stdout, "tokens/s" in unbroken.stderr) == (0, "", True)
    for kill, share in enumerate(sorted(rng.uniform(0.05, 0.8) for _ in range(kills))):
        with subprocess.Popen([*COMMAND, "batch", source, out, *FLAGS], stderr=subprocess.DEVNULL) as process:
            before = out.stat().st_size if kill else 0
            wait_for_size(out, max(before + 1000, share * (tmp_path / "whole.jsonl").stat().st_size), process)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        if kill % 2 == 0:  # as if the kill had come in the middle of a line
            out.write_bytes(out.read_bytes()[: -rng.randrange(2, 60)])
    assert run_command("batch", source, out, *FLAGS).returncode == 0
    assert len(read(out)) == rows
    assert read(out) == read(tmp_path / "whole.jsonl")


@pytest.mark.full
def test_memory_does_not_follow_the_rows(tmp_path):
    measure = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    peaks = []
    for index, rows in enumerate((10_000, 10_000, 100_000)):  # the first run fills the compilation caches
        arguments = [
            "batch",
            write(tmp_path / "in.jsonl", stories(rows)),
            tmp_path / f"{index}.jsonl",
            "--dtype",
            "float32",
        ]
        peaks.append(
            int(
                subprocess.check_output(
                    [sys.executable, "-c", measure, *COMMAND, *arguments], stderr=subprocess.DEVNULL
                )
            )
        )
    print(f"peak memory in kB: {peaks}")
    assert peaks[2] <= 1.1 * peaks[1]


def test_chats_and_schemas(run, llm, tmp_path):
    messages, form = [{"role": "user", "content": "Long ago"}], json_schema({"enum": ["yes", "no"]})
    rows = [
        {"id": "chat", "messages": messages, "seed": 1},
        {"id": "schema", "prompt": "Long ago", "response_format": form, "max_tokens": 20},
        {"custom_id": "openai", "url": "/v1/chat/completions", "body": {"messages": messages, "seed": 1}},
    ]
    assert run(rows).errors == 0
    out, [reply] = read(tmp_path / "out.jsonl"), llm("demo").chat(messages, seed=1, max_tokens=6)
    assert out["chat"]["message"] == out["openai"]["response"]["body"]["choices"][0]["message"] == reply.message
    assert json.loads(out["schema"]["text"]) in ("yes", "no")


def test_a_resumed_run_keeps_the_first_runs_max_context(run, llm, tmp_path, monkeypatch):
    """The default `max_context` follows free memory, so it can differ between two runs of one command."""
    engine = llm("demo").engine
    rows = [
        {"id": name, "prompt_token_ids": [5] * prompt_length, "max_tokens": max_tokens, "ignore_eos": True}
        for name, prompt_length, max_tokens in [("fits", 4, 4), ("long_output", 4, 12), ("long_prompt", 12, 1)]
    ]

    def run_with_small_context(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(engine.intake, "max_context", 8)
            return run(*arguments)

    run_with_small_context(rows, "small.jsonl")
    run_with_small_context(stories(1), "grown.jsonl")
    run([*stories(1), *rows], "grown.jsonl")
    assert {row["id"]: read(tmp_path / "grown.jsonl")[row["id"]].get("token_ids") for row in rows} == {
        row_id: record.get("token_ids") for row_id, record in read(tmp_path / "small.jsonl").items()
    }

    run(stories(1), "shrunk.jsonl")
    run_with_small_context([*stories(1), *rows], "shrunk.jsonl")
    records = read(tmp_path / "shrunk.jsonl")
    assert records["fits"]["token_ids"] == read(tmp_path / "small.jsonl")["fits"]["token_ids"]
    for row_id in ("long_output", "long_prompt"):
        assert "max_context=8, but this batch began with max_context=512" in records[row_id]["error"]
