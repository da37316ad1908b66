import pytest
import torch

import checksame


@pytest.fixture
def ranks(dump, sglang_file):
    def write(parts, dims=None):
        files = {}
        for rank, part in enumerate(parts):
            files |= sglang_file(part, dims, len(parts), step=0, rank=rank, name="x")
        return dump(files)

    return write


def test_shards_are_joined(ranks, randn):
    whole, dims = randn(3, 4, 8), "t h[tp] d # ep:replicated"
    assert "2 ranks joined along axis 1" in str(
        checksame.assert_same(ranks([whole]), ranks(whole.chunk(2, 1), dims))
    )
    assert checksame.diff(ranks(whole.chunk(4, 1), dims), ranks(whole.chunk(2, 1), dims), exact=True).ok
    assert checksame.diff(ranks([whole]), ranks(whole.chunk(2, 1)[::-1], dims)).verdict == "fail"


def test_partial_results_are_summed(ranks, randn):
    whole, part = randn(3, 64), randn(3, 64, seed=1)
    assert checksame.diff(ranks([whole]), ranks([part, whole - part], "t h[tp:partial]")).ok
    assert checksame.diff(ranks([whole]), ranks([part, whole], "t h[tp:partial]")).verdict == "fail"
    assert checksame.diff(ranks([whole]), ranks([part, whole - part])).verdict == "fail"  # never guessed
    assert checksame.diff(ranks([whole]), ranks([part, whole - part]), shard="x=sum").ok


def test_every_replica_is_checked(ranks, randn):
    x, stray = randn(3, 64), randn(3, 64, seed=1)
    assert checksame.diff(ranks([x]), ranks([x, x, x], "t h")).ok
    for a, b in [([x], [x, x, stray]), ([x, x, stray], [x]), ([x, x, stray], [x, x])]:
        assert checksame.diff(ranks(a), ranks(b)).first_divergence.comparison.key.rank == 2
    alike = [ranks([x, stray], "t h # tp:replicated") for _ in "ab"]
    assert checksame.diff(*alike).verdict == "fail"


def test_the_axis_is_found_from_the_shapes(dump, randn):
    whole = randn(3, 64)
    shards = {f"rank{rank}/x.pt": part for rank, part in enumerate(whole.chunk(2, 1))}
    assert checksame.diff(dump({"rank0/x.pt": whole}), dump(shards), exact=True).ok


def test_a_lost_rank_is_missing(dump):
    run = {f"rank{rank}/layer{n}.pt": torch.ones(2) for rank in range(2) for n in range(2)}
    for lost in ("rank1/layer1", "rank1", "rank0"):
        report = checksame.diff(
            dump(run), dump({name: x for name, x in run.items() if not name.startswith(lost)})
        )
        assert (report.verdict, report.first_divergence) == ("fail", None)


def test_a_lost_replica_is_missing_against_a_single_rank(dump):
    run = {f"rank{rank}/layer{n}.pt": torch.ones(2) for rank in range(2) for n in range(2)}
    single = dump({f"layer{n}.pt": torch.ones(2) for n in range(2)})
    assert checksame.diff(single, dump(run)).ok
    del run["rank1/layer1.pt"]
    assert checksame.diff(single, dump(run)).verdict == "fail"
