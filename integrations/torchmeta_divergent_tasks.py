"""A prototypical network learns from unlabelled images: DivergentTaskSampler feeds torchmeta's loader."""

import torch
import torch.nn.functional as F
from torch import nn

from uniform_prior import DivergentTaskSampler
from uniform_prior.adapters.torchmeta import attach_metric, load

WAYS = 5


def main() -> None:
    torch.manual_seed(0)
    utils = load().utils
    # Any images will do in their place, as will a data set such as torchmeta's Omniglot. No label is read.
    patterns = F.interpolate(torch.rand(20, 1, 4, 4), size=16, mode="bilinear")
    images = patterns.repeat(20, 1, 1, 1) + 0.05 * torch.randn(400, 1, 16, 16)

    encoder = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        nn.Flatten(),
    )
    optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
    tasks = DivergentTaskSampler(images, encoder, ways=WAYS, shots=1, test_shots=3, num_tasks=8)
    loader = utils.data.BatchMetaDataLoader(tasks, batch_size=2)  # no workers: the search reads the live encoder

    # --8<-- [start:train]
    reg = attach_metric(encoder)  # added
    for epoch in range(3):
        tasks.set_epoch(epoch)
        losses = []
        for batch in loader:
            (support, support_labels), (query, query_labels) = batch["train"], batch["test"]
            support, query = (encoder(x.flatten(0, 1)).unflatten(0, x.shape[:2]) for x in (support, query))
            loss = utils.prototypical_loss(utils.get_prototypes(support, support_labels, WAYS), query, query_labels)
            optimizer.zero_grad()
            (loss + reg()).backward()  # added: + reg()
            optimizer.step()
            # --8<-- [end:train]
            losses.append(loss.item())
        print(f"epoch {epoch}, mean query loss: {sum(losses) / len(losses):.3f}")
    print(reg.stats())


if __name__ == "__main__":
    main()
