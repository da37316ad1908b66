import collections
import dataclasses
import io
import os
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import checksame
from checksame.dumps.dtypes import FP8, decode
from checksame.dumps.read.formats import Unreadable, read_file
from checksame.dumps.read.producers.general import leaves
from checksame.dumps.tensors import Lazy, Tensor

FUZZ_EXAMPLES = int(os.environ.get("CHECKSAME_FUZZ_EXAMPLES", 500))
NUMPY_TYPES = [torch.float16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int64, torch.bool]
TYPES = [*NUMPY_TYPES, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


def saved(writer, *args, **options):
    file = io.BytesIO()
    writer(file, *args, **options)
    return file.getvalue()


def torch_save(file, value, **options):
    torch.save(value, file, **options)


def rezipped(file, value):
    with (
        zipfile.ZipFile(io.BytesIO(saved(torch_save, value))) as source,
        zipfile.ZipFile(file, "w", 8) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))


TORCH_WRITERS = [
    lambda t: saved(torch_save, t),
    lambda t: saved(torch_save, {"a": [(t,)]}, pickle_protocol=4),
    lambda t: saved(torch_save, t, _use_new_zipfile_serialization=False),
    lambda t: saved(rezipped, t),
    lambda t: save({"t": t.contiguous().clone()}),
]
NUMPY_WRITERS = [
    lambda t: saved(np.save, t.numpy()),
    lambda t: saved(np.save, t.numpy().astype(t.numpy().dtype.newbyteorder(">"), order="F")),
    lambda t: saved(np.save, {"t": t.numpy()}),
    lambda t: saved(np.savez, t=t.numpy()),
    lambda t: saved(np.savez_compressed, t=t.numpy()),
    lambda t: saved(torch_save, t.numpy()),
    lambda t: saved(torch_save, t.numpy(), pickle_protocol=5),
]


