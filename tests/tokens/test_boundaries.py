"""`boundaries: documents` keeps apart the rows that a chunk joins, and `headrace rows` says which those are."""

import copy
import itertools

import pytest
import torch

import headrace
from headrace._padding.device import DevicePadder
from headrace.errors import StateError
from tests.monitoring.support import ask, run_command, saved
from tests.tokens.support import documents, job_of, joined, write_pair, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
ROWS = [*documents(30, 20, vocabulary=90), [], *documents(3, 90, vocabulary=90, shortest=60), [7, 8, 10, 11, 13, 14]]
LABELS = [[-100 if token % 3 == 0 else token for token in row] for row in ROWS]
CHUNK = 24
APART = {"chunk": CHUNK, "boundaries": "documents"}
BATCHES = {
    "padded": {"max_rows": 4, "pad_multiple": 16},
    "packed": {"max_tokens": 96, "layout": "packed", "pad_multiple": 32},
    "fixed": {"buckets": [{"length": 32, "rows": 5}]},
}


def parts_of(chunk, rows=ROWS):
    """Each as its document, its offset there and its values."""
    tokens = [(number, at, value) for number, row in enumerate(rows) for at, value in enumerate(row)]
    groups = (list(own) for _, own in itertools.groupby(tokens[chunk * CHUNK :][:CHUNK], lambda token: token[0]))
    return [(own[0][0], own[0][1], [value for _, _, value in own]) for own in groups]


def pieces_of(batch, rows=ROWS):
    return [values for chunk in batch.row_ids for _, _, values in parts_of(chunk, rows)]


@pytest.fixture
def sources(tmp_path):
    pair = {"path": write_pair(tmp_path / "a", ROWS)}
    return {
        "pair": pair,
        "left": pair | {"columns": {"input_ids": {"side": "left"}}},
        "labels": {"path": write_parquet(tmp_path / "a.parquet", ROWS, labels=LABELS)},
        "memory": {"data": [{"input_ids": row} for row in ROWS]},
    }


@pytest.mark.parametrize(
    "kind, layout",
    [*itertools.product(["pair", "labels", "tokens", "memory"], BATCHES), ("left", "padded"), ("left", "fixed")],
)
def test_positions_labels_and_sequences_break_at_each_document(kind, layout, sources):
    source = sources["labels" if kind == "tokens" else kind] | APART
    job = job_of(source, batch=BATCHES[layout], loss="tokens" if kind == "tokens" else "causal")
    with headrace.Loader(job, device="cpu") as loader:
        batches = [batch for step in loader for batch in step]
    assert sum(batch.tokens for batch in batches) == len(joined(ROWS))
    for batch in batches:
        pieces, real = pieces_of(batch), batch.mask()
        labels = [[-100, *own[1:]] for own in pieces_of(batch, LABELS if kind in ("labels", "tokens") else ROWS)]
        assert batch["input_ids"][real].tolist() == joined(pieces)
        assert batch["position_ids"][real].tolist() == joined(range(len(own)) for own in pieces)
        assert batch["labels"][real].tolist() == joined(labels) and (batch["labels"][~real] == -100).all()
        assert batch.targets == (batch["labels"] != -100).sum()
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
        assert batch["cu_seq_lens_q"].tolist() == [*starts, real.numel()]
        assert batch["max_length_q"] == batch["cu_seq_lens_q"].diff().max()
        assert "attention_mask" not in batch and batch["use_cache"] is False
        on_device = DevicePadder(torch.device("cpu")).start([batch._rows])()[0][batch._number]
        torch.testing.assert_close(on_device, dict(batch), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("layout", BATCHES)
def test_a_llamas_loss_and_gradient_equal_those_of_the_pieces_run_apart(layout, attention, sources):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=90, initializer_range=0.3, attn_implementation=attention, **sizes)
    apart = copy.deepcopy(model := transformers.LlamaForCausalLM(config))
    job = job_of(sources["pair"] | APART, batch=BATCHES[layout], loss="causal", accumulate=100)
    with headrace.Loader(job, device="cpu") as loader:
        (step,) = loader
    loss = sum(model(**batch).loss * batch.weight for batch in step)
    pieces = [torch.tensor([own]) for batch in step for own in pieces_of(batch) if len(own) > 1]
    expected = sum(apart(input_ids=own, labels=own).loss * (own.numel() - 1) for own in pieces) / step.targets
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(own, list(each.parameters())) for own, each in ((loss, model), (expected, apart))]
    torch.testing.assert_close(*gradients)
    with headrace.Loader(job | {"sources": {"web": sources["pair"] | {"chunk": CHUNK}}}, device="cpu") as loader:
        assert abs(sum(model(**batch).loss * batch.weight for batch in loader.step(0)) - loss) > 1e-3


def test_a_state_knows_of_boundaries(sources):
    with headrace.Loader(job_of(sources["pair"] | APART)) as loader:
        state = loader.state_dict(1)
    with pytest.raises(StateError, match="`boundaries` of source 'web' was documents"):
        len(headrace.Loader(job_of(sources["pair"] | {"chunk": CHUNK}), state=state))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pair", "labels"])
def test_rows_leads_from_steps_to_documents_and_back(kind, sources, tmp_path):
    job = saved(tmp_path, job_of(sources[kind] | APART, batch={"max_rows": 4}, loss="causal", epochs=2))
    held = {number: [] for number in range(len(ROWS))}
    with headrace.Loader(job) as loader:
        for step in loader:
            rows = ask("rows", job, "--step", step.index)["rows"]
            assert [row["id"] for row in rows] == step[0].row_ids.tolist()
            for row in rows:
                found = [(own["id"], own["offset"], own["length"]) for own in row["documents"]]
                assert found == [(number, at, len(values)) for number, at, values in parts_of(row["id"])]
                assert sum(span["tokens"] for span in row["spans"] if span["trained"]) == row["targets"]
                for number, at, _ in found:
                    held[number].append((step.index, row["id"], at))
    for number in 0, 7, 29, 30, 31, 34:
        answer = ask("rows", job, "--document", f"web:{number}")
        assert sorted((own["step"], own["chunk"], own["offset"]) for own in answer["steps"]) == sorted(held[number])
        assert (answer["row"]["length"], answer["row"]["skipped"]) == (
            len(ROWS[number]),
            None if held[number] else "empty",
        )
    assert [own["id"] for own in ask("rows", job, "--row", "web:3")["row"]["documents"]] == [
        at for at, *_ in parts_of(3)
    ]
    assert "documents" in run_command("rows", job, "--step", 0) and "chunk" in run_command(
        "rows", job, "--document", 31
    )
    assert ask("plan", job)["sources"][0]["tokens"] == len(joined(ROWS))
