"""Streams, events and memory, on the simulated GPU."""

import graphlib

import pytest

from support.gpu import run_on_simulated_gpus

pytestmark = pytest.mark.slow
every_route = pytest.mark.parametrize("route", ["staged", "mpi", "nccl"])

LATE_INPUT = """
api.allreduce(array([0]))
gpu.occupy(300)
total = api.allreduce(array(np.full(1000, RANK + 1)), op=api.Sum)
report(bool((total.numpy() == 3).all()))
"""
LATE_RESULT = """
api.allreduce(array([0]))
mine = array(np.full(1000, RANK + 1))
number("hpcdl's stream is slow", 1)
report(bool((api.allreduce(mine, op=api.Sum).numpy() == 3).all()))
"""


@every_route
def test_a_collective_follows_its_input_and_precedes_its_consumer(route):
    job = run_on_simulated_gpus(route, 2, LATE_INPUT + LATE_RESULT + "report(api.gpu_route())")
    assert job.reports == [[True, True, route]] * 2


@pytest.mark.parametrize(
    ("route", "dropped", "program"),
    [
        ("nccl", "inputs", LATE_INPUT),
        ("nccl", "results", LATE_RESULT),
        ("staged", "results", LATE_RESULT),
    ],
    ids=["nccl-inputs", "nccl-results", "staged-results"],
)
def test_the_double_notices_a_missing_wait(route, dropped, program):
    program = f"number('drop waits for {dropped}', 1)" + program
    job = run_on_simulated_gpus(route, 2, program, check=False)
    assert any(job.returncodes) and "may still be using" in job.output
    job = run_on_simulated_gpus(route, 2, "number('races are expected', 1)\n" + program)
    assert job.results == [False, False]


def test_nccl_lets_the_host_run_ahead():
    program = """
        api.allreduce(array([0]))
        gpu.occupy(600_000, until="go")
        total = api.allreduce(api.allreduce(array([1]), op=api.Sum), op=api.Sum)
        # Nor does any thread ask CUDA meanwhile, which would spoil a graph capture.
        queries = number("event queries")
        time.sleep(0.1)
        assert number("event queries") == queries
        number("go", 1)
        report(total.numpy())
    """
    assert run_on_simulated_gpus("nccl", 2, program, timeout=30).results == [[4], [4]]


def test_memory_is_not_reused_while_the_gpu_needs_it():
    program = """
        api.allreduce(array([0]))
        other = gpu.new_stream()
        number("hpcdl's stream is slow", 1)
        handle = api.allreduce_async(array(np.ones(100)), op=api.Sum)
        with gpu.on_stream(other):
            total = api.synchronize(handle)
        litter = [array(np.full(100, 9)) for _ in range(4)]
        with gpu.on_stream(other):
            report(total.numpy()[0])

        # A result may get memory that a queued kernel has yet to write.
        number("hpcdl's stream is slow", -1)
        mine = array(np.ones(5000))
        if RANK == 1:
            wait_for("freed")
        handle = api.allgather_async(mine)
        if RANK == 0:
            gpu.occupy(500)
            array(np.full(10000, 9))
            announce("freed")
        report(api.synchronize(handle).numpy().max())
    """
    assert run_on_simulated_gpus("nccl", 2, program).reports == [[2, 1]] * 2


@every_route
def test_a_thousand_allgathers_allocate_nothing_and_never_stop_the_device(route):
    program = """
        def steps(count):
            for step in range(count):
                rows = 300 + (step + RANK) % 100
                gathered = api.allgather(array(np.full((rows, 4), RANK)), name=f"step {step}")
                if step % 10 == 0:
                    api.grouped_allreduce([gathered, array([1], "int8")])
                    assert gathered.numpy()[-1, -1] == 1
            return [number(name) for name in ("allocations", "bytes", "device synchronisations")]

        before = steps(100)
        assert steps(1000) == before
        assert number("events") < 1000
    """
    run_on_simulated_gpus(route, 2, program)


@every_route
def test_scratch_space_does_not_grow_with_the_tensor(route):
    program = """
        scratch = 0
        for elements in (10, 10_000, 100_000, 1_000_000, 3_000_000):
            tensors = [array(np.ones(elements)) for _ in range(2)]
            before = number("bytes")
            api.grouped_allreduce_(tensors)
            scratch += number("bytes") - before
        assert scratch <= 4 * (4 << 20) and number("device synchronisations") == 0
    """
    run_on_simulated_gpus(route, 2, program, env={"HPCDL_GPU_WINDOW_BYTES": str(4 << 20)})


def test_every_thread_polls_a_gpu_aware_mpi_on_the_ranks_gpu():
    program = """
        gpu.choose(RANK + 1)
        api.allreduce(array([0]))
        before = number("mpi polls on gpu 0")
        message = hpcdl.recv_async(np.zeros(1), 1 - RANK)
        for _ in range(20):
            api.allreduce(array([1]))
        hpcdl.send(np.ones(1), 1 - RANK)
        hpcdl.synchronize(message)
        assert number("mpi polls on gpu 0") == before
    """
    run_on_simulated_gpus("mpi", 2, program, nodes="ab")


