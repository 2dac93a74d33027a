"""The models of the training benchmark, with random weights and data."""

from __future__ import annotations

import torch

from ..plan import GPT, RESNET, Model, Plan
from .gpt import VOCABULARY, DistilGpt2
from .resnet import resnet50


def model_and_batches(name: str, plan: Plan) -> tuple[torch.nn.Module, torch.Tensor]:
    """Every rank makes the same weights, and knows every rank's batch."""
    torch.manual_seed(0)
    ranks, on_gpu = plan.ranks, plan.device == "cuda"
    if name == RESNET:
        model, batches = resnet50(), torch.randn(ranks, 64 if on_gpu else 2, 3, 224, 224)
    elif name == GPT:
        sequences, length = (8, 512) if on_gpu else (1, 32)
        model, batches = DistilGpt2(), torch.randint(VOCABULARY, (ranks, sequences, length))
    else:
        shape = plan.shapes[name]
        model, batches = _linear_layers(shape), torch.randn(ranks, shape.batch, shape.width)
    return model.to(plan.device), batches.to(plan.device)


def _linear_layers(shape: Model) -> torch.nn.Module:
    layers = [torch.nn.Linear(shape.width, shape.width) for _ in range(shape.layers)]
    for layer in layers:
        # Keeps the signal's size. By default it fades towards denormals, which are slow.
        torch.nn.init.normal_(layer.weight, std=shape.width**-0.5)
    return torch.nn.Sequential(*layers)
