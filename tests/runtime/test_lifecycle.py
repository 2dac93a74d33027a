"""`init()`, `shutdown()` and a new `init()`."""

import pytest

from support.forked import run_forked
from support.ranks import MPIS, run_ranks


def test_before_init_and_after_shutdown():
    source = """
        for _ in range(2):
            assert not hpcdl.is_initialized()
            for name in "rank size local_rank local_size cross_rank cross_size".split():
                with raises(ValueError, "init()"):
                    getattr(hpcdl, name)()
            for call in (hpcdl.barrier, hpcdl.join, lambda: hpcdl.allreduce(1)):
                with raises(hpcdl.CollectiveError, "init()"):
                    call()
            hpcdl.shutdown()
            init()
            handle = hpcdl.allreduce_async(5)
            init()
            report([hpcdl.is_initialized(), hpcdl.synchronize(handle)])
            hpcdl.shutdown()
    """
    assert run_forked(1, source, launcher="plain").reports == [[[True, 5]] * 2]


@pytest.mark.parametrize(
    ("launcher", "nodes"), [("hpcdl", "aaa"), ("sockets", "aab"), *((mpi, "aab") for mpi in MPIS)]
)
def test_repeated_init_leaks_nothing(launcher, nodes):
    source = """
        import gc

        def cycle(turn):
            pair = hpcdl.ProcessSet([0, 2])
            transport = init(process_sets=[pair])
            handles = [hpcdl.allreduce_async(np.full(9000, turn))]
            if pair.included():
                handles.append(hpcdl.allreduce_async([turn], process_set=pair))
            handles.append(hpcdl.recv_async(np.zeros(1, int), (RANK - 1) % SIZE))
            hpcdl.send([turn], (RANK + 1) % SIZE)
            assert all(hpcdl.synchronize(handle)[0] == turn for handle in handles)
            hpcdl.shutdown()
            if transport:
                transport.close()

        def holdings():
            gc.collect()
            maps = [line for line in open("/proc/self/maps") if "hpcdl" in line and "s 0" in line]
            return [len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(maps)]

        cycle(0)
        report(holdings())
        for turn in range(1, 13):
            cycle(turn)
        report(holdings())
    """
    for first, last in run_ranks(3, source, launcher=launcher, nodes=nodes).reports:
        # A rank may still be relaying for its last job or two; a leak would show twelve times.
        assert all(after < before + 12 for before, after in zip(first, last)), (first, last)


def test_removed_process_sets_give_their_memory_back():
    source = """
        def shared_bytes():
            paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
            own = [path for path in paths if "hpcdl" in outcome(os.readlink, path)]
            return sum(os.stat(path).st_blocks * 512 for path in own)

        init()
        for turn in range(21):
            pair = hpcdl.add_process_set([0, 1])
            if pair.included():
                hpcdl.allreduce(np.ones(1 << 17), process_set=pair)
            if turn in (0, 20):
                report(shared_bytes())
            hpcdl.remove_process_set(pair)
    """
    first, last = run_forked(3, source).reports[0]
    assert 0 < last < 4 * first


@pytest.mark.parametrize("launcher", ["hpcdl", "mpich", "openmpi"])
def test_comm_as_a_list_of_ranks(launcher):
    source = """
        for bad in ([0, 0], [0, 3], "01", [(RANK + 1) % 3]):
            with raises(hpcdl.InitError, "comm"):
                init(comm=bad)
        init(comm=[1] if RANK == 1 else [2, 0])
        report([hpcdl.rank(), hpcdl.allgather([RANK])])
        hpcdl.shutdown()
        init()
        assert hpcdl.allgather([RANK]).tolist() == [0, 1, 2]
    """
    job = run_ranks(3, source, launcher=launcher, nodes="aab")
    assert job.results == [[1, [2, 0]], [0, [1]], [0, [2, 0]]]


@pytest.mark.parametrize("launcher", ["hpcdl", "mpich"])
def test_a_rank_outside_comm_is_refused_and_holds_nobody_up(launcher):
    source = """
        if RANK != 1:
            init(comm=[0, 2])
            report(hpcdl.allgather([RANK]))
        else:
            with raises(hpcdl.InitError, "not in comm"):
                init(comm=[0, 2])
    """
    job = run_ranks(3, source, launcher=launcher, timeout=20)
    assert job.results == [[0, 2], None, [0, 2]]


def test_process_sets_given_to_init():
    source = """
        for bad in ([[0], [0]], [[RANK]], [[0, 5]]):
            with raises(ValueError):
                init(process_sets=[hpcdl.ProcessSet(ranks) for ranks in bad])
            assert not hpcdl.is_initialized()
        sets = [hpcdl.ProcessSet([1]), hpcdl.ProcessSet([0])]
        init(process_sets=sets)
        report([each.process_set_id for each in (hpcdl.global_process_set, *sets)])
        hpcdl.shutdown()
        report([each.process_set_id for each in sets])
    """
    assert run_forked(2, source).reports == [[[0, 1, 2], [None, None]]] * 2


