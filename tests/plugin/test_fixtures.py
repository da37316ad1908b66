import torch

OWN_TESTS = """
import checksame, mine, pytest
from hypothesis import given, settings, strategies as st

def test_batch(checksame_batch, checksame_device):
    batch = checksame_batch(requests=[(1, 32), (3, 20)], kv_heads=2, dtype="bfloat16")
    assert batch.q.device == checksame_device
    checksame.assert_attention(mine.attend(batch), batch)

@pytest.mark.checksame_cases("pages/decode-edges", "pages/hnd")
def test_named(checksame_check, checksame_case):
    checksame_check(mine.short, checksame_case)

@settings(max_examples=4, deadline=None)
@given(st.sampled_from(["HND", "NHD"]))
def test_a_declined_example_does_not_skip_the_others(checksame_check, layout):
    checksame_check(mine.attend, checksame.Case([checksame.Request(1, 9)], layout=layout))

@pytest.mark.checksame_needs("torch")
def test_peer_is_here(): ...

@pytest.mark.checksame_needs("flashmla")
def test_peer_is_missing(): ...

@pytest.mark.checksame_needs("gpu")
def test_gpu(): ...
"""


def test_users_own_tests(run, project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (project / "test_own.py").write_text(OWN_TESTS)
    output = run("-rfs", "--strict-markers").output
    assert "1 failed, 3 passed, 3 skipped" in output
    assert "FAILED test_own.py::test_named[pages/decode-edges]" in output
    assert "leaves out the newest key" in output
    assert "backend flashmla is unavailable: needs a CUDA device" in output
    assert "1 failed, 3 passed, 1 skipped, 2 errors" in run("--checksame-require").output
