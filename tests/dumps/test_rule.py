import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import checksame


@pytest.fixture(scope="module")
def compare(dump):
    def run(a, b, **options):
        return checksame.diff(dump({"x.pt": a}), dump({"x.pt": b}), **options).comparisons[0]

    return run


@pytest.fixture
def layers(dump, randn, noisy):
    """A run whose layers are off by the given errors, step by step."""

    def write(*steps, seed=99):
        errors = {(step, n): error for step, row in enumerate(steps) for n, error in enumerate(row)}
        return dump(
            {f"step{s}/layer{n}.pt": noisy(randn(4, 64, seed=n), e, seed) for (s, n), e in errors.items()}
        )

    return write


def test_drift_passes_and_a_jump_fails(layers):
    clean = layers([0] * 5)
    report = checksame.assert_same(clean, layers([0, 0.01, 0.025, 0.06, 0.15]))
    assert [item.status for item in report.comparisons] == ["identical", *["rounding"] * 2, *["drifted"] * 2]
    assert checksame.diff(clean, layers([0, 0.01, 0.01, 0.05, 0.05])).first_divergence.layer == 3
    assert checksame.diff(clean, layers([0.2] * 5)).first_divergence.layer == 0


@pytest.mark.parametrize("ramp", [[0.07, 0.3, 0.6, 0.6], [0.07, 0.15, 0.3, 0.6]])
def test_the_limit_does_not_climb_to_unrelated_rows(layers, ramp):
    assert checksame.diff(layers([0] * 4), layers(ramp)).verdict == "fail"


def test_drift_starts_afresh_but_a_tensor_remembers_its_own(layers):
    clean, prefill = layers([0] * 3, [0] * 3), [0.05, 0.1, 0.2]
    assert checksame.diff(clean, layers(prefill, [0, 0, 0.35])).ok
    assert not checksame.diff(clean, layers(prefill, [0, 0, 0.5])).ok
    assert checksame.diff(clean, layers(prefill, [0.2, 0, 0])).first_divergence.step == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(4096, 64), (4096 * 64,)])
def test_one_garbage_token_among_4096(compare, randn, noisy, dtype, shape):
    a = randn(4096, 64, dtype=torch.float64)
    b = noisy(a, torch.finfo(dtype).eps / 16)
    assert compare(a.to(dtype).view(shape), b.to(dtype).view(shape)).status == "rounding"
    b[3001] = randn(64, seed=5)
    item = compare(a.to(dtype).view(shape), b.to(dtype).view(shape))
    assert (item.reason, item.details.failing_rows) == ("jump", 1)
    assert item.details.element[0] // (64 if len(shape) == 1 else 1) == 3001


def test_the_tail_of_many_rows_is_a_suspect_but_a_stray_row_or_a_head_fails(compare, randn, noisy):
    a = randn(512, 8, 64)
    spread = 0.01 * (0.75 * randn(512, 8, 1, seed=3).double().clamp(max=3)).exp()
    spread[7, 3] = 0.18
    assert compare(a, noisy(a, spread)).suspect
    for rows in [(7, 3), (slice(None), 3)]:
        errors = torch.full_like(spread, 0.01)
        errors[rows] = 0.18
        assert compare(a, noisy(a, errors)).status == "diverged"


def test_one_element_of_a_long_row(compare, randn, noisy):
    a = randn(8, 4096)
    b = noisy(a, 0.003)
    b[5, 77] += 2
    item = compare(a, b)
    assert (item.reason, item.details.element) == ("spike", [5, 77])


def test_fp32_dumps_are_held_to_the_precision_they_were_computed_in(compare, randn, noisy):
    exact, rounded = randn(8, 64, dtype=torch.float32), randn(8, 64)
    assert compare(rounded.float(), noisy(rounded, 0.005).float()).status == "rounding"
    assert compare(exact, noisy(exact, 0.005)).status == "diverged"
    assert compare(exact, noisy(exact, 0.005), precision="bf16").status == "rounding"
    assert compare(torch.arange(200.0), torch.arange(200.0) * 1.005).status == "diverged"


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1e-30), ("bfloat16", 1e30), ("float64", 1e200)])
def test_extreme_magnitudes(compare, randn, noisy, dtype, scale):
    a = randn(4, 64, dtype=torch.float64)
    a, near, far = ((noisy(a, error) * scale).to(getattr(torch, dtype)) for error in (0, 1e-14, 0.5))
    assert compare(a, near).status in ("identical", "rounding")
    assert compare(a, far).details.rel_l2 == pytest.approx(0.45, abs=0.05)


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.bfloat16).min])
def test_a_mask_hides_nothing(compare, randn, mask):
    a, b = randn(4, 64), randn(4, 64, seed=1)
    a[:, 32:] = b[:, 32:] = mask
    assert compare(a, a.float()).status == "identical"
    assert compare(a, b).status == "diverged"


