"""What real training loops do. Each must give what one process gets from all the data."""

import copy
import io
import warnings

import torch
from harness import raises
from setting import Distributed, batch_of, equals_one_process, make_model
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, SparseAdam
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_device import DEVICE

import hpcdl.torch as hvd


def train(setting, model, optimizer, steps=range(4), after_backward=None, **options):
    for step in steps:
        optimizer.zero_grad()
        setting.loss(model, step, **options).backward()
        if after_backward:
            after_backward()
        optimizer.step()
    return model


def adam(setting, model, **options):
    return setting.wrap(AdamW(model.parameters(), 0.02), model, **options)


def sgd(setting, model, **options):
    return setting.wrap(SGD(model.parameters(), 0.1, momentum=0.9), model, **options)


def with_options(**options):
    def idiom(setting):
        model = make_model()
        return train(setting, model, sgd(setting, model, **options))

    return idiom


case_plain = equals_one_process(with_options())
case_groups = equals_one_process(with_options(groups=2))
case_predivide = equals_one_process(with_options(gradient_predivide_factor=4.0))
case_horovods_timing = equals_one_process(with_options(wait_in_backward=False))
case_fp16 = equals_one_process(with_options(compression=hvd.Compression.fp16), tolerance=1e-3)
case_bf16 = equals_one_process(with_options(compression=hvd.Compression.bf16), tolerance=1e-2)


@equals_one_process
def case_clipping_needs_no_synchronize(setting):
    model = make_model()
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # noqa: E731
    return train(setting, model, sgd(setting, model), after_backward=clip)


