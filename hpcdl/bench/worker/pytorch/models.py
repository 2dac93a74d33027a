"""The models of the training benchmark, with random weights and data."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..plan import GPT, RESNET, TINY, TINY_ELEMENTS, TINY_TENSORS, Model, Plan

_VOCABULARY, _POSITIONS, _WIDTH, _HEADS, _BLOCKS = 50257, 1024, 768, 12, 6  # of distilgpt2


def model_and_batches(name: str, plan: Plan) -> tuple[nn.Module, Tensor]:
    """Every rank makes the same weights, and knows every rank's batch."""
    torch.manual_seed(0)
    ranks, on_gpu = plan.ranks, plan.device == "cuda"
    if name == RESNET:
        model, batches = resnet50(), torch.randn(ranks, 64 if on_gpu else 2, 3, 224, 224)
    elif name == GPT:
        sequences, length = (8, 512) if on_gpu else (1, 32)
        model, batches = DistilGpt2(), torch.randint(_VOCABULARY, (ranks, sequences, length))
    elif name == TINY:
        model, batches = TinyTensors(TINY_TENSORS), torch.randn(ranks, TINY_ELEMENTS)
    else:
        shape = plan.shapes[name]
        model, batches = _linear_layers(shape), torch.randn(ranks, shape.batch, shape.width)
    return model.to(plan.device), batches.to(plan.device)


def _linear_layers(shape: Model) -> nn.Module:
    layers = [nn.Linear(shape.width, shape.width) for _ in range(shape.layers)]
    for layer in layers:
        # Keeps the signal's size. By default it fades towards denormals, which are slow.
        nn.init.normal_(layer.weight, std=shape.width**-0.5)
    return nn.Sequential(*layers)


class TinyTensors(nn.Module):
    """Computes next to nothing, so a step shows the cost of each gradient."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(TINY_ELEMENTS) for _ in range(count))
        self._listed = list(self.rows)

    def forward(self, batch: Tensor) -> Tensor:
        return torch.stack(self._listed) * batch


def _normalized(*convolution: int) -> list[nn.Module]:
    inputs, outputs, size, stride = convolution
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = [*_normalized(inputs, width, 1, 1), nn.ReLU(True)]
        middle = [*_normalized(width, width, 3, stride), nn.ReLU(True)]
        self.residual = nn.Sequential(*narrow, *middle, *_normalized(width, 4 * width, 1, 1))
        projection = [] if inputs == 4 * width else _normalized(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.residual(images) + self.shortcut(images), True)


def resnet50() -> nn.Module:
    """After He et al., "Deep Residual Learning for Image Recognition"."""
    layers, channels = [*_normalized(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.inputs = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.output = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, states: Tensor) -> Tensor:
        heads = self.inputs(self.norm(states)).view(*states.shape[:2], 3, _HEADS, -1)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return attended


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = _Attention()
        self.perceptron = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, states: Tensor) -> Tensor:
        states = states + self.attention(states)
        output: Tensor = states + self.perceptron(states)
        return output


class DistilGpt2(nn.Module):
    """GPT-2 with six blocks. Dropout is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_POSITIONS, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)), nn.LayerNorm(_WIDTH))
        for embedding in (self.tokens, self.positions):
            embedding.weight.data.mul_(0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return nn.functional.linear(self.blocks(states), self.tokens.weight)
