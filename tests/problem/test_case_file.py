import json
from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given

from checksame import ChecksameError
from checksame.backends import Contract
from checksame.problem import Case, Request, Rope
from checksame.problem.case import FEATURES
from checksame.problem.case_file import from_table, read_cases, to_table, to_toml
from checksame.problem.named import named_cases, select
from checksame.problem.size import CPU_FLOPS, flops, require_room
from checksame.strategies import cases

EVERYTHING = Contract(head_dims=(64, (192, 128)), **dict.fromkeys(FEATURES, True))
CPU = torch.device("cpu")
MANY = "{ queries = 1, keys = 1, repeat = 1000000 }"
ONE = "requests = [[1, 5]]\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("cases") / "mine.toml"

    def read_text(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_cases(path)

    return read_text


@given(cases(contract=EVERYTHING, options_at_once=6))
def test_a_case_survives_toml_and_json(read, case):
    case = replace(case, name='a "name"\\\n\x7f\U0001f600')
    assert read(to_toml(case)) == [case]
    assert from_table(json.loads(json.dumps(to_table(case)))) == case
    assert case.features <= set(FEATURES) <= {item.name for item in fields(Contract)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_files_are_read_as_people_type_them(read, encoding):
    text = '# né\r\nDType = "BFloat16"\r\npage-size = 8\r\nlayout = "hnd"\r\nsm_scale = 1\r\nrope = true\r\n'
    text += "requests = [[2, 9], { Queries = 1, keys = 4, repeat = 2 }]\r\n"
    requests = (Request(2, 9), Request(1, 4), Request(1, 4))
    want = Case(requests, "mine", dtype="bf16", page_size=8, layout="HND", sm_scale=1.0, rope=Rope())
    assert read(text, encoding) == [want]


def test_case_tables_take_the_files_keys_as_defaults(read):
    first, second = read(f'{ONE}q_heads = 4\n[[case]]\nname = "a"\n[[case]]\nq_heads = 2\n')
    assert [(case.name, case.q_heads) for case in (first, second)] == [("mine/a", 4), ("mine/2", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE + "pagesize = 4", "no key 'pagesize'; did you mean 'page_size'"),
        ("requests = [{ queries = 1, key = 4 }]", "did you mean 'keys'"),
        (ONE + 'page_order = "shufled"', "did you mean 'shuffled'"),
        (ONE + 'page_size = "16"', "page_size must be a whole number"),
        (ONE + "page_size = true", "page_size must be a whole number"),
        (ONE + "page_size = 0", "page_size must be 1 to"),
        (ONE + "sm_scale = nan", "sm_scale must be positive"),
        (ONE + "kv_heads = 3", "multiple of kv_heads"),
        (ONE + "k_scale = 2", "needs fp8_cache"),
        (ONE + "rope = { dim = 7 }", "must be even"),
        (ONE + 'kind = "mla"\nfp8_out = true', "MLA case cannot have fp8_out"),
        (ONE + "seed = 1\nSeed = 2", "seed is given twice"),
        (ONE + "format = 2", "has format 2; this checksame reads format 1"),
        (ONE + "seed = ", "not valid TOML"),
        ("", "needs the key 'requests'"),
        ("requests = []", "at least one request"),
        ("requests = [[0, 4]]", "nothing to compare"),
        ("requests = [[1, -4]]", "keys must be 0 to"),
        ("requests = [1, 4]", "a request is"),
        (ONE + "sm_scale = 1e38", "sm_scale must be 1e-12 to 1e12"),
        (ONE + "logits_soft_cap = 1e-40", "logits_soft_cap must be 1e-12 to 1e12"),
        (f"requests = [{MANY}]\n" + "[[case]]\n" * 30, "at most 2097152 list items"),
        ("steps = [" + f"{{ requests = [{MANY}] }}," * 30 + "]", "at most 2097152 list items"),
        pytest.param(ONE + "[[case]]\n" * 10_001, "a file may have 10,000", id="many cases"),
        ("requests = [{ queries = 1, keys = 1, repeat = 99999999999 }]", "at most 1048576 requests"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(ChecksameError, match=f"mine.toml.*{message}"):
        read(text)


@pytest.mark.parametrize("large", [{"requests": (Request(1, 2 * 10**9),)}, {"first_page": 2 * 10**9}])
def test_a_case_too_large_for_memory_is_refused_with_its_size(large):
    with pytest.raises(ChecksameError, match=r"needs about [\d,.]+ GiB"):
        require_room(Case(**{"requests": (Request(1, 5),)} | large), CPU)


def test_named_cases_are_picked_by_name_or_group():
    assert [chosen.case.name for chosen in select(["MLA/Decode", "prefill_parity"], CPU)] == [
        "mla/decode",
        "prefill-parity",
    ]
    assert {chosen.case.kind for chosen in select(["mla"], CPU)} == {"mla"}
    with pytest.raises(ChecksameError, match="did you mean 'pages'"):
        select(["page"], CPU)


def test_only_named_cases_on_a_cpu_are_reduced_and_they_are_labelled(tmp_path):
    whole = {case.name: case for case in named_cases()}
    for chosen in select([], CPU):
        assert flops(chosen.case) <= CPU_FLOPS
        assert chosen.reduced == (chosen.case != whole[chosen.case.name])
    assert select(["mla/decode"], CPU)[0].case.kv_lens == (4023,)

    (tmp_path / "twins.toml").write_text(to_toml(whole["mla/twins"]))
    for chosen in (select([str(tmp_path)], CPU), select(["mla/twins"], CPU, full=True)):
        assert chosen[0].case == whole["mla/twins"]
    assert select(["mla/twins"], torch.device("cuda"))[0].case == whole["mla/twins"]


def test_earlier_cases_survive_a_file_and_do_not_nest(read):
    earlier = Case((Request(2, 9),), dtype="bf16", rope=Rope(base=500.0), checks=("rerun",))
    case = Case((Request(1, 5),), "mine", after=(earlier, replace(earlier, page_size=3)))
    assert read(to_toml(case)) == [case]
    with pytest.raises(ChecksameError, match="no `after` or `tensors` of its own"):
        read(ONE + "after = [{ requests = [[1, 1]], after = [{ requests = [[1, 1]] }] }]")
    with pytest.raises(ChecksameError, match="after must be a list of tables"):
        read(ONE + "after = [3]")
