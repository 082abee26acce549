"""Second-order MAML on torchmeta's sine waves, with the regularizer on the penultimate layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior.adapters.torchmeta import adapt, attach_maml, load


def main() -> None:
    torch.manual_seed(0)
    torchmeta = load()
    linear = torchmeta.modules.MetaLinear
    model = torchmeta.modules.MetaSequential(linear(1, 40), nn.ReLU(), linear(40, 40), nn.ReLU(), linear(40, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    reg = attach_maml(model)  # added

    def query_loss(batch: dict[str, list[Tensor]]) -> Tensor:
        losses = []
        for task in zip(*batch["train"], *batch["test"], strict=True):
            support, support_targets, query, query_targets = (part.float() for part in task)
            params = adapt(model, support, support_targets, regularizer=reg, step_size=0.01, criterion=F.mse_loss)
            losses.append(F.mse_loss(model(query, params=params), query_targets))
        return torch.stack(losses).mean()

    def train_step(batch: dict[str, list[Tensor]]) -> None:
        loss = query_loss(batch) + reg()  # added: + reg()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    training, testing = (torchmeta.toy.helpers.sinusoid(shots=10, num_tasks=1200, seed=seed) for seed in (0, 1))
    held_out = next(iter(torchmeta.utils.data.BatchMetaDataLoader(testing, batch_size=50)))
    with torch.no_grad():
        print(f"error on new waves, before: {query_loss(held_out):.3f}")

    for batch in torchmeta.utils.data.BatchMetaDataLoader(training, batch_size=4):
        train_step(batch)

    with torch.no_grad():
        print(f"error on new waves, after: {query_loss(held_out):.3f}")
    print(reg.stats())


if __name__ == "__main__":
    main()
