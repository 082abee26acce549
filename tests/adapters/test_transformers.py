import pytest
import torch
import transformers

from adapters.host_checks import (
    assert_same_state,
    assert_same_vector,
    flat,
    isolated_accelerate,  # noqa: F401
    strong,
)
from adapters.text_models import (
    Collator,
    direction_of_update,
    make_trainer,
    plain_text_training,
    sentences,
    text_model,
    train_and_record,
)
from uniform_prior.adapters import transformers as adapter
from uniform_prior.adapters.transformers import UniformityTrainer


def assert_same_weights(model, reference):
    assert_same_vector(flat(model.parameters()), flat(reference.parameters()), 1e-5)


@pytest.mark.parametrize("accumulate", [1, 3])  # of five batches, so the last window holds only two
@pytest.mark.parametrize("kind", ["encoder", "language model"])
def test_training_equals_a_plain_loop(kind, accumulate, tmp_path):
    trainer = make_trainer(tmp_path, kind, arguments={"gradient_accumulation_steps": accumulate})
    seen = train_and_record(trainer)
    assert_same_weights(trainer.model, plain_text_training(kind, seen, accumulate))
    assert trainer.state.global_step == {1: 5, 3: 2}[accumulate]


def test_the_term_keeps_its_share_where_the_trainer_sums_the_accumulated_losses(tmp_path):
    kind = "stock encoder"
    trainer = make_trainer(tmp_path, kind, arguments={"gradient_accumulation_steps": 5})
    reference = plain_text_training(kind, train_and_record(trainer), 5)
    assert_same_vector(direction_of_update(trainer.model, kind), direction_of_update(reference, kind))


@pytest.mark.parametrize("bf16", [False, True])
def test_at_weight_zero_training_is_the_stock_trainers_bit_for_bit(bf16, tmp_path):
    def stock(*args, regularizer, **kwargs):
        return transformers.Trainer(*args, **kwargs)

    weights = []
    for cls in (UniformityTrainer, stock):
        arguments = {"gradient_accumulation_steps": 2, "bf16": bf16}
        trainer = make_trainer(tmp_path, "stock encoder", cls=cls, arguments=arguments)
        trainer.model.dropout.p = 0.5
        if cls is UniformityTrainer:
            trainer.regularizer.weight = 0
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_same_state(*weights)


def test_a_custom_loss_function_under_accumulation(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    trainer = make_trainer(tmp_path, arguments={"gradient_accumulation_steps": 3}, compute_loss_func=loss)
    seen = train_and_record(trainer)
    assert_same_weights(trainer.model, plain_text_training("encoder", seen, 3))


def test_combines_with_another_trainer(tmp_path):
    class Both(UniformityTrainer, transformers.Seq2SeqTrainer):
        pass

    trainer = make_trainer(tmp_path, "language model", cls=Both, arguments={"gradient_accumulation_steps": 2})
    seen = train_and_record(trainer)
    assert_same_weights(trainer.model, plain_text_training("language model", seen, 2))


@pytest.mark.parametrize(("mask_key", "padding_counts"), [("auto", False), (None, True)])
def test_padding_counts_only_without_the_mask(mask_key, padding_counts, tmp_path):
    weights = []
    for extra_padding in (0, 9):
        trainer = make_trainer(tmp_path, extra_padding=extra_padding, mask_key=mask_key)
        trainer.train()
        weights.append(flat(trainer.model.parameters()))
    change = (weights[0] - weights[1]).norm() / weights[0].norm()
    assert change > 1e-2 if padding_counts else change < 1e-5


def test_features_that_the_model_has_pooled_need_no_mask(tmp_path):
    trainer, batch = make_trainer(tmp_path), Collator("encoder")(sentences(4))
    trainer.regularizer.remove()
    expected = trainer.model(**batch).loss + strong()(trainer.model.bert(*list(batch.values())[:2]).pooler_output)
    trainer.regularizer = strong(trainer.model.classifier, source="input")
    loss, outputs = trainer.compute_loss(trainer.model, batch, return_outputs=True)
    torch.testing.assert_close(loss, expected)
    assert outputs.logits.shape == (4, 2)


def test_a_decoder_has_its_own_mask(tmp_path):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0)
    model = transformers.T5ForConditionalGeneration(config)
    reg, texts = strong(model.get_decoder()), Collator("language model")(sentences(4))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    with pytest.raises(ValueError, match="two padding masks"):
        UniformityTrainer(model, arguments, regularizer=reg)
    trainer = UniformityTrainer(model, arguments, regularizer=reg, mask_key="decoder_attention_mask")
    batch = {"input_ids": torch.ones(4, 9, dtype=torch.long), "labels": texts["labels"]}
    batch |= {"decoder_input_ids": texts["input_ids"], "decoder_attention_mask": texts["attention_mask"]}
    with reg.paused():
        output = model(**batch, output_hidden_states=True)
    expected = output.loss + strong()(output.decoder_hidden_states[-1], mask=texts["attention_mask"])
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected)