@st.composite
def views(draw, types):
    """Transposed, offset, strided and broadcast views of a larger storage."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    tensor = (torch.arange(int(np.prod(shape))) % 97 * 0.75).reshape(shape).to(draw(st.sampled_from(types)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    return tensor.expand(3, *tensor.shape) if draw(st.booleans()) else tensor


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "file.pt"

    def read_bytes(data):
        path.write_bytes(data)
        return read_file(str(path))

    return read_bytes


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.tuples(st.sampled_from(TORCH_WRITERS), views(TYPES))
    | st.tuples(st.sampled_from(NUMPY_WRITERS), views(NUMPY_TYPES))
)
def test_every_format_gives_back_what_was_saved(read, case):
    writer, tensor = case
    ((_, leaf),) = leaves(read(writer(tensor)))
    assert leaf.dtype == str(tensor.dtype).removeprefix("torch.")
    assert leaf.shape == tuple(tensor.shape)
    np.testing.assert_array_equal(leaf.load().numbers().astype(float), tensor.double().numpy())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(views(NUMPY_TYPES), st.integers(0, 100), st.integers(1, 100))
def test_a_flat_range_of_any_view(tensor, start, count):
    start %= max(tensor.numel(), 1)
    found = Tensor(tensor.numpy(), "any").flat(start, start + count)
    np.testing.assert_array_equal(found, tensor.flatten()[start : start + count].numpy())


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_code_decodes_as_in_torch(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(
        decode(codes.numpy(), dtype), codes.view(getattr(torch, dtype)).float().numpy()
    )


SEEDS = [writer(torch.arange(6.0).reshape(2, 3)) for writer in TORCH_WRITERS + NUMPY_WRITERS]
SEEDS.append(
    saved(torch_save, {"s": {1, 2}, "n": np.float32(1), "l": [1, None, "x"], "o": Output(torch.ones(2))})
)


@settings(max_examples=FUZZ_EXAMPLES, derandomize=True, deadline=None)
@given(
    st.sampled_from(SEEDS),
    st.lists(
        st.tuples(st.integers(0, 2000), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=3
    ),
)
def test_fuzzed_files_get_a_verdict(dump, seed, edits):
    data = bytearray(seed)
    for at, dropped, added in edits:
        at %= len(data)
        data[at : at + (dropped or len(added))] = added
    folder = dump({"a.pt": seed, "b.pt": bytes(data)})
    report = checksame.diff(folder / "a.pt", folder / "b.pt")
    assert str(report).startswith(report.verdict.upper())


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_a_truncated_file_is_never_read_as_whole(read, seed):
    for size in range(0, len(SEEDS[seed]), 23):
        with pytest.raises(Unreadable):
            read(SEEDS[seed][:size])


def test_ordinary_containers_and_objects(read):
    tensor = torch.ones(2)
    labelled = torch.ones(2)
    labelled.note = "x"
    value = collections.OrderedDict(
        parameter=torch.nn.Parameter(tensor),
        labelled=labelled,
        pair=Pair(tensor, None),
        output=Output(tensor),
        ids=[3, 1],
        size=torch.Size([3, 1]),
        scalar=np.float16(2),
        conjugate=torch.tensor([1j]).conj(),
        keyed={(1, 2): 0.5, 3: torch.bfloat16},
        text=np.array(["hé"]),
    )
    found = leaves(read(saved(torch_save, value)))
    assert {
        path: leaf.load().numbers().tolist() if isinstance(leaf, Lazy) else leaf for path, leaf in found
    } == {
        **dict.fromkeys(["parameter", "labelled", "pair.0", "output.logits"], [1, 1]),  # noqa: RUF024
        "pair.1": None,
        "ids": [3, 1],
        "size": [3, 1],
        "scalar": 2,
        "conjugate": [-1j],
        "keyed.1.2": 0.5,
        "keyed.3": "torch.bfloat16",
        "text": "hé",
    }


def test_a_large_pickled_array_is_read_again_when_needed(read):
    leaf = read(saved(torch_save, {"a": [None, np.arange(999)]}))["a"][1]
    assert not leaf.pickled
    assert leaf.load().numbers().tolist() == list(range(999))


def test_a_tensor_saved_from_a_gpu(read):
    data = saved(torch_save, torch.ones(2), _use_new_zipfile_serialization=False)
    moved = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3")
    assert moved != data
    assert read(moved).load().numbers().tolist() == [1, 1]


@pytest.mark.parametrize("name", ["x.pt", "x.npy", "x.npz", "x.bin"])
def test_a_pickles_code_never_runs(dump, tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps(Trap()) if name == "x.bin" else {"trap": Trap()}
    folder = dump({name: content, "fine.pt": torch.ones(2)})
    report = checksame.diff(folder, folder)
    assert not (tmp_path / "ran").exists()
    assert (report.verdict, report.problems[0].file, report.counts["identical"]) == ("error", name, 1)


def test_limits(read):
    deep, wide, cycle = [torch.ones(1)], [None], []
    for _ in range(40):
        deep = [deep]
    for _ in range(9):
        wide = [wide] * 10
    cycle.append(cycle)
    for value, cause in [
        (deep, "nested more than 32"),
        (cycle, "nested"),
        (wide, "more than 100,000 entries"),
    ]:
        with pytest.raises(Unreadable, match=cause):
            read(saved(torch_save, value))
    with pytest.raises(Unreadable, match="broadcast"):
        read(saved(torch_save, torch.ones(1).expand(1 << 40)))


def as_void(tensor):
    size = tensor.element_size()
    return tensor.view({1: torch.uint8, 2: torch.int16}[size]).numpy().view(f"V{size}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_lost_type_comes_from_the_other_side(dump, randn, dtype):
    tensor = randn(4, 64, dtype=dtype)
    report = checksame.assert_same(dump({"x.npy": as_void(tensor)}), dump({"x.pt": tensor}), exact=True)
    assert f"read as {str(dtype).removeprefix('torch.')}, like the other side" in str(report)


def test_a_type_lost_on_both_sides_is_asked_for(dump, randn, noisy):
    tensor = randn(4, 64, dtype=torch.float8_e4m3fn)
    a, b = dump({"x.npy": as_void(tensor)}), dump({"x.npy": as_void(noisy(tensor, 0.02))})
    assert "--raw-dtype" in checksame.diff(a, b).problems[0].cause
    assert checksame.diff(a, b, raw_dtype="e4m3").counts["rounding"] == 1


@pytest.mark.parametrize("wrap", [lambda x: x.topk(2), lambda x: SimpleNamespace(x=x)])
def test_results_of_torch_functions_and_namespaces(dump, wrap):
    a, same, other = (dump({"x.pt": wrap(torch.arange(4.0) * factor)}) for factor in (1, 1, 2))
    assert (checksame.diff(a, same).verdict, checksame.diff(a, other).verdict) == ("pass", "fail")
