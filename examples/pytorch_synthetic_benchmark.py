"""Measures how many images a second the ranks train a ResNet on, with random data.

    python examples/pytorch_synthetic_benchmark.py
    hpcdl run -np 2 python examples/pytorch_synthetic_benchmark.py --model resnet50 --batch-size 32

The networks follow He et al., "Deep Residual Learning for Image Recognition".
"""

from __future__ import annotations

import argparse
import time

import torch
from torch import Tensor, nn

import hpcdl.torch as hvd

CLASSES = 1000
# The blocks in each stage, and whether they are bottlenecks.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=RESNETS, default="resnet50")
    parser.add_argument("--batch-size", type=positive, default=32, help="of each rank")
    parser.add_argument("--image-size", type=positive, default=224)
    parser.add_argument("--num-warmup-batches", type=int, default=2)
    parser.add_argument("--num-batches-per-iter", type=positive, default=2)
    parser.add_argument("--num-iters", type=positive, default=5)
    parser.add_argument("--fp16-allreduce", action="store_true", help="compress the gradients")
    parser.add_argument("--use-adasum", action="store_true", help="in place of averaging")
    arguments = parser.parse_args()
    if arguments.batch_size == 1 and arguments.image_size <= 32:
        parser.error("batch normalization needs a batch of 2, or images larger than 32")
    return arguments


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.residual = nn.Sequential(
                convolution(inputs, width, 1),
                nn.ReLU(inplace=True),
                convolution(width, width, 3, stride),
                nn.ReLU(inplace=True),
                convolution(width, self.outputs, 1),
            )
        else:
            self.residual = nn.Sequential(
                convolution(inputs, width, 3, stride),
                nn.ReLU(inplace=True),
                convolution(width, width, 3),
            )
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = convolution(inputs, self.outputs, 1, stride) if reshapes else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu_(self.residual(images) + self.shortcut(images))


def make_resnet(name: str) -> nn.Module:
    stages, bottleneck = RESNETS[name]
    channels = 64
    layers = [convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    for stage, blocks in enumerate(stages):
        for index in range(blocks):
            block = Block(channels, 64 << stage, 2 if stage > 0 and index == 0 else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


def report(text: str) -> None:
    if hvd.rank() == 0:
        print(text, flush=True)


def summary(rates: Tensor) -> str:
    spread = f" +- {rates.std():.1f}" if len(rates) > 1 else ""
    return f"{rates.mean():.1f}{spread}"


def main() -> None:
    arguments = parse_arguments()
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.gpu_index())
        torch.cuda.set_device(device)
    torch.manual_seed(hvd.rank())

    model = make_resnet(arguments.model).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01),
        model.named_parameters(),
        compression=hvd.Compression.fp16 if arguments.fp16_allreduce else hvd.Compression.none,
        op=hvd.Adasum if arguments.use_adasum else hvd.Average,
    )
    # One batch, made once, so that no loader is part of the measurement.
    side = arguments.image_size
    images = torch.randn(arguments.batch_size, 3, side, side, device=device)
    labels = torch.randint(CLASSES, (arguments.batch_size,), device=device)

    def train(batches: int) -> None:
        for _ in range(batches):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()  # or the clock would time only the launches

    parameters = sum(parameter.numel() for parameter in model.parameters())
    report(f"model: {arguments.model}, {parameters:,} parameters")
    report(f"batch size: {arguments.batch_size} for each rank, ranks: {hvd.size()}")
    train(arguments.num_warmup_batches)

    rates = torch.zeros(arguments.num_iters)
    for iteration in range(arguments.num_iters):
        hvd.barrier()
        start = time.perf_counter()
        train(arguments.num_batches_per_iter)
        slowest = hvd.allreduce(torch.tensor(time.perf_counter() - start), op=hvd.Max)
        rates[iteration] = arguments.batch_size * arguments.num_batches_per_iter / slowest
        report(f"iteration {iteration + 1}: {rates[iteration]:.1f} images per second per rank")
    report(f"images per second per rank: {summary(rates)}")
    report(f"images per second in total: {summary(rates * hvd.size())}")


if __name__ == "__main__":
    main()