def test_activation_checkpointing_changes_nothing(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.model.gradient_checkpointing_enable()
    seen = train_and_record(trainer)
    assert_same_weights(trainer.model, plain_text_training("encoder", seen, 1))


def test_evaluation_gives_the_bare_loss_and_training_logs_the_stats(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 5, "eval_on_start": True}
    trainer, reference = make_trainer(tmp_path, arguments=arguments, eval_dataset=sentences(6)), make_trainer(tmp_path)
    trainer.train()
    reference.train()
    assert_same_state(trainer.regularizer.state_dict(), reference.regularizer.state_dict())

    (logged,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    stats = reference.regularizer.stats()
    assert {key: logged[f"uniformity/{key}"] for key in stats} == stats
    bare_loss = trainer.model(**Collator("encoder")(sentences(6))).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(bare_loss)


class TestCheckpoints:
    ARGUMENTS = (("save_strategy", "steps"), ("save_steps", 2), ("gradient_accumulation_steps", 2))

    @pytest.fixture
    def unbroken(self, tmp_path):
        trainer = make_trainer(tmp_path, count=32, arguments=dict(self.ARGUMENTS))
        trainer.train()
        return trainer

    def test_a_resumed_run_equals_an_unbroken_one(self, unbroken, tmp_path):
        resumed = make_trainer(tmp_path, count=32, arguments=dict(self.ARGUMENTS))
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert_same_state(resumed.model.state_dict(), unbroken.model.state_dict())
        assert_same_state(resumed.regularizer.state_dict(), unbroken.regularizer.state_dict())

    def test_the_saved_model_is_an_ordinary_one(self, unbroken, tmp_path):
        loaded, report = type(unbroken.model).from_pretrained(tmp_path / "checkpoint-4", output_loading_info=True)
        assert not report["unexpected_keys"]
        assert_same_state(loaded.state_dict(), unbroken.model.state_dict())

    def test_a_checkpoint_without_the_regularizer_resumes_with_a_warning(self, unbroken, tmp_path):
        (tmp_path / "checkpoint-2" / "uniformity_regularizer.pt").unlink()
        resumed = make_trainer(tmp_path, count=32, arguments=dict(self.ARGUMENTS))
        with pytest.warns(UserWarning, match="starts afresh"):
            resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert resumed.state.global_step == unbroken.state.global_step
        assert not torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))


def test_a_trainer_that_would_weight_the_term_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.49.0")
    with pytest.raises(ImportError, match=r"transformers 4\.57 or later .* 4\.49\.0 is installed"):
        adapter._derived.__wrapped__("UniformityTrainer")


def test_mistakes_are_named(tmp_path):
    with pytest.raises(TypeError, match="on a layer"):
        make_trainer(tmp_path, regularizer=strong())
    with pytest.raises(KeyError, match="holds input_ids"):
        make_trainer(tmp_path, mask_key="atention_mask").train()
    with pytest.raises(RuntimeError, match="never ran"):
        make_trainer(tmp_path, regularizer=strong(text_model("encoder").bert)).train()
