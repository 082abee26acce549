"""The regularizer under DistributedDataParallel: torchrun --nproc-per-node 2 integrations/torchrun_ddp.py"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from uniform_prior import UniformityRegularizer


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    torch.manual_seed(dist.get_rank())

    pixels, targets = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(targets)
    training = TensorDataset(images[:1500], labels[:1500])
    sampler: DistributedSampler = DistributedSampler(training)

    encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    model = DistributedDataParallel(nn.Sequential(encoder, nn.Linear(64, 10)).to(device))
    reg = UniformityRegularizer(encoder)  # added
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(training, batch_size=32, sampler=sampler):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device)) + reg()  # added, on every rank
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    with torch.no_grad():
        accuracy = (model.module(images[1500:].to(device)).argmax(1).cpu() == labels[1500:]).float().mean()
    entropy = reg.stats()["entropy"]  # of this rank's last batch
    print(f"rank {dist.get_rank()}: accuracy {accuracy:.3f}, entropy {entropy:.3f}\n", end="")
    dist.barrier()  # without it, torch 2.6 can hang as it destroys the group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
