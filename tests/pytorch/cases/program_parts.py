"""The model and the statements that programs.py draws from. Each works in both settings."""

import contextlib
import time
import warnings
from types import SimpleNamespace

import torch
from setting import batch_of
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import hpcdl.torch as hvd

LAYERS = ("middle", "branches", "again", "last")
EDITS = {
    "in place": lambda each, new: each.grad.copy_(new),
    "assignment": lambda each, new: setattr(each, "grad", new),
    "data": lambda each, new: each.grad.data.copy_(new),
    "rebound data": lambda each, new: setattr(each.grad, "data", new),
    "numpy": lambda each, new: each.grad.numpy().__setitem__(..., new.numpy()),
}


def run_out_of_memory(_):
    raise MemoryError


def halve(parameter):
    parameter.grad.mul_(0.5)


class Model(nn.Module):
    def __init__(self, tied, sparse):
        super().__init__()
        self.first = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.table = nn.Embedding(9, 12, sparse=sparse)
        self.middle, self.again = nn.Linear(12, 12), nn.Linear(12, 12)
        wide = nn.Sequential(nn.Linear(12, 400), nn.Tanh(), nn.Linear(400, 12))
        self.branches = nn.ModuleList([nn.Linear(12, 12), wide, nn.Linear(12, 12)])
        self.single = nn.Parameter(torch.randn(12, dtype=torch.float32))
        self.last = nn.Linear(12, 400)
        if tied:
            self.again.weight = self.middle.weight

    def forward(self, inputs, branch, checkpoints=(), reentrant=False, fails_at=None):
        hidden = self.first(inputs).flatten(1)
        if branch != 1:
            hidden = hidden + self.table((inputs[:, 0, 0, 0].abs() * 5).long() % 9)
        layers = self.middle, self.branches[branch], self.again, self.last
        for name, layer in zip(LAYERS, layers):
            hidden = hidden.tanh()
            if name == fails_at:
                hidden.register_hook(run_out_of_memory)
            if name in checkpoints:
                hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
            else:
                hidden = layer(hidden)
        # A term of its own, so that float32's rounding reaches no other parameter.
        single = (self.single * inputs.flatten(1)[:, :12].float()).square().mean()
        return (hidden - 1).square().mean() + single


def make_optimizer(kind, named):
    if kind == "AdamW":  # a small eps would magnify the rounding of gradients near zero
        return AdamW(named.values(), 0.01, eps=1e-3, weight_decay=0.1)
    # Sparse gradients allow no weight decay.
    groups = [
        {"params": [each], "weight_decay": 0 if name == "table.weight" else 0.1}
        for name, each in named.items()
    ]
    return SGD(groups, 0.02, momentum=0.9)


