"""The tables of block sizes, and the search that tunes them."""

import types

import pytest

import dsjax
from dsjax.analysis import tune
from dsjax.model.checks.compare import Outcome
from dsjax.ops.dispatch import Backend, select_backend
from dsjax.ops.gpu.config import BLOCK_SIZE_CHOICES, GENERATIONS, GpuConfig, get_tuned_table_path

H100 = GpuConfig.create(90, 132)
ENTRY = "experts_fp4_decode"


@pytest.mark.parametrize("capability", GENERATIONS)
def test_every_table_has_the_same_entries_and_valid_values(capability):
    table = GpuConfig.create(capability, 100).table
    assert [(entry, list(dict(sizes))) for entry, sizes in table] == [(e, list(dict(s))) for e, s in H100.table]
    assert all(value in BLOCK_SIZE_CHOICES[key] for _, sizes in table for key, value in sizes)


@pytest.mark.gpu_compiler
def test_a_tuned_table_is_used_on_its_kind_of_gpu_only(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    tuned = H100.replace_entries({ENTRY: {**H100.get_block_sizes(ENTRY), "num_stages": 6}})
    path = get_tuned_table_path("NVIDIA H100 80GB HBM3")
    path.parent.mkdir(parents=True)
    path.write_text(tuned.format_table())
    for kind, expected in (("NVIDIA H100 80GB HBM3", tuned), ("NVIDIA H200", H100)):
        device = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=132, device_kind=kind)
        assert select_backend(device).gpu == expected


def test_a_table_may_be_partial_and_saved_on_windows(tmp_path):
    (path := tmp_path / "table.toml").write_bytes(f"\ufeff[{ENTRY}]\r\nnum_stages = 6\r\n".encode())
    assert H100.load_overrides(path).get_block_sizes(ENTRY) == {**H100.get_block_sizes(ENTRY), "num_stages": 6}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[", "cannot read the block sizes"),
        ("experts = {}", "experts is not a table of block sizes"),
        (f"{ENTRY} = 3", "is not a table"),
        (f"{ENTRY}.rows = 64", "has no key rows"),
        (f"{ENTRY}.block_rows = 48", r"block_rows must be one of \(16, .*not 48"),
        (f"{ENTRY}.split_k = true", "not True"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, cause):
    (path := tmp_path / "table.toml").write_text(text)
    with pytest.raises(dsjax.InputError, match=cause) as error:
        H100.load_overrides(path)
    assert str(path) in str(error.value)


@pytest.mark.gpu_compiler
def test_the_search_finds_the_fastest_sizes_that_fit_and_are_correct(monkeypatch):
    """In this simulation more rows, bytes and stages are faster, but 256 rows are wrong and 6 stages too large."""

    class SimulatedTimer:
        def __init__(self, call):
            self.call = call

        def compile_program(self, backend):
            if (sizes := backend.gpu.get_block_sizes(ENTRY))["num_stages"] == 6:
                raise dsjax.CapacityError("shared memory")
            return sizes

        def compute_result(self, sizes):
            return sizes["block_rows"] == 256

        def measure_seconds(self, sizes):
            return 1 / (sizes["block_rows"] * sizes["block_bytes"] * sizes["num_stages"])

    monkeypatch.setattr(tune, "CallTimer", SimulatedTimer)
    monkeypatch.setattr(tune, "compute_call_cost", lambda call: 1)
    monkeypatch.setattr(tune, "compare_results", lambda call, actual, expected: Outcome("", actual != expected, 0))
    calls, backend = [types.SimpleNamespace(find_table_entries=lambda gpu: [ENTRY])], Backend("gpu", "cuda", H100)
    [entry] = tune.tune_block_sizes(calls, backend, timeout=1000)
    assert entry.sizes == {**H100.get_block_sizes(ENTRY), "block_rows": 128, "block_bytes": 512, "num_stages": 5}
    assert list(tune.tune_block_sizes(calls, backend, timeout=0)) == [(ENTRY, H100.get_block_sizes(ENTRY), None, None)]