EVERY_COLLECTIVE = """
def every_collective(tensor):
    yield api.allreduce(tensor, op=api.Max)
    yield api.allreduce(tensor, op=api.Adasum)
    yield api.allreduce_(tensor)
    yield api.broadcast_(tensor, 1)
    for rows in (tensor, tensor[RANK:]):
        yield api.allgather(rows)
    for rows in (tensor, tensor[1:]):
        yield api.reducescatter(rows)
    yield api.alltoall(tensor)
    yield api.alltoall(tensor, [1] * (SIZE - 1) + [tensor.shape[0] - SIZE + 1])[0]
"""


def test_mpi_runs_its_own_collectives_and_only_on_memory_that_is_never_freed():
    program = """
def use_and_free():
    tensor = array(np.ones(600_000))
    results = [tensor, *every_collective(tensor)]
    assert all((each.numpy() == 1).all() for each in results)
    for address in {each.block.address for each in results}:
        gpu.device.cudaFree(gpu.c_void_p(address))
    return results  # or the framework would use them again

kept, held = [], []
for _ in range(3):
    kept.append(use_and_free())
    hpcdl.shutdown()
    held.append(number("bytes"))
    init()
assert held[1] == held[2]
calls = "Allreduce Bcast Allgather Allgatherv Reduce_scatter_block Reduce_scatter Alltoall"
report([call for call in calls.split() if not number(f"MPI_{call} on the device")])
"""
    assert run_on_simulated_gpus("mpi", 3, EVERY_COLLECTIVE + program).results == [[]] * 3


def test_no_kernel_is_first_loaded_behind_nccls():
    program = """
for dtype in ("float16", "bfloat16", "float32", "float64"):
    list(every_collective(array(np.ones(6), dtype)))
for dtype in ("int8", "uint8", "int32", "complex64"):
    api.grouped_allreduce([array([1], dtype), array([1], dtype)])
assert number("kernels") and not number("kernels loaded lazily")
"""
    run_on_simulated_gpus("nccl", 2, EVERY_COLLECTIVE + program)


@every_route
def test_a_graph_capture_is_not_spoiled(route):
    program = """
        tensor, other, stream = array([1]), array([1]), gpu.new_stream()
        api.allreduce(tensor)
        gpu.occupy(200)
        handle = api.allreduce_async(tensor)
        if api.gpu_route() == "nccl":  # hpcdl then keeps the tensors until an event has happened
            with gpu.on_stream(stream):
                total = api.synchronize(handle)
        gpu.device.begin_capture(gpu.c_void_p(stream))
        time.sleep(0.4)
        with gpu.on_stream(stream), raises(ValueError, "GPU graph"):
            api.allreduce_(other)
        assert number("spoiled captures") == 0
    """
    run_on_simulated_gpus(route, 2, program)


def test_nccls_blocks_are_aligned_and_a_tensor_takes_one_call_where_it_lies():
    program = """
        assert api.reducescatter(array(np.ones(500_000))).numpy().min() == 1
        assert number("nccl's unaligned blocks") == 0
        counts = lambda: np.array([number("nccl calls"), number("bytes that hpcdl has written")])
        for dtype in ("float32", "bfloat16", "int32", "uint8"):
            tensor = array(np.full(1_200_000, 3), dtype)
            for call in (
                lambda: api.allreduce(tensor, op=api.Sum),
                lambda: api.broadcast(tensor, 1),
                lambda: api.allgather(tensor),
                lambda: api.reducescatter(tensor, op=api.Sum),
            ):
                before = counts()
                assert np.allclose(call().numpy() % 6, 3, atol=0.03)
                assert (counts() - before).tolist() == [1, 0]
    """
    run_on_simulated_gpus("nccl", 3, program)


def test_min_and_max_keep_nans_and_let_the_host_run_ahead():
    program = """
        api.grouped_allreduce([array([0]), array([0])])
        values = np.array([[-2, 0.5, np.nan, -np.inf, -0.25, 3], [-3, 1, 5, 7, -np.nan, np.inf]])
        tensors = [array(values[RANK], each) for each in ("bfloat16", "float32", "float64")]
        gpu.occupy(600_000, until="go")
        results = [
            (call(tensor, op=op), expected[share])
            for tensor in tensors
            for op, expected in ((api.Min, values.min(0)), (api.Max, values.max(0)))
            for call, share in ((api.allreduce, ...), (api.reducescatter, np.arange(3) + 3 * RANK))
        ]
        number("go", 1)
        for result, expected in results:
            np.testing.assert_array_equal(result.numpy(), expected)
    """
    run_on_simulated_gpus("nccl", 2, program, timeout=30)


