"""Fine-tunes GPT-2 on a text file, with DDP, FSDP2 or a sharded optimizer.

    pip install transformers
    hpcdl run -np 2 python examples/pytorch_finetune_gpt2.py book.txt
    hpcdl run -np 2 python examples/pytorch_finetune_gpt2.py book.txt --fsdp --output tuned
    hpcdl submit -N 2 -t 30 --requeue -- \\
        python examples/pytorch_finetune_gpt2.py book.txt --shard --checkpoint saved

Compute nodes are often offline. Fetch the model on a login node, and give --model its folder:

    hf download distilbert/distilgpt2 --include '*.json' --include '*.safetensors' --local-dir gpt2
"""

from __future__ import annotations

import argparse
import codecs
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hpcdl.torch as hvd

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class InputError(Exception):
    """Something that the user can put right."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("--encoding", help="default: UTF-8, UTF-16, UTF-32 or Windows-1252")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    parser.add_argument("--checkpoint", type=Path, help="resume from here, on any number of ranks")
    in_place_of_ddp = parser.add_mutually_exclusive_group()
    in_place_of_ddp.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    in_place_of_ddp.add_argument("--shard", action="store_true", help="shard the optimizer")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--batch-size", type=positive, default=4, help="of each rank")
    parser.add_argument("--block-size", type=positive, default=128, help="tokens in a sample")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--workers", type=int, default=1, help="loader processes for each rank")
    return parser.parse_args()


def decode(data: bytes) -> str:
    for encoding, marks in BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return data.decode(encoding)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        report("the text is not UTF-8, so it is read as Windows-1252; --encoding names another")
        return data.decode("cp1252")


def read_text(path: Path, encoding: str | None) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(encoding) if encoding else decode(data)
    except (OSError, LookupError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not plain text, or needs another --encoding")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_model(name: str) -> tuple[Any, Any]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the model {name}. On a node that is offline, give --model a folder "
            f"that holds it.\n{error}"
        ) from None


def cut_into_blocks(text: str, tokenizer: Any, block_size: int, longest: int) -> Tensor:
    if not 2 <= block_size <= longest:
        raise InputError(f"--block-size must be from 2 to {longest} for this model")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    ranks = dist.get_world_size()
    if len(tokens) < ranks * block_size:
        raise InputError(
            f"the text is too short: it has {len(tokens)} tokens, and a block of {block_size} for "
            f"each rank takes {ranks * block_size}. Use a longer text or a smaller --block-size"
        )
    return tokens.unfold(0, block_size, block_size)


def shard(model: Any, device: torch.device) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for layer in stacks[0]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model: Any, blocks: Tensor, device: torch.device, arguments: argparse.Namespace) -> bool:
    """Returns False if it has stopped for a requeue."""
    data = TensorDataset(blocks)
    sampler = hvd.elastic.ElasticSampler(data)  # it resumes within an epoch, at any size
    loader = DataLoader(
        data,
        batch_size=arguments.batch_size,
        sampler=sampler,
        num_workers=arguments.workers,
        # Forking workers anew each epoch is slow in a process that has MPI's memory registered.
        persistent_workers=arguments.workers > 0,
        pin_memory=torch.cuda.is_available(),
    )
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    if arguments.shard:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=True)
    parts = {"model": getattr(model, "module", model), "optimizer": optimizer, "sampler": sampler}
    if arguments.checkpoint:
        resume(parts, arguments)
    model.train()
    for epoch in range(sampler.epoch, arguments.epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for step, (batch,) in enumerate(loader, 1):
            if arguments.checkpoint and hvd.preempted():
                checkpoint(parts, arguments)
                return False
            tokens = batch.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            sampler.record_batch(step, len(tokens))
            total += loss.detach() * len(tokens)
            if step % 10 == 0:
                report(f"  step {step}/{len(loader)}: loss on rank 0 {loss.item():.4f}")
        dist.all_reduce(total, dist.ReduceOp.AVG)
        report(f"epoch {epoch + 1}/{arguments.epochs}: loss {total / len(sampler):.4f}")
        sampler.set_epoch(epoch + 1)
        if arguments.checkpoint:
            checkpoint(parts, arguments)
    return True


def checkpoint(parts: dict[str, Any], arguments: argparse.Namespace) -> None:
    state = {name: part.state_dict() for name, part in parts.items()}
    hvd.save_checkpoint(state, arguments.checkpoint)


def resume(parts: dict[str, Any], arguments: argparse.Namespace) -> None:
    if saved := hvd.load_checkpoint(arguments.checkpoint, whole=not arguments.fsdp):
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        sampler = parts["sampler"]
        report(f"resuming in epoch {sampler.epoch + 1}, after {sampler.processed_num} blocks")


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    # All ranks take part in gathering shards. Tied weights come once, and are tied on loading.
    weights = {
        name: parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        for name, parameter in model.named_parameters()
    }
    if dist.get_rank() == 0:
        whole = transformers.AutoModelForCausalLM.from_config(model.config)  # type: ignore[no-untyped-call]
        whole.load_state_dict(weights, strict=False)
        whole.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        report(f"saved in {folder}")


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def fine_tune(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text, arguments.encoding)
    model, tokenizer = load_model(arguments.model)
    longest = model.config.max_position_embeddings
    blocks = cut_into_blocks(text, tokenizer, arguments.block_size, longest)
    if arguments.output:
        try:  # now, and not after hours of training
            arguments.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {arguments.output}: {error}") from None

    torch.manual_seed(dist.get_rank())  # for dropout
    report(f"training on {len(blocks)} blocks of text, ranks: {dist.get_world_size()}")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.gpu_index())
        torch.cuda.set_device(device)
    if arguments.fsdp:
        wrapped = shard(model, device)  # which moves only this rank's shards to the GPU
    elif arguments.shard:
        hvd.broadcast_parameters(wrapped := model.to(device), root_rank=0)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model.to(device))
    if train(wrapped, blocks, device, arguments) and arguments.output:
        save(model, tokenizer, arguments.output)


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("hpcdl")
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        fine_tune(arguments)
    except InputError as error:
        sys.exit(f"error: {error}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
