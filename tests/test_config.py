"""Validation of config.json and generation_config.json."""

import math

import pytest

import dsjax
from dsjax.config import parse_config
from dsjax.serve.options import SamplingOptions
from tests import tiny


@pytest.mark.parametrize(
    ("generation", "options", "expected"),
    [
        ({"do_sample": False}, {}, 0),
        ({"do_sample": False, "temperature": 0.7}, {}, 0),
        ({"do_sample": False}, {"temperature": 0.5}, 0.5),
        ({"do_sample": True, "temperature": 0.7}, {}, 0.7),
        ({"do_sample": None}, {}, 1),
    ],
)
def test_do_sample_sets_the_default_temperature(generation, options, expected):
    assert SamplingOptions.of(parse_config(tiny.SETTINGS["v4"], generation), options).temperature == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("do_sample", "false"),
        ("eos_token_id", 1.5),
        ("eos_token_id", "1"),
        ("eos_token_id", [1, -1]),
        ("temperature", math.nan),
        ("top_k", 0.5),
        ("top_p", 0),
        ("min_p", [0]),
        ("repetition_penalty", -1),
    ],
)
def test_an_invalid_generation_value_names_its_file_and_key(key, value):
    with pytest.raises(dsjax.CheckpointError, match=rf"^generation_config\.json is not valid: {key} must be"):
        parse_config(tiny.SETTINGS["v4"], {key: value})


def iterate_corruptions(settings, value):
    """Yields the key and a copy of `settings` for each number or boolean that is replaced by `value`."""
    for key, original in settings.items():
        if isinstance(original, dict):
            yield from ((name, settings | {key: nested}) for name, nested in iterate_corruptions(original, value))
        elif isinstance(original, int | float):
            yield key, settings | {key: value}


@pytest.mark.parametrize("family", tiny.SETTINGS | tiny.DRAFTING)
@pytest.mark.parametrize("value", [math.nan, math.inf, -1, "false"])
def test_an_invalid_config_value_is_rejected_unless_it_is_unused(family, value):
    settings, rejected_keys = (tiny.SETTINGS | tiny.DRAFTING)[family], set()
    for key, corrupted in iterate_corruptions(settings, value):
        try:
            config = parse_config(corrupted)
        except dsjax.CheckpointError as error:
            rejected_keys |= {key} if key in str(error) else {None}
        else:
            assert config == parse_config(settings), key
    assert "routed_scaling_factor" in rejected_keys
    assert None not in rejected_keys, "a message does not name its key"