def test_a_set_does_not_wait_for_another_sets_kernels():
    program = """
        from hpcdl.runtime.ops.set_registry import add_group
        other = add_group([0, 1], 0)
        for each in (other, api.global_process_set):
            api.allreduce(array([0]), process_set=each).numpy()
        with gpu.on_stream(gpu.new_stream()):
            gpu.occupy(600_000, until="go")
            late = api.allreduce(array([1]), op=api.Sum, process_set=other)
            with gpu.on_stream(0):
                assert api.allreduce(array([2]), op=api.Sum).numpy() == 4
            number("go", 1)
            assert late.numpy() == 2
    """
    run_on_simulated_gpus("nccl", 2, program, timeout=30)


def test_two_hundred_gradients_take_few_launches():
    program = """
        gradients = [array(np.full(10 + index, RANK)) for index in range(200)]
        api.grouped_allreduce_(gradients)
        assert all((each.numpy() == 0.5).all() for each in gradients)
        report([number("kernels"), number("nccl calls")])
    """
    assert run_on_simulated_gpus("nccl", 2, program).results == [[5, 1]] * 2


def test_overlapping_sets_launch_nccl_in_one_order():
    program = """
        number("nccl keeps a log", 1)
        sets = [api.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        mine = [each for each in enumerate([*sets, api.global_process_set]) if each[1].included()]
        random = np.random.default_rng(RANK)
        for step in range(100):
            random.shuffle(mine)
            time.sleep(0.03 * (step == 50 + RANK))  # long enough for a summons
            handles = [
                api.allreduce_async(array(np.ones(1 + 4 * step + at)), op=api.Sum, process_set=each)
                for at, each in mine
            ]
            assert [api.synchronize(h).numpy()[0] for h in handles] == [s.size() for _, s in mine]
        report([number(f"bytes of nccl call {call}") for call in range(300)])
        for each in sets:
            api.remove_process_set(each)
    """
    order = graphlib.TopologicalSorter()
    for launches in run_on_simulated_gpus("nccl", 3, program, timeout=60).results:
        for earlier, later in zip(launches, launches[1:]):
            order.add(later, earlier)
    assert len(list(order.static_order())) == 400  # it raises on a cycle


def test_a_repeated_operation_launches_after_one_round():
    program = """
        from hpcdl.runtime import session
        from hpcdl.runtime.ops.set_registry import add_group

        def rounds_of(work):
            before = session.active.engine.counters()
            work()
            after = session.active.engine.counters()
            return [after[name] - before[name] for name in ("rounds", "extra_rounds")]

        sets, tensor = [api.global_process_set, add_group([0, 1, 2], 0)], array(np.ones(6))
        calls = api.allreduce, api.allgather, api.alltoall, api.reducescatter
        in_turn = lambda: [call(tensor, process_set=each) for each in sets for call in calls]
        assert rounds_of(in_turn)[1] == 2
        repeats = [rounds_of(in_turn) for _ in range(10)]
        # A rank that waits for 10 ms says so in a round of its own.
        assert min(repeats) == [8, 0] and not any(extra for _, extra in repeats)

        def at_once(start, given):
            time.sleep(0.1 * RANK)  # so that a round has several requests
            for handle in [start(given) for _ in range(8)]:
                api.synchronize(handle)

        assert rounds_of(lambda: at_once(api.allgather_async, tensor))[1] == 0
        assert rounds_of(lambda: at_once(api.alltoall_async, tensor))[1] == 0
        assert rounds_of(lambda: at_once(api.allgather_async, tensor[RANK:]))[1] > 0
    """
    run_on_simulated_gpus("nccl", 3, program, nodes="aab", launcher="mpich")


def test_a_set_that_waits_for_a_member_does_not_hold_up_another():
    program = """
        pair = api.add_process_set([0, 1])
        api.allreduce(array([0]))
        if RANK < 2:
            api.allreduce(array([0]), process_set=pair)
        for turn in range(3):
            if RANK == 0:
                early = api.allreduce_async(array([1]), op=api.Sum)
                time.sleep(0.05)
            if RANK < 2:
                assert api.allreduce(array([1]), op=api.Sum, process_set=pair).numpy() == 2
            if RANK > 0:
                early = api.allreduce_async(array([1]), op=api.Sum)
            assert api.synchronize(early).numpy() == 3
    """
    run_on_simulated_gpus("nccl", 3, program, nodes="aab", launcher="mpich", timeout=30)


def test_messages_go_through_nccl_and_let_the_host_run_ahead():
    program = """
        def swap(values):
            given, got = array(values), array(np.zeros(len(values)))
            gpu.occupy(600_000, until="go")
            for handle in [api.send_async(given, 1 - RANK), api.recv_async(got, 1 - RANK)]:
                api.synchronize(handle)
            return got

        number("go", 1)
        swap([0]).numpy()
        number("go", -1)
        got = swap(np.full(500_000, RANK + 1))
        number("go", 1)
        assert (got.numpy() == 2 - RANK).all()
        assert number(f"nccl bytes to {1 - RANK}") == 2_000_004
        assert number("bytes that hpcdl has written") == 0
    """
    run_on_simulated_gpus("nccl", 2, program, timeout=30)
