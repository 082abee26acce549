"""Trains a small sentence-transformers model with a cached loss, adds a Uniformizer, and saves and loads the two."""

import random
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.losses import CachedMultipleNegativesRankingLoss
from transformers import AutoTokenizer, BertConfig, BertModel

from uniform_prior import UniformityRegularizer, Uniformizer, evaluation
from uniform_prior.adapters.sentence_transformers import UniformityTrainer, UniformizerModule

TOPICS = ["card", "cash", "fee", "loan", "pin", "rate", "refund", "transfer"]
FILLERS = ["a", "about", "help", "how", "is", "me", "my", "please", "the", "today", "what", "why"]


def questions(topics: list[int]) -> list[str]:
    return [" ".join([*random.choices(FILLERS, k=random.randint(2, 8)), TOPICS[topic]]) for topic in topics]


def untrained_model(folder: str) -> SentenceTransformer:
    """In your program, something like SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TOPICS, *FILLERS]
    Path(folder, "vocab.txt").write_text("\n".join(words))
    config = BertConfig(
        vocab_size=len(words), hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    BertModel(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return SentenceTransformer(folder, local_files_only=True)


random.seed(0)
torch.manual_seed(0)
topics = 20 * list(range(len(TOPICS)))
pairs = Dataset.from_dict({"anchor": questions(topics), "positive": questions(topics)})

with tempfile.TemporaryDirectory() as folder:
    model = untrained_model(folder)
    arguments = SentenceTransformerTrainingArguments(
        folder, max_steps=30, per_device_train_batch_size=16, learning_rate=5e-3, save_strategy="no", report_to="none"
    )
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=8)
    reg = UniformityRegularizer(model[1])  # the pooled embeddings, before they are normalised
    UniformityTrainer(model, arguments, train_dataset=pairs, loss=loss, regularizer=reg).train()

    texts = questions(topics)
    embeddings = model.encode(texts, convert_to_tensor=True)
    model.append(UniformizerModule(Uniformizer().fit(embeddings, labels=topics)))  # labels are optional
    model.save(f"{folder}/final", create_model_card=False)
    loaded = SentenceTransformer(f"{folder}/final", local_files_only=True, trust_remote_code=True)
    scores = evaluation.retrieval(loaded.encode(questions(topics), convert_to_tensor=True), topics)

recall = scores["recall@1"]
print(f"recall@1 {recall:.2f}", reg.stats())