def summing(zero, synchronize=False, **options):
    def idiom(setting):
        model = make_model()
        optimizer = setting.wrap(SGD(model.parameters(), 0.01), op=hvd.Sum, **options)
        for step in range(4):
            zero(model, optimizer)
            for part in range(2):
                setting.as_sum(setting.loss(model, 2 * step + part)).backward()
            if synchronize:
                setting.synchronize(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model

    return equals_one_process(idiom)


case_sum_counts_nothing_twice = summing(lambda _, optimizer: optimizer.zero_grad(), True)
case_sum_zeroed_in_place = summing(lambda model, _: model.zero_grad(set_to_none=False))
case_sum_never_zeroed = summing(lambda *_: None)
case_sum_with_horovods_timing = summing(lambda model, _: model.zero_grad(), wait_in_backward=False)


def accumulating(remainder):
    def idiom(setting):
        model = make_model()
        optimizer = adam(setting, model, backward_passes_per_step=4)
        for epoch in range(3):
            for index in range(10):
                setting.loss(model, 10 * epoch + index).backward()
                if index % 4 == 3:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                if index % 4 == 3 or (index == 9 and remainder == "step"):
                    optimizer.step()
                    optimizer.zero_grad()
            if remainder == "drop":
                model.zero_grad()
        return model

    return equals_one_process(idiom)


case_r02_step_on_the_remainder = accumulating("step")
case_r02_carry_the_remainder = accumulating("carry")
case_r02_drop_the_remainder = accumulating("drop")


@equals_one_process
def case_r03_generator_and_discriminator(setting):
    generator, critic = make_model(1), nn.Linear(2, 1)
    both = nn.Sequential(generator, critic)
    optimizers = adam(setting, critic), adam(setting, generator)
    for step in range(6):
        optimizer = optimizers[step % 2]
        optimizer.zero_grad()
        (setting.loss(both, step) * (-1) ** step).backward()
        optimizer.step()
    return both


@equals_one_process
def case_r03_discarded_backward(setting):
    model = make_model()
    optimizer = adam(setting, model)
    setting.loss(model, 99).backward()
    return train(setting, model, optimizer)


@equals_one_process
def case_r05_unused_parameters(setting):
    heads = nn.ModuleList(make_model(seed) for seed in range(3))
    optimizer = adam(setting, heads)
    for step in range(4):
        optimizer.zero_grad()
        setting.mean_over_ranks(
            lambda rank, step=step: heads[(rank * step) % 2](batch_of(rank, step)).square().mean()
        ).backward()
        nn.utils.clip_grad_norm_(heads.parameters(), 0.1)
        optimizer.step()
    assert all(each.grad is None and each not in optimizer.state for each in heads[2].parameters())
    return [*heads.parameters(), *(state["step"] for state in optimizer.state.values())]


@equals_one_process
def case_ranks_run_different_numbers_of_passes(setting):
    model = make_model()
    optimizer = adam(setting, model)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(3):
            loss = setting.mean_over_ranks(
                lambda rank, step=step, part=part: (
                    model(batch_of(rank, 3 * step + part)).square().mean()
                    if part < (rank + step) % 4
                    else None
                )
            )
            if loss is not None:
                loss.backward()
        optimizer.step()
    return model


def skipping_backward(reduce_loss):
    def idiom(setting):
        model = make_model()
        optimizer = adam(setting, model)
        for step in range(3):
            optimizer.zero_grad()
            loss = setting.mean_over_ranks(
                lambda rank, step=step: (
                    None if rank == step else model(batch_of(rank, step)).square().mean()
                )
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if loss is not None:
                    loss.backward()
            reduce_loss()
            optimizer.step()
        return model

    return equals_one_process(idiom)


case_a_rank_skips_backward_and_all_reduce_the_loss = skipping_backward(
    lambda: hvd.allreduce(torch.ones(()))
)


def reduce_inside_a_backward_pass():
    value = torch.ones((), requires_grad=True)
    value.register_hook(hvd.allreduce)
    value.exp().backward()


case_a_rank_skips_backward_and_all_reduce_inside_another = skipping_backward(
    reduce_inside_a_backward_pass
)


def case_a_rank_skips_backward_and_the_loss_goes_over_another_set():
    twin = hvd.add_process_set(range(hvd.size()), members_only=True)
    skipping_backward(lambda: hvd.allreduce(torch.ones(()), process_set=twin))()


def checkpointing(reentrant):
    def idiom(setting):
        model = make_model()
        optimizer = sgd(setting, model)

        def forward(inputs):
            hidden = model[0](inputs)
            for _ in range(3):  # one layer, so its gradient is accumulated three times
                hidden = checkpoint(model[2:4], hidden, use_reentrant=reentrant)
            return checkpoint(model[4], hidden, use_reentrant=reentrant)

        for step in range(3):
            optimizer.zero_grad()
            setting.loss(forward, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return model

    return equals_one_process(idiom)


case_reentrant_checkpointing = checkpointing(True)
case_checkpointing = checkpointing(False)


@equals_one_process
def case_every_parameter_inside_nested_checkpoints(setting):
    model = make_model()
    optimizer = sgd(setting, model, backward_passes_per_step=2)
    inner = lambda inputs: checkpoint(model, inputs * 2, use_reentrant=True)  # noqa: E731
    outer = lambda inputs: checkpoint(inner, inputs.requires_grad_(), use_reentrant=True)  # noqa: E731
    for step in range(0, 6, 2):
        optimizer.zero_grad()
        setting.loss(outer, step).backward()
        setting.loss(outer, step + 1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return model


@equals_one_process
def case_shared_frozen_and_thawed_weights(setting):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    optimizer = setting.wrap(SGD(model[:3].parameters(), 0.1), model)
    clip = lambda: nn.utils.clip_grad_norm_(model[:3].parameters(), 0.01)  # noqa: E731
    train(setting, model, optimizer, after_backward=clip)
    model[2].requires_grad_(True)
    model[0].bias.requires_grad_(False)
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.3})
    return train(setting, model, optimizer, after_backward=clip)


@equals_one_process
def case_two_optimizers_share_parameters(setting):
    model = make_model()
    whole, head = sgd(setting, model), adam(setting, model[2:])
    for step in range(3):
        model.zero_grad()
        setting.loss(model, step).backward()
        whole.step()
        head.step()
    return train(setting, model, adam(setting, model))


@equals_one_process
def case_channels_last(setting):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
    model = model.to(memory_format=torch.channels_last)
    return train(setting, model, sgd(setting, model), shape=(3, 6, 6))


@equals_one_process
def case_schedulers_made_before_and_after_survive_a_resume(setting):
    def build():
        model = make_model()
        plain = AdamW(model.parameters(), 0.02)
        early = torch.optim.lr_scheduler.ExponentialLR(plain, 0.7)
        optimizer = setting.wrap(plain, model)
        return model, optimizer, early, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def run(parts, steps):
        for step in steps:
            train(setting, parts[0], parts[1], [step])
            parts[2].step()
            parts[3].step()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step|.*has been overridden")
        parts, file = build(), io.BytesIO()
        run(parts, range(3))
        torch.save([part.state_dict() for part in parts], file)
        file.seek(0)
        parts = build()
        for part, saved in zip(parts, torch.load(file, weights_only=False)):
            part.load_state_dict(saved)
        run(parts, range(3, 6))
    return parts[0]


@equals_one_process
def case_wrapping_keeps_the_state_and_hooks_run_once(setting):
    model = make_model()
    plain, calls = AdamW(model.parameters(), 0.02), []
    model(batch_of(0, 0)).sum().backward()
    plain.step()
    optimizer = setting.wrap(plain, model)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    return [*train(setting, model, optimizer).parameters(), torch.tensor(len(calls))]


def with_closure(make_optimizer):
    def idiom(setting):
        model = make_model()
        optimizer = setting.wrap(make_optimizer(model.parameters()), model)
        for step in range(2):

            def closure(step=step):
                optimizer.zero_grad()
                loss = setting.loss(model, step)
                loss.backward()
                return loss

            optimizer.step(closure)
        return model

    return equals_one_process(idiom, tolerance=1e-8)


case_closure = with_closure(AdamW)
case_lbfgs = with_closure(lambda each: LBFGS(each, max_iter=4, line_search_fn="strong_wolfe"))


def by_hand(op):
    def idiom(setting):
        model = make_model()
        optimizer = sgd(setting, model, op=op)
        for step in range(3):
            loss = setting.loss(model, step)
            loss = setting.as_sum(loss) if op == hvd.Sum else loss
            for each, gradient in zip(
                model.parameters(), torch.autograd.grad(loss, [*model.parameters()])
            ):
                each.grad = gradient if step < 2 else each.grad.copy_(gradient)
            optimizer.step()
        return model

    return equals_one_process(idiom)


case_gradients_set_by_hand = by_hand(hvd.Average)
case_summed_gradients_set_by_hand = by_hand(hvd.Sum)


@equals_one_process
def case_gradient_penalty(setting):
    model = make_model()
    optimizer = adam(setting, model)

    def penalty(rank):
        inputs = batch_of(rank, 0).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean()

    for _ in range(3):
        optimizer.zero_grad()
        setting.mean_over_ranks(penalty).backward()
        optimizer.step()
    return model


@equals_one_process(tolerance=2e-2)
def case_autocast(setting):
    torch.set_default_dtype(torch.float32)
    model = make_model()
    forward = torch.autocast(DEVICE, torch.bfloat16)(lambda inputs: model(inputs).float())
    train(setting, forward, sgd(setting, model))
    return model


@equals_one_process(tolerance=1e-5)
def case_r11_loss_scaling_with_an_overflow_on_one_rank(setting):
    torch.set_default_dtype(torch.float32)
    model = make_model()
    if not hasattr(torch.amp, "GradScaler"):  # old versions scale on GPUs only
        return model
    optimizer, scaler = sgd(setting, model), torch.amp.GradScaler(DEVICE)
    for step in range(4):
        optimizer.zero_grad()
        loss = setting.mean_over_ranks(
            lambda rank, step=step: (
                model(batch_of(rank, step)).square().mean() * (1e38 if rank == step == 1 else 1)
            )
        )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


def embedding(make_optimizer, **options):
    def idiom(setting):
        torch.manual_seed(0)
        table = nn.Embedding(50, 3, sparse=True)
        optimizer = setting.wrap(make_optimizer(list(table.parameters())), table, **options)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                loss = setting.mean_over_ranks(
                    lambda rank, step=step, part=part: (
                        table(torch.arange(600) % 3 + rank + part).square().mean()
                        if rank != step
                        else None
                    )
                )
                if loss is not None:
                    loss.backward()
            optimizer.step()
            assert table.weight.grad.is_sparse
        return table

    return equals_one_process(idiom)


case_r08_sparse_adam = embedding(SparseAdam)
case_r08_sparse_as_dense = embedding(lambda each: SGD(each, 0.1), sparse_as_dense=True)


@equals_one_process
def case_loader_workers(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    start = lambda _: hvd.rank()  # noqa: E731
    with torch.device("cpu"):
        workers = {"num_workers": 1, "worker_init_fn": start, "multiprocessing_context": "fork"}
        loader = iter(DataLoader(range(4), 2, **workers))
    for steps in loader:
        train(setting, model, optimizer, steps.tolist())
    return model


@equals_one_process
def case_backward_inside_a_compiled_function(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    for step in range(3):
        optimizer.zero_grad()
        backward(setting.loss(model, step))
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return model


def case_compiled_autograd_is_refused():
    if torch.__version__ >= "2.6":
        model = make_model(7)  # Dynamo keeps it, and later cases must not meet a twin
        sgd(Distributed(), model)
        loss = Distributed().loss(model, 0)
        with (
            raises(RuntimeError, "compiled autograd"),
            torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
        ):
            loss.backward()


@equals_one_process
def case_compiled_model_and_step(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    compiled = torch.compile(model, backend="aot_eager")
    step = optimizer.step
    if type(optimizer) is not SGD:  # torch 2.1 cannot compile its own
        step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for number in range(3):
        optimizer.zero_grad()
        setting.loss(compiled, number).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        step()
    return model
