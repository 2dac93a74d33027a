"""ResNet-50, after He et al., "Deep Residual Learning for Image Recognition"."""

from __future__ import annotations

from torch import Tensor, nn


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
    layers, channels = [*_normalized(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
