"""One row for each real text, however Transformers lays out a batch."""

from functools import partial

import pytest
import torch
import transformers

from adapters.host_checks import assert_same_vector, gradient, isolated_accelerate, strong  # noqa: F401
from adapters.text_models import SIZES, Collator, make_trainer, sentences, text_model
from uniform_prior import embed
from uniform_prior.adapters.transformers import UniformityTrainer

TEXTS = [*sentences(3), torch.tensor([7])]
PACKINGS = {
    "positions": {},
    "positions from 2": {"position_ids_start": 2},
    "numbers": {"return_position_ids": False, "return_seq_idx": True},
    "offsets": {"return_position_ids": False, "return_flash_attn_kwargs": True},
}


def packed(**options):
    start = options.pop("position_ids_start", 0)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": text.tolist()} for text in TEXTS])
    return batch | ({"position_ids": batch["position_ids"] + start} if start else {})


def by_text(tokens, pool="auto"):
    parts = tokens.split([len(text) for text in TEXTS])
    return torch.stack([part[0] if pool == "cls" else part.mean(0) for part in parts])


def trainer_for(model, reg, folder, **options):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none")
    return UniformityTrainer(model, arguments, regularizer=reg, **options)


@pytest.mark.parametrize("pool", ["auto", "cls"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_batch_gives_one_row_a_text(packing, pool, tmp_path):
    model, batch = text_model("language model"), packed(**PACKINGS[packing])
    output = model(**batch, output_hidden_states=True)
    term = strong()(by_text(output.hidden_states[-1][0], pool))
    actual = trainer_for(model, strong(model.model.norm, pool=pool), tmp_path).compute_loss(model, batch)
    torch.testing.assert_close(actual, output.loss + term)
    assert_same_vector(gradient(actual, model), gradient(output.loss + term, model))

    reg = strong(model.base_model, pool=pool)  # without the trainer
    model(**batch)
    torch.testing.assert_close(reg(), term)


def test_rows_that_are_both_packed_and_padded():
    model = text_model("language model").base_model
    reg = strong(model)
    mask = torch.tensor([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]])
    positions = torch.tensor([[0, 1, 0, 1, 0], [1, 1, 0, 1, 2]])
    tokens = model(torch.randint(16, (2, 5)), mask, position_ids=positions).last_hidden_state
    expected = torch.stack([tokens[0, :2].mean(0), tokens[0, 2:4].mean(0), tokens[1, 2:].mean(0)])
    torch.testing.assert_close(reg(), strong()(expected))


@pytest.mark.parametrize("pool", ["flatten", lambda output: output.last_hidden_state.mean(1)])
def test_a_pool_that_would_merge_packed_texts_is_refused(pool, tmp_path):
    model = text_model("language model")
    with pytest.raises(ValueError, match="packs 4 texts into 1 sequences"):
        trainer_for(model, strong(model.base_model, pool=pool), tmp_path).compute_loss(model, packed())


@pytest.mark.parametrize(
    "wrap", [lambda model: model, pytest.param(partial(torch.compile, backend="eager"), marks=pytest.mark.slow)]
)
def test_each_pass_of_a_backbone_brings_its_own_mask(wrap):
    torch.compiler.reset()
    model = text_model("encoder")
    expected = strong()(torch.cat([model.bert(text[None]).last_hidden_state.mean(1) for text in TEXTS]))
    reg, run = strong(model.base_model), wrap(model)
    for texts in (TEXTS[:2], TEXTS[2:]):
        batch = Collator("encoder")(texts)
        run(**batch)
        batch["attention_mask"].fill_(1)
    torch.testing.assert_close(reg(), expected)


def test_an_encoder_decoder_is_not_pooled_with_its_encoders_mask():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=16, encoder_attention_heads=2, decoder_attention_heads=2, **sizes)
    model, batch = transformers.BartModel(config), Collator("encoder")(TEXTS)
    reg, ids, mask = strong(model), batch["input_ids"], batch["attention_mask"]
    tokens = model(ids, mask, decoder_input_ids=ids, decoder_attention_mask=mask.flip(0)).last_hidden_state
    torch.testing.assert_close(reg(), strong()(tokens, mask=mask.flip(0)))

    reg = strong(model.eval())  # given no text of its own, the decoder gets the encoder's
    expected = torch.cat([model.forward(text[None]).last_hidden_state.mean(1) for text in TEXTS])
    model(ids, attention_mask=mask)
    torch.testing.assert_close(reg(), strong()(expected))
    torch.testing.assert_close(embed(model, [batch])[0], expected)


def test_multiple_choice_gives_one_row_a_choice(tmp_path):
    model, batch = transformers.BertForMultipleChoice(text_model("encoder").config), Collator("encoder")(TEXTS)
    term = strong()(torch.cat([model.bert(text[None]).last_hidden_state.mean(1) for text in TEXTS]))
    batch = {name: batch[name].unflatten(0, (2, 2)) for name in ("input_ids", "attention_mask")}
    batch["labels"] = torch.tensor([0, 1])
    expected = model(**batch).loss + term
    torch.testing.assert_close(trainer_for(model, strong(model.bert), tmp_path).compute_loss(model, batch), expected)


def test_a_layer_that_sees_tokens_as_rows_gives_one_row_a_text(tmp_path):
    config = transformers.OPTConfig(**SIZES, ffn_dim=8, word_embed_proj_dim=8, dropout=0.0)
    model, batch, seen = transformers.OPTForCausalLM(config), Collator("language model")(TEXTS), []
    layer = model.model.decoder.layers[0].fc2
    with layer.register_forward_hook(lambda *call: seen.append(call[2])):
        expected = model(**batch).loss + strong()(seen[0].unflatten(0, (4, -1)), mask=batch["attention_mask"])
    torch.testing.assert_close(trainer_for(model, strong(layer), tmp_path).compute_loss(model, batch), expected)


def test_auto_find_batch_size_leaves_the_failed_batch_out(tmp_path):
    def fit_in_memory(layer, inputs):
        if len(inputs[0]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = make_trainer(tmp_path, arguments={"auto_find_batch_size": True, "per_device_train_batch_size": 5})
    trainer.model.classifier.register_forward_pre_hook(fit_in_memory)
    trainer.train()
    reference = make_trainer(tmp_path, arguments={"per_device_train_batch_size": trainer._train_batch_size})
    reference.train()
    torch.testing.assert_close(trainer.regularizer.state_dict(), reference.regularizer.state_dict())
