import json
import math
import shlex

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.cli.main import app
from checksame.models import WELL_KNOWN
from checksame.models.suites import checked_cases, timed_cases

CONFIG = {"model_type": "gemma2", "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
CONFIG |= {"sliding_window": 400, "attn_logit_softcapping": None}


@checksame.backend(window=True)
def ignores_the_window(batch):
    k, v = (x.float().split(batch.case.kv_lens) for x in batch.unpaged())
    rows = []
    for q, keys, values in zip(batch.q.float().split(batch.case.qo_lens), k, v, strict=True):
        scores = (q.transpose(0, 1) @ keys.permute(1, 2, 0)) * batch.sm_scale
        later = scores.new_ones(scores.shape[1:]).triu(len(keys) - len(q) + 1).bool()
        rows.append(
            (scores.masked_fill(later, -math.inf).softmax(-1) @ values.transpose(0, 1)).transpose(0, 1)
        )
    return torch.cat(rows).to(batch.dtype)


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(app, shlex.split(words))


def test_check_reaches_past_the_models_window_and_says_how_to_repeat(run, tmp_path):
    result = run(f"check --model . --tp 2 -b {__file__}:ignores_the_window --in-process --device cpu")
    failed = {line.split()[2] for line in result.stdout.splitlines() if line.startswith("FAIL ")}
    assert failed == {"window/decode-past-the-mask:", "window/prefill-past-the-mask:"}, result.output
    assert "2/1 heads" in result.stdout
    again = result.stdout.partition("again: checksame ")[2].splitlines()[0]
    assert "1 failed" in run(f"{again} --in-process --device cpu").stdout


def test_bench_times_the_models_layers(run, tmp_path):
    result = run("bench decode-8x512 --model config.json -b torch --device cpu --repeats 1 --json b.json")
    assert result.exit_code == 0, result.output
    assert "window/decode-8x512" in result.stdout
    assert "global/decode-8x512" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check --tp 2", "--tp needs --model"),
        ("fuzz --model . --tp 3", "these numbers can: 1, 2, 4"),
        ("check pages --model .", "none is named 'pages'"),
        ("bench --model absent.json", "cannot read absent.json"),
    ],
)
def test_a_wrong_choice_is_refused(run, words, message):
    result = run(words)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_the_cases_of_a_layer_keep_all_its_settings():
    for layer in WELL_KNOWN:
        expected = layer.case([checksame.Request(1, 1)])
        for case in (*checked_cases(layer, long=True), *timed_cases(layer)):
            assert all(getattr(case, key) == getattr(expected, key) for key in layer.settings)