def test_nan_and_infinity(dump, compare, randn):
    a = randn(4, 64)
    a[1, 2] = torch.nan
    report = checksame.assert_same(dump({"x.pt": a}), dump({"x.pt": a}))
    assert "NaN first appears in both A and B at x, element [1, 2]" in str(report)
    later = checksame.diff(dump({"x.pt": a, "y.pt": a[0]}), dump({"x.pt": a, "y.pt": a[1]}))
    assert "on one side only first appears at y" in str(later)
    for value in (torch.nan, torch.inf):
        b = a.clone()
        b[3, 4] = value
        for options in ({}, {"atol": 1e9}):
            item = compare(a, b, **options)
            assert (item.reason, item.details.element, item.details.non_finite) == (
                "non-finite",
                [3, 4],
                (0, 1),
            )


def test_integers_and_plain_values_compare_exactly(compare):
    big = torch.tensor([1 << 60, 5])
    assert compare(big, big + torch.tensor([1, 0]), atol=10).details.b == (1 << 60) + 1
    assert compare(big[1:], big[1:].int()).status == "identical"
    for a, b in [(True, False), ("x", "y"), (None, torch.ones(1)), (0.5, 0.6), (torch.tensor(1.0), 2.0)]:
        assert compare(a, b).status == "diverged"


FLOATS = st.lists(st.floats(-4, 4, width=16) | st.sampled_from([math.inf, -math.inf]), min_size=3, max_size=3)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(FLOATS, FLOATS, st.sampled_from([0, 0.5, 2]), st.sampled_from([0, 0.5, 4]))
def test_tolerances_mean_what_they_do_in_torch(compare, a, b, rtol, atol):
    a, b = torch.tensor(a, dtype=torch.float64), torch.tensor(b, dtype=torch.float64)
    details = compare(a, b, rtol=rtol, atol=atol).details
    assert (details.mismatches if details else 0) == (~torch.isclose(a, b, rtol=rtol, atol=atol)).sum()


def test_a_tolerance_by_name(dump):
    a, b = (dump({f"{name}.pt": torch.full((2,), value) for name in "qk"}) for value in (1.0, 1.5))
    assert checksame.diff(a, b, atol=["0.1", "k=1"]).first_divergence.name == "q"
    assert checksame.diff(a, b, atol={"*": 0.1, "k": 1, "q": 0.5}).ok


def test_a_baseline_sets_the_noise_floor(layers):
    clean = layers([0, 0])
    assert checksame.diff(clean, layers([0.3, 0.3]), baseline=layers([0.2, 0.2], seed=7)).ok
    quiet, faulty = layers([0.003, 0.003], seed=7), layers([0.003, 0.022])
    assert checksame.diff(clean, faulty).ok
    for a, b in [(clean, faulty), (faulty, clean)]:
        assert checksame.diff(a, b, baseline=quiet).first_divergence.layer == 1


def test_figures(compare):
    a, b = torch.tensor([[1.0, 2.0], [3.0, -4.0]]).half(), torch.tensor([[1.0, 2.0], [3.0, -5.0]]).half()
    found = compare(a, b).details
    assert (found.row, found.a, found.b, found.max_abs, found.max_rel, found.max_ulps) == (
        [1],
        -4,
        -5,
        1,
        0.2,
        256,
    )
    assert found.rel_l2 == pytest.approx(39**-0.5)
    assert found.cosine == pytest.approx(34 / (30 * 39) ** 0.5)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda x: x * 0.5, "constant factor, 0.5"),
        (lambda x: x * math.log(2), "(ln 2)"),
        (lambda x: x + 3, "plus a constant, 3"),
        (lambda x: x.roll(1, 0), "shifted by one row along axis 0: B[i] = A[i - 1]"),
        (lambda x: x[:, [0, 2, 1, 3]], "heads are permuted along axis 1: B's 1 is A's 2"),
        (lambda x: x.unflatten(-1, (2, 32)).flip(-2).flatten(-2), "heads of 32 channels are permuted"),
        (torch.zeros_like, "B is all zeros"),
        (lambda x: torch.cat([x[:9], x[9:].flip(-1)]), "only at 9..11 of axis 0"),
    ],
)
def test_patterns(compare, randn, change, pattern):
    a = randn(12, 4, 64)
    assert pattern in compare(a, change(a)).details.patterns[0]


