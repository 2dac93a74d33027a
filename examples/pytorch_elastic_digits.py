"""Trains a small CNN on handwritten digits, and carries on when ranks are lost or added.

    hpcdl run -np 4 --min-np 2 python examples/pytorch_elastic_digits.py --use-adasum
    hpcdl submit -N 4 --elastic --min-nodes 2 --wait -- python examples/pytorch_elastic_digits.py

Each rank prints its process id. Kill any of them while it trains.

The digits are from the UCI repository (E. Alpaydin and C. Kaynak), and ship with scikit-learn.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
from pytorch_digits import accuracy, load_data, make_model, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpcdl.torch as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--use-adasum", action="store_true", help="combine updates by Adasum")
    parser.add_argument("--batches-per-commit", type=int, default=1)
    parser.add_argument("--checkpoint", help="also keep the state in this file, and resume from it")
    return parser.parse_args()


@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState,
    data: tuple[TensorDataset, TensorDataset],
    arguments: argparse.Namespace,
    device: torch.device,
) -> None:
    """Is called again after each change of ranks, so it takes its position from the state."""
    report(f"epoch {state.epoch + 1} goes on at size {hvd.size()}")
    loader = DataLoader(data[0], arguments.batch_size, sampler=state.sampler)
    while state.epoch < arguments.epochs:
        for batch, (images, labels) in enumerate(loader):
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images.to(device)), labels.to(device))
            loss.backward()  # type: ignore[no-untyped-call]
            state.optimizer.step()
            state.sampler.record_batch(batch, arguments.batch_size)
            state.losses.append(loss.item())
            if (batch + 1) % arguments.batches_per_commit == 0:
                state.commit()
        mean_loss = hvd.allreduce(torch.tensor(state.losses).mean())
        report(f"epoch {state.epoch + 1}/{arguments.epochs}: loss {mean_loss:.4f}")
        state.epoch, state.losses = state.epoch + 1, []
        state.sampler.set_epoch(state.epoch)
        state.scheduler.step()
        state.commit()
    report(f"test accuracy: {accuracy(state.model, data[1], device):.4f}")


def main() -> None:
    arguments = parse_arguments()
    # All that is slow comes before init(), since a rank that joins later keeps the others waiting.
    data = load_data()
    hvd.init()
    print(f"process {os.getpid()} starts as rank {hvd.rank()}", flush=True)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.gpu_index())
        torch.cuda.set_device(device)
    torch.manual_seed(0)

    model = make_model().to(device)
    groups: list[dict[str, Any]] = [
        {"params": [each for each in model.parameters() if each.dim() > 1]},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0},
    ]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(groups, arguments.lr),
        model.named_parameters(),
        op=hvd.Adasum if arguments.use_adasum else hvd.Average,
    )
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs),
        sampler=hvd.elastic.ElasticSampler(data[0]),
        epoch=0,
        losses=[],
    )
    if arguments.checkpoint:
        state.keep_on_disk(arguments.checkpoint, seconds=10)
    train(state, data, arguments, device)


if __name__ == "__main__":
    main()
