"""Tunes a small frozen BERT with LoRA to spot one token in sentences of unequal length."""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification

from uniform_prior import UniformityRegularizer

PADDING, START, KEYWORD, VOCABULARY = 0, 1, 2, 16


def batch_of(count: int) -> dict[str, torch.Tensor]:
    lengths = torch.randint(3, 14, (count,)).tolist()
    texts = [torch.cat([torch.tensor([START]), torch.randint(KEYWORD, VOCABULARY, (length,))]) for length in lengths]
    tokens = pad_sequence(texts, batch_first=True, padding_value=PADDING)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != PADDING).long(),
        "labels": (tokens == KEYWORD).any(1).long(),
    }


torch.manual_seed(0)
config = BertConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.1,
)
# --8<-- [start:train]
lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "key", "value"])
model = get_peft_model(BertForSequenceClassification(config), lora)
reg = UniformityRegularizer(model.base_model)  # added: each text's mean hidden state, not the logits
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2)

for _ in range(100):
    batch = batch_of(32)
    loss = model(**batch).loss + reg(mask=batch["attention_mask"])  # added: + reg(...)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # --8<-- [end:train]

with torch.no_grad():
    batch = batch_of(200)
    accuracy = (model.eval()(**batch).logits.argmax(1) == batch["labels"]).float().mean().item()
print(f"accuracy {accuracy:.2f}", reg.stats())
