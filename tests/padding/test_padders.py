import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import headrace
from headrace._padding import padder_for
from headrace._padding.device import DevicePadder
from headrace._padding.host import HostPadder
from headrace._transport.tuning import Tuning
from tests.padding.layouts import Case, assert_same
from tests.support.data import random_lengths, write_tokens

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
PADDERS = [
    pytest.param(HostPadder, id="host"),
    pytest.param(lambda: DevicePadder(CPU), id="device code on the CPU"),
    pytest.param(lambda: padder_for("cuda"), id="cuda", marks=needs_gpu),
]


def tensors_of(batches):
    return [
        value
        for inputs in batches
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and name != "cu_seq_lens_k"
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", PADDERS)
@pytest.mark.slow
def test_random_frames_equal_a_plain_reference(make):
    padder = make()
    for seed in range(0, 600, 2):
        cases = [Case(seed), Case(seed + 1)]
        for case, found in zip(cases, padder.start([case.rows() for case in cases])()):
            assert_same(list(found), case.expected())


def test_long_runs_are_padded_like_short_ones():
    for case in map(Case, range(200)):
        assert_same(list(HostPadder(long_run_bytes=0).start([case.rows()])()[0]), case.expected())


@pytest.mark.parametrize("make", PADDERS)
def test_writing_to_one_tensor_changes_no_other(make):
    padder = make()
    for seed in range(60):
        tensors = tensors_of(padder.start([Case(seed).rows()])()[0])
        for number, tensor in enumerate(tensors):
            assert tensor._version == 0  # or autograd would refuse a backward pass through the other batches
            tensor.view(torch.uint8).fill_(number)
        assert all((tensor.view(torch.uint8) == number).all() for number, tensor in enumerate(tensors))


@pytest.mark.parametrize("make", PADDERS)
def test_a_source_of_strings_alone_has_empty_batches(make):
    rows = Case(0).rows()
    rows.numbers.clear()
    assert list(map(list, make().start([rows])())) == [[{}] * len(rows.sizes)]


def test_every_tensor_on_a_device_is_aligned():
    padder = DevicePadder(CPU)
    for seed in range(60):
        assert {tensor.data_ptr() % 16 for tensor in tensors_of(padder.start([Case(seed).rows()])()[0])} == {0}


def test_saving_a_host_batch_leaves_out_the_rest_of_its_frame():
    for tensor in tensors_of(HostPadder().start([Case(3).rows()])()[0]):
        assert pickle.loads(pickle.dumps(tensor)).untyped_storage().nbytes() == tensor.nbytes


def test_the_device_code_never_reads_a_value_back():
    """The meta device holds no values, so anything that would make the host wait for a GPU fails on it."""
    padder = padder_for("meta")
    for seed in range(40):
        case = Case(seed)
        found = padder.start([case.rows()])()[0]
        for ours, theirs in zip(found, case.expected()):
            for name, value in theirs.items():
                if isinstance(value, torch.Tensor):
                    assert (ours[name].is_meta, ours[name].shape, ours[name].dtype) == (True, value.shape, value.dtype)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.crossings, self.types = [], set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.types.add(result.dtype)
            if result.is_meta:
                self.crossings += [each for each in args if isinstance(each, torch.Tensor) and not each.is_meta]
        return result


def test_a_frame_crosses_in_one_copy_and_needs_no_wide_unsigned_kernel():
    padder, sources = padder_for("meta"), [Case(seed).rows() for seed in range(12)]
    assert any(column.values.dtype == "uint16" for rows in sources for column in rows.numbers.values())
    with Recording() as seen:
        padder.start(sources)()
    assert [each.dtype for each in seen.crossings] == [torch.uint8]
    assert torch.uint16 not in seen.types


def test_a_loader_serves_the_same_steps_through_the_device_code(tmp_path, monkeypatch):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(300, 1000))
    job = {"sources": path, "loss": "causal", "accumulate": 2, "epochs": 2, "batch": {"max_tokens": 4096}}
    with headrace.Loader(job, device="cpu") as loader:
        expected = [batch for step in loader for batch in step]
    with headrace.Loader(job, device="meta") as loader:
        batch = loader.step(0)[0]
        assert batch["labels"].is_meta and batch.lengths().is_meta and batch.mask().is_meta
    monkeypatch.setattr("headrace._runtime.session.padder_for", lambda _: DevicePadder(CPU))
    with headrace.Loader(job, _tuning=Tuning(usual_read_bytes=1)) as loader:  # several frames, as small as they come
        assert_same([batch for step in loader for batch in step], expected)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5, "xla"])
def test_a_device_that_cannot_be_used_is_named(device):
    with pytest.raises(headrace.UsageError, match=f"device is {device!r}"):
        padder_for(device)
