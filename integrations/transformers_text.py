"""Trains a small BERT with the Hugging Face Trainer to spot one token in sentences of unequal length."""

import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from uniform_prior import UniformityRegularizer
from uniform_prior.adapters.transformers import UniformityTrainer

PADDING, START, KEYWORD, VOCABULARY = 0, 1, 2, 16


def sentences(count: int) -> list[torch.Tensor]:
    lengths = torch.randint(3, 14, (count,)).tolist()
    return [torch.cat([torch.tensor([START]), torch.randint(KEYWORD, VOCABULARY, (length,))]) for length in lengths]


def collate(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence(batch, batch_first=True, padding_value=PADDING)
    labels = (tokens == KEYWORD).any(dim=1).long()
    return {"input_ids": tokens, "attention_mask": (tokens != PADDING).long(), "labels": labels}


torch.manual_seed(0)
config = BertConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.1,
)
model = BertForSequenceClassification(config)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=80,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        gradient_accumulation_steps=2,
        logging_steps=20,
        report_to="none",
    )
    dataset = sentences(960)
    reg = UniformityRegularizer(model.base_model)  # the mean of each text's last hidden states
    trainer = UniformityTrainer(model, arguments, data_collator=collate, train_dataset=dataset, regularizer=reg)
    trainer.train()
    result = trainer.predict(sentences(200))

accuracy = (result.predictions.argmax(axis=1) == result.label_ids).mean()
print(f"accuracy {accuracy:.2f}", reg.stats())