def test_noise_has_no_pattern(compare, randn):
    assert compare(randn(12, 4, 64), randn(12, 4, 64, seed=1)).details.patterns == []


def test_steps_after_a_fork_are_set_aside(dump, randn):
    def run(ids):
        files = {f"step{step}/input_ids.pt": torch.tensor([token]) for step, token in enumerate(ids)}
        return dump(
            files | {f"step{step}/layer0.pt": randn(1, 8, seed=token) for step, token in enumerate(ids)}
        )

    report = checksame.diff(run([1, 2, 3]), run([1, 7, 8, 9]))
    assert (report.verdict, report.counts["diverged"], report.missing) == ("fail", 1, [])
    assert "token ids fork at step 1, input_ids: 2 in A, 7 in B" in str(report)


def test_ids_that_were_saved_as_floats_must_be_equal(dump):
    a, b = (dump({"input_ids.pt": torch.tensor([7.0, last])}) for last in (50000.0, 50001.0))
    assert checksame.diff(a, b).verdict == "fail"


def test_a_common_factor_is_no_drift(dump, randn, noisy):
    x = randn(8, 64)
    base = dump({"x.pt": x})
    assert checksame.diff(base, dump({"x.pt": noisy(x, 0.05)})).ok
    assert checksame.diff(base, dump({"x.pt": x * 1.05})).first_divergence.comparison.reason == "factor"


def test_a_long_tail_is_a_suspect_but_a_garbage_token_or_a_plateau_fails(dump, randn, noisy):
    a = randn(512, 8, 64)
    clean = dump({"layer0.pt": a, "layer1.pt": a})

    def second_layer(rows, errors):
        spread = torch.full((512, 8, 1), 0.004, dtype=torch.float64)
        spread[rows] = torch.tensor(errors, dtype=torch.float64)[:, None]
        drifted = {"layer0.pt": noisy(a, 0.06), "layer1.pt": noisy(a, spread)}
        return checksame.diff(clean, dump(drifted)).comparisons[1]

    scattered, ladder = (slice(0, 480, 80), 3), [0.07, 0.09, 0.12, 0.2, 0.3, 0.4]
    item = second_layer(scattered, ladder)
    assert (item.suspect, item.error > item.allowance.limit) == (True, True)
    assert second_layer((77, slice(0, 6)), ladder).status == "diverged"
    assert second_layer(scattered, [0.4] * 6).status == "diverged"


def test_unrelated_rows_fail_whatever_the_drift_and_the_doubt_is_told(layers):
    first = checksame.diff(layers([0] * 3), layers([0.1, 0.3, 2])).first_divergence
    assert (first.layer, "only recomputing the call tells" in first.comparison.message) == (2, True)


def test_one_of_many_merged_heads(compare, randn, noisy):
    a = randn(4, 128 * 128)
    b = noisy(a, 0.003)
    assert compare(a, b).status == "rounding"
    b[2, 640:768] = 0
    item = compare(a, b)
    assert (item.status, item.details.row, "channels from 640" in item.message) == ("diverged", [2], True)


def test_an_lse_carries_the_rounding_of_16_bit_weights(dump, randn, noisy):
    lse = 5 + randn(16, 8, dtype=torch.float32)

    def diff(out, other_lse):
        return checksame.diff(
            dump({"out.pt": out, "lse.pt": lse}), dump({"out.pt": out, "lse.pt": other_lse})
        )

    assert diff(randn(16, 8, 64), noisy(lse, 4e-4)).ok
    assert not diff(randn(16, 8, 64), lse * 1.01).ok
    assert "give --precision" in str(diff(randn(16, 8, 64, dtype=torch.float32), noisy(lse, 4e-4)))
