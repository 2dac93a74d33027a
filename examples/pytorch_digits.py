"""Trains a small CNN on scikit-learn's handwritten digits, with the data sharded over the ranks.

    python examples/pytorch_digits.py
    hpcdl run -np 2 python examples/pytorch_digits.py
    hpcdl submit -N 2 --ntasks-per-node 2 --wait -- python examples/pytorch_digits.py

The digits are from the UCI repository (E. Alpaydin and C. Kaynak), and ship with scikit-learn.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hpcdl.torch as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="of all ranks together")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
    return parser.parse_args()


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), stratify=labels, random_state=0)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def accuracy(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    """Each rank scores its share, and the counts are added up."""
    images, labels = data[hvd.rank() :: hvd.size()]
    with torch.no_grad():
        correct = (model(images.to(device)).argmax(1) == labels.to(device)).sum()
    return int(hvd.allreduce(correct, op=hvd.Sum)) / len(data)


def report(text: str) -> None:
    if hvd.rank() == 0:
        print(text, flush=True)


def main() -> None:
    arguments = parse_arguments()
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.gpu_index())
        torch.cuda.set_device(device)
    torch.manual_seed(0)

    train, test = load_data()
    sampler: DistributedSampler[Any] = DistributedSampler(train, hvd.size(), hvd.rank())
    loader = DataLoader(
        train,
        batch_size=max(1, arguments.batch_size // hvd.size()),
        sampler=sampler,
        num_workers=arguments.workers,
        # Forking workers anew each epoch is slow in a process that has MPI's memory registered.
        persistent_workers=arguments.workers > 0,
        pin_memory=torch.cuda.is_available(),
    )

    model = make_model().to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), arguments.lr), model.named_parameters()
    )

    report(f"training on {len(train)} images, ranks: {hvd.size()}, nodes: {hvd.cross_size()}")
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        losses = []
        for images, labels in loader:
            optimizer.zero_grad()
            scores = model(images.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.detach())
        mean_loss = hvd.allreduce(torch.stack(losses).mean())
        report(f"epoch {epoch + 1}/{arguments.epochs}: loss {mean_loss:.4f}")

    report(f"test accuracy: {accuracy(model, test, device):.4f}")


if __name__ == "__main__":
    main()
