import pytest
import torch

from checksame.backends.kernel import Backend
from checksame.mutants.catalogue import mutants
from checksame.mutants.model import Model
from checksame.mutants.rivals import run_suite
from checksame.mutants.suites import SUITES, plain
from checksame.problem import Case, Request

CPU = torch.device("cpu")
CASE = Case(
    (Request(3, 70), Request(1, 41, prefix=32)),
    q_heads=4,
    kv_heads=2,
    dtype="bf16",
    page_size=64,
    values="sharp",
)


def accepting(kernel, case=CASE):
    backend = Backend("kernel", kernel(), CPU)
    return {name for name, suite in SUITES.items() if suite.accepts(backend, suite.recipe(plain(case), CPU))}


def test_each_accepts_a_right_kernel():
    assert accepting(Model) == set(SUITES)


def test_a_fault_that_single_requests_share_passes_only_flashinfers():
    class Halved(Model):
        def v_scale(self, batch, work):
            return 0.1

    assert accepting(Halved) == {"flashinfer"}


def test_each_rejects_a_fault_in_paging():
    class FirstPage(Model):
        def page_ids(self, batch, work, cache):
            return work.pages * 0

    assert accepting(FirstPage) == set()


def test_only_flashmlas_has_nan_in_unused_slots():
    assert set(SUITES) - accepting(mutants(["page-tail-times-zero"])[0].kernel) == {"flashmla"}


def test_only_scattered_pages_show_a_kernel_that_ignores_the_table():
    class Consecutive(Model):
        def page_ids(self, batch, work, cache):
            return (work.pages[0] + torch.arange(len(work.pages))) % len(cache)

    assert accepting(Consecutive, Case((Request(1, 99),), q_heads=2)) == {"flashinfer", "ktransformers"}


def test_the_recipes():
    made = {name: suite.recipe(plain(CASE), CPU) for name, suite in SUITES.items()}
    assert (made["flashinfer"].batch.case.kv_lens, made["flashinfer"].batch.dtype) == (
        (70, 70),
        torch.float16,
    )
    for name, example in made.items():
        size = 0.1 if name == "flashmla" else 1
        for tensor in (example.batch.q, *example.batch.unpaged()):
            assert float(tensor.float().std()) == pytest.approx(size, rel=0.1)


def test_a_crash_is_a_catch_and_the_suite_goes_on():
    chosen = mutants(["dies-on-odd-pages", "dim-72-cut-to-64", "empty-row-lse-positive"])
    assert set(run_suite("ktransformers", chosen, 40, 0, CPU)) == {"dies-on-odd-pages", "dim-72-cut-to-64"}