def test_shutdown_fails_what_is_pending_on_other_threads():
    source = """
        init()
        if RANK == 0:
            handle = hpcdl.allreduce_async(1, name="never")
            waiter = threading.Thread(target=lambda: report(outcome(hpcdl.synchronize, handle)))
            waiter.start()
            hpcdl.shutdown()
            waiter.join()
            announce("done")
        wait_for("done")
    """
    message, _ = run_forked(2, source).results
    assert message.startswith("StoppedError: allreduce 'never' failed because rank 0")
    assert "has shut down" in message


def test_a_handle_outlasts_shutdown_until_the_next_init():
    source = """
        init()
        first, second = hpcdl.allreduce_async(1), hpcdl.allreduce_async(2)
        wait_until(lambda: hpcdl.poll(first) and hpcdl.poll(second))
        hpcdl.shutdown()
        report(hpcdl.synchronize(first))
        init()
        third = hpcdl.allreduce_async(3)
        report([hpcdl.synchronize(second), hpcdl.synchronize(third)])
    """
    assert run_forked(1, source).reports == [[1, [None, 3]]]


def test_a_session_and_its_state_are_freed():
    source = """
        import weakref
        from hpcdl.runtime import session

        class Kept:
            pass

        init()
        ended, kept = weakref.ref(session.active), weakref.ref(session.state[Kept])
        hpcdl.allreduce_async(1, name=f"dropped, and never matched {RANK}")
        hpcdl.barrier()
        hpcdl.shutdown()
        wait_until(lambda: ended() is None)
        assert kept() is session.state[Kept]
        init()
        report(kept() is None)
    """
    assert run_forked(2, source).results == [True, True]


def test_a_forked_child_knows_its_rank_but_cannot_communicate():
    source = """
        init()
        hpcdl.synchronize(hpcdl.allreduce_async(1))
        if (child := os.fork()) == 0:
            signal.alarm(20)
            report([hpcdl.rank(), outcome(hpcdl.barrier)])
            sys.exit()
        report([os.waitpid(child, 0)[1], hpcdl.allreduce(1, op=hpcdl.Sum)])
    """
    for rank, (in_child, in_parent) in enumerate(run_forked(2, source).reports):
        assert in_child[0] == rank
        assert "forked child" in in_child[1]
        assert in_parent == [0, 2]


@pytest.mark.parametrize("relic", ["session.active", "hpcdl.global_process_set._queue", "pending"])
def test_a_forked_child_can_free_what_is_left_of_an_earlier_job(relic):
    source = f"""
        from hpcdl.runtime import session
        init()
        number = hpcdl.allreduce_async(1)
        pending = session.state.handles[number]
        hpcdl.synchronize(number)
        relic = {relic}
        del pending
        for _ in range(2):  # until nothing else refers to the first job
            hpcdl.shutdown()
            init()
            hpcdl.barrier()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            for _ in range(16):  # these take over the stacks of the parent's threads
                threading.Thread(target=signal.pause, daemon=True).start()
            del relic
            os._exit(0)
        report([os.waitpid(child, 0)[1], hpcdl.allreduce(1, op=hpcdl.Sum)])
    """
    assert run_forked(2, source).results == [[0, 2]] * 2


def test_a_rank_that_never_calls_init_is_named():
    source = "report(RANK == 1 or outcome(init)); announce(RANK); RANK == 1 or wait_for(0, 2)"
    first, _, last = run_ranks(3, source).results
    assert first == "InitError: rank 1 exited without calling init()"
    assert last == first


def test_init_gives_up_after_the_start_timeout():
    env = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_PORT": "none", "HPCDL_START_TIMEOUT": "1"}
    source = "os.environ['MASTER_ADDR'] = os.getcwd(); report(outcome(init))"
    (message,) = run_forked(1, source, launcher="plain", env=env).results
    assert "rank 1, 2 did not call init()" in message
    assert "HPCDL_START_TIMEOUT" in message


def test_two_processes_with_one_rank_are_refused():
    source = "os.environ['RANK'] = str(min(RANK, 1)); report(outcome(init))"
    job = run_forked(3, source)
    assert job.results == ["InitError: two processes of this job claim to be rank 1"] * 3


def test_ranks_that_may_not_read_each_others_memory_use_the_shared_memory():
    source = """
        import ctypes
        init()
        if os.getuid() == 0:
            os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: only root may read this process now
        mine = np.arange(1 << 16) + RANK
        for _ in range(2):
            assert (hpcdl.allgather(mine).reshape(2, -1) - mine == [[-RANK], [1 - RANK]]).all()
            assert hpcdl.alltoall(mine)[-1] == (RANK + 1 << 15)
    """
    run_ranks(2, source)
