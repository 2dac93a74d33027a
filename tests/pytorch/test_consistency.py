"""`check_consistency` names what has drifted apart, and on which ranks."""

from support.forked import TORCH, run_forked


def test_r12_a_parameter_altered_on_purpose_is_named():
    program = """
        import torch
        import hpcdl.torch as hvd
        hvd.init()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        model(torch.randn(5, 3) * (RANK + 1)).square().sum().backward()
        optimizer.step()
        hvd.check_consistency(model, optimizer)
        with raises(hvd.DriftError, "1.running_mean on ranks [1, 2] differs from rank 0's"):
            hvd.check_consistency(model.state_dict())

        if RANK == 0:
            weight = model[0].weight.data
            weight[2, 1] = torch.nextafter(weight[2, 1], torch.tensor(9.0))
        if RANK == 2:
            optimizer.state[model[1].bias]["exp_avg"] += 1
        try:
            hvd.check_consistency(model, optimizer)
        except hvd.MismatchError as error:
            report([str(error), error.ranks])
        pair = hvd.add_process_set([1, 2])
        if RANK > 0:
            hvd.check_consistency(model.parameters(), process_set=pair)

        odd = [torch.tensor(float("nan")), torch.ones(0, 2), torch.ones(3, 2).bfloat16().T]
        odd += [torch.ones(1).expand(4), torch.eye(3).to_sparse(), torch.tensor([1j]).conj()]
        hvd.check_consistency(odd)
        with raises(hvd.DriftError, "#0 on ranks [1]"):
            hvd.check_consistency([torch.ones((2, 3) if RANK == 1 else (3, 2))])
        with raises(hvd.DriftError, "30 of 30", "and 20 more"):
            hvd.check_consistency([torch.tensor(RANK)] * 30)
        with raises(hvd.MismatchError, "rank 1 has 1 variables, and rank 0 has 0"):
            hvd.check_consistency(odd[:RANK])
        with raises(ValueError, "give a model"):
            hvd.check_consistency(odd[2])
    """
    expected = [
        "2 of 16 parameters differ between ranks: 0.weight on ranks [0] differs from rank 1's; "
        "exp_avg of 1.bias on ranks [2] differs from rank 0's",
        {"0.weight": [0], "exp_avg of 1.bias": [2]},
    ]
    assert run_forked(3, program, TORCH).results == [expected] * 3
