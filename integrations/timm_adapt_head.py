"""Adapts a timm classifier to a folder of images from a new domain. Neither folder needs labels."""

import argparse
import csv
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch.utils.data import DataLoader

from uniform_prior import adapt_head, embed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a timm name, such as resnet18.a1_in1k")
parser.add_argument("source", type=Path, help="a folder of images like those that trained the model, of every class")
parser.add_argument("target", type=Path, help="a folder of images from the new domain")
parser.add_argument("--weights", type=Path, help="your own .safetensors file (default: the published weights)")
parser.add_argument("--num-classes", type=int, help="of your own weights")
parser.add_argument("--same-mix", action="store_true", help="both folders hold the classes in the same shares")
parser.add_argument("--out", type=Path, default=Path("runs/adapted"), help="default: %(default)s")
options = parser.parse_args()
if options.weights and (options.weights.suffix != ".safetensors" or not options.weights.is_file()):
    parser.error("--weights must be a .safetensors file. Write one with safetensors.torch.save_file.")
if options.num_classes and not options.weights:
    parser.error("--num-classes needs --weights, or the classifier would be untrained.")
try:
    source, target = (ImageDataset(str(folder)) for folder in (options.source, options.target))
    options.out.mkdir(parents=True, exist_ok=True)
    model: Any = timm.create_model(
        options.model, pretrained=not options.weights, num_classes=options.num_classes, checkpoint_path=options.weights
    )
except (AssertionError, OSError, RuntimeError) as error:
    parser.error(f"{error}\nCheck both folders, the model's name, --weights and --num-classes.")

model.to("cuda" if torch.cuda.is_available() else "cpu")
source.transform = target.transform = create_transform(**resolve_model_data_config(model))
classifier = model.get_classifier()
source_features, _ = embed(model, DataLoader(source, 64), layer=classifier, source="input")
target_features, _ = embed(model, DataLoader(target, 64), layer=classifier, source="input")

head = adapt_head(classifier, source_features, target_features, class_shares="source" if options.same_mix else None)
print(head.report)

save_file(head.state_dict(), options.out / "head.safetensors")
logits = classifier.cpu()(target_features)
before = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
with (options.out / "predictions.csv").open("w", encoding="utf-8", newline="") as file:
    rows = zip(target.filenames(), before.tolist(), head.predict(target_features).tolist(), strict=True)
    csv.writer(file).writerows([("file", "before", "after"), *rows])
print(f"Wrote head.safetensors and predictions.csv to {options.out}")

if isinstance(classifier, torch.nn.Linear) and classifier.bias is not None:
    linear = head.to_linear(target_features)
    classifier.load_state_dict(linear.state_dict())
    save_file(model.state_dict(), options.out / "adapted-model.safetensors")  # for create_model(checkpoint_path=...)
    print(f"adapted-model.safetensors loads into the stock model, which agrees on {linear.agreement:.1%} of new rows.")
