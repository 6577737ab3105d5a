"""A packed batch must give the loss of its rows padded. docs/trainers.md names the families from these lists."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import headrace
from headrace.integrations.packing import check_packing
from tests.integrations.reference import TRAIN, VOCABULARY, big_batch
from tests.support.data import write_tokens

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 16}
SAFE = {
    "llama": GROUPED,
    "gpt2": {},
    "mistral": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "phi3": GROUPED,
    "olmo2": GROUPED,
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "falcon": {},
}
UNSAFE = {
    "bloom": {},
    "mpt": {},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "rwkv": {},
}


def model_of(family, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | (SAFE | UNSAFE)[family] | settings)
    return AutoModelForCausalLM.from_config(config).eval()


def first_batch(folder, columns=None, **batch):
    source = {"path": write_tokens(folder / "rows.parquet", TRAIN, vocabulary=VOCABULARY), "columns": columns}
    with headrace.Loader({"sources": {"rows": source}, "loss": "causal", "batch": batch}) as loader:
        return loader.step(0)[0]


def loss_and_gradient(model, inputs):
    loss = model(**inputs).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("family", SAFE)
def test_packed_and_padded_rows_give_the_same_loss_and_gradient(tmp_path, family):
    model, packed = model_of(family), first_batch(tmp_path, max_tokens=128, layout="packed", pad_multiple=64)
    assert len(packed.row_ids) > 3 and packed.tokens < packed["input_ids"].numel()
    expected = loss_and_gradient(model, big_batch(packed.row_ids.tolist(), TRAIN))
    torch.testing.assert_close(loss_and_gradient(model, packed), expected, atol=2e-5, rtol=1e-5)
    check_packing(model)


@pytest.mark.parametrize("family", UNSAFE)
def test_a_model_that_leaks_between_rows_is_found_out(tmp_path, family):
    model, packed = model_of(family), first_batch(tmp_path, max_tokens=128, layout="packed")
    with torch.no_grad():
        assert abs(model(**packed).loss - model(**big_batch(packed.row_ids.tolist(), TRAIN)).loss) > 1e-5
    model.train()
    with pytest.raises(headrace.UsageError, match="use `layout: padded`"):
        check_packing(model)
    assert all(module.training for module in model.modules())


@pytest.mark.filterwarnings("error::headrace.HeadraceWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spread", [0.02, 0.001], ids=["freshly made", "tiny weights"])
def test_the_verdict_does_not_depend_on_the_size_of_the_weights(spread, dtype):
    for family in "llama", "mixtral":
        check_packing(model_of(family, initializer_range=spread).to(dtype))
    for family in "bloom", "lfm2":
        with pytest.raises(headrace.UsageError, match="lets one row"):
            check_packing(model_of(family, initializer_range=spread).to(dtype))


def with_lora(family):
    model = model_of(family)
    model.activation_checkpointing_enable({"use_reentrant": True})
    return get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=0.5)).train()


@pytest.mark.filterwarnings("error::headrace.HeadraceWarning")
def test_the_check_sees_through_frozen_weights_and_leaves_no_trace():
    model = with_lora("llama")
    model.register_forward_pre_hook(lambda _, args: (torch.rand(1), args)[1])  # as a model that always draws noise
    trained = [each.requires_grad for each in model.parameters()]
    hooks, random = dict(model.get_input_embeddings()._forward_hooks), torch.get_rng_state()
    with torch.no_grad():
        check_packing(model)
    assert torch.get_rng_state().equal(random) and model.get_input_embeddings()._forward_hooks == hooks
    assert [each.requires_grad for each in model.parameters()] == trained
    assert model.training and all(each.grad is None for each in model.parameters())
    with pytest.raises(headrace.UsageError, match="lets one row"):
        check_packing(with_lora("bloom"))


def test_a_model_whose_output_ignores_its_input_gets_no_verdict():
    model = model_of("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    with pytest.warns(headrace.HeadraceWarning, match="cannot tell"):
        check_packing(model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_rows": 8, "pool": 0, "columns": {"input_ids": {"side": "left"}}},
        {"buckets": [{"length": 32, "rows": 50}]},
        {"buckets": [{"length": 32, "rows": 50}], "columns": {"input_ids": {"side": "left"}}},
    ],
    ids=["left", "filler rows", "both"],
)
def test_the_kind_of_padding_does_not_change_the_loss(tmp_path, family, settings):
    model, batch = model_of(family), first_batch(tmp_path, **settings)
    expected = loss_and_gradient(model, big_batch(batch.row_ids.tolist(), TRAIN))
    torch.testing.assert_close(loss_and_gradient(model, batch), expected, atol=2e-5, rtol=1e-5)
