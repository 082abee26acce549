"""Adapts a digit classifier to unevenly lit scans, without their labels, and regularizes both stages.

The images are scikit-learn's digits. The uneven light is simulated.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from uniform_prior import UniformityRegularizer
from uniform_prior.adapters.adda import Adda


def unevenly_lit(images: torch.Tensor) -> torch.Tensor:
    return 0.5 * images + torch.linspace(0, 0.5, 8).repeat(8)


def batch_of(images: torch.Tensor) -> torch.Tensor:
    return torch.randint(len(images), (64,))


torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
order = torch.randperm(len(digits))
images, labels = torch.tensor(pixels).float()[order] / 16, torch.tensor(digits)[order]
source, source_labels = images[:700], labels[:700]
target = unevenly_lit(images[700:1400])
test, test_labels = unevenly_lit(images[1400:]), labels[1400:]

encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
model = nn.Sequential(encoder, nn.Linear(32, 10))
reg = UniformityRegularizer(encoder)


@torch.no_grad()
def target_accuracy() -> float:
    return (model(test).argmax(dim=1) == test_labels).float().mean().item()


# Stage 1: ordinary training on the labelled source.
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(300):
    batch = batch_of(source)
    loss = nn.functional.cross_entropy(model(source[batch]), source_labels[batch]) + reg()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
before = target_accuracy()

# Stage 2: the encoder changes in place, and the classifier on top of it stays as it is.
adda = Adda(encoder, regularizer=reg, hidden=(100, 100))
for _ in range(400):
    source_images, target_images = source[batch_of(source)], target[batch_of(target)]
    stats = adda.step(source_images, target_images)  # no labels
after = target_accuracy()

print(f"accuracy on the target: {before:.2f} before adaptation, {after:.2f} after")