class Training:
    """A program is a list of calls to these methods. Some return tensors to be compared."""

    def __init__(self, setting, tied, sparse, optimizers, op, **options):
        torch.manual_seed(0)
        self.setting, self.op, self.model = setting, op, Model(tied, sparse)
        self.optimizers, self.flat = [], None
        for kind, prefixes in optimizers:
            named = self.named(prefixes)
            part = SimpleNamespace(named_parameters=named.items)
            plain = make_optimizer(kind, named)
            self.optimizers.append(setting.wrap(plain, part, op=getattr(hvd, op), **options))

    def named(self, prefixes=""):
        pairs = self.model.named_parameters()
        return {name: each for name, each in pairs if name.startswith(prefixes)}

    def trainable(self, prefixes=""):
        return [each for each in self.named(prefixes).values() if each.requires_grad]

    def with_dense_gradients(self, prefixes=""):
        chosen = self.named(prefixes).values()
        return [each for each in chosen if each.grad is not None and not each.grad.is_sparse]

    def loss(self, batch, branches, fails_at=None, **options):
        """`branches` has an entry for each rank, which is None if it sits this pass out."""

        def loss_of(rank):
            if branches[rank] is None:
                return None
            inputs, layer = batch_of(rank, batch, (2, 3, 3)), fails_at and fails_at[rank]
            return self.model(inputs, branches[rank], fails_at=layer, **options)

        loss = self.setting.mean_over_ranks(loss_of)
        return self.setting.as_sum(loss) if self.op == "Sum" and loss is not None else loss

    def backward(self, inputs=None, scaled=(), hook=None, **options):
        loss = self.loss(**options)
        handles = [each.register_hook(lambda own: own * 0.7) for each in self.trainable(scaled)]
        handles += self.hook_on_gradient(*hook) if hook else []
        try:
            if loss is not None:
                loss.backward(inputs=inputs and self.trainable(inputs))
        finally:
            for handle in handles:
                handle.remove()

    def hook_on_gradient(self, kind, name):
        """`name` is in the last layer, so it has its gradient long before the first layer does."""
        target, arrived = self.model.get_parameter(name), []
        if kind == "post-accumulate":
            return [target.register_post_accumulate_grad_hook(halve)]
        before = target.grad.clone() if kind == "read" and target.grad is not None else 0

        def later(_):
            time.sleep(0.001)  # lets the gradient's bucket come back
            if kind == "read":
                assert torch.equal(target.grad, before + arrived[0]), "not this rank's own gradient"
            else:
                EDITS[kind](target, target.grad / 2)

        return [target.register_hook(arrived.append), self.model.first.bias.register_hook(later)]

    def troubled_backward(self, agree, **options):
        """Ranks skip it or fail in it, so the others' wait may give way with a warning."""
        with contextlib.suppress(MemoryError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward.. returns before")
            self.backward(**options)
        if agree:
            hvd.allreduce(torch.ones(()), name="trouble")

    def autograd_grad(self, assign=False, **options):
        loss, parameters = self.loss(**options), self.trainable()
        if loss is not None:
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            for each, gradient in zip(parameters, gradients) if assign else []:
                each.grad = gradient

    def freeze(self, prefixes):
        for name, each in self.named().items():
            each.requires_grad_(not name.startswith(prefixes))

    def clip(self, prefixes):
        chosen = self.with_dense_gradients(prefixes)
        doubles = [each for each in chosen if each.dtype == torch.float64]
        if doubles:
            nn.utils.clip_grad_norm_(doubles, 0.05)

    def edit(self, way, prefixes, element, ranks):
        """Clamps alike if `ranks` is None. Otherwise each of them adds a term of its own."""
        for each in self.with_dense_gradients(prefixes):
            new = each.grad.clone()
            index = [element % size for size in new.shape] if element is not None else []
            part = new[tuple(index)]
            if ranks is None:
                part.clamp_(-0.01, 0.01).add_(0.001)
            else:
                own = [0.01 * (rank + 1) for rank in self.setting.ranks if rank in ranks]
                part.add_(sum(own) / len(self.setting.ranks))
            EDITS["data" if way == "numpy" and not each.is_cpu else way](each, new)

    def zero(self, way):
        if way == "optimizer":
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        elif way == "data":
            for each in self.with_dense_gradients():
                each.grad.data.zero_()
        elif way == "flat buffer":
            self.use_flat_buffer()
        else:
            module = self.model.branches if way == "branches" else self.model
            module.zero_grad(set_to_none=way != "model in place")

    def use_flat_buffer(self):
        self.model.table.zero_grad()
        self.model.single.grad = None
        parameters = list(self.named(("first", *LAYERS)).values())
        sizes = [each.numel() for each in parameters]
        self.flat = torch.zeros(sum(sizes)) if self.flat is None else self.flat.zero_()
        for each, part in zip(parameters, self.flat.split(sizes)):
            view = part.as_strided(each.shape, each.stride())
            if each.grad is None or not each.grad.is_set_to(view):
                each.grad = view

    def synchronize(self):
        for optimizer in self.optimizers:
            self.setting.synchronize(optimizer)

    def step(self, order):
        for index in order:
            self.optimizers[index].step()
        return {name: each.detach().clone() for name, each in self.named().items()}

    def compare_gradients(self):
        """Only takes copies, since a collective here could hide a gradient that comes late."""
        pairs = [(name, each.grad) for name, each in self.named().items()]
        return {f"{name}.grad": own.to_dense().clone() for name, own in pairs if own is not None}
