"""When a rank dies, leaves or aborts, the others raise and say which.

Most of these run without a supervisor, which would end the survivors before they could tell.
"""

import pytest

from support.ranks import run_ranks

LAYOUTS = pytest.mark.parametrize(
    ("launcher", "nodes"), [("by hand", "aaa"), ("sockets", "aabb")], ids=["shm", "two nodes"]
)
ENDINGS = {
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "died"),
    "raises": ("raise KeyError('no such sample')", "raised KeyError: 'no such sample'"),
    "exits": ("sys.exit()", "has exited"),
    "shuts down": ("hpcdl.shutdown(); wait_for(*others)", "has shut down"),
    "aborts": ("hpcdl.abort('bad loss'); wait_for(*others)", "called abort('bad loss')"),
}


def check_survivors(job, nodes, victim, event):
    for rank, reports in enumerate(job.reports):
        if rank != victim:
            assert reports, job.output
            assert job.returncodes[rank] == 0, job.output
        for message, culprit in reports:
            assert f"rank {victim} on {nodes[victim]} {event}" in message
            assert culprit == victim


@LAYOUTS
@pytest.mark.parametrize(
    ("ending", "victim"),
    [("killed", 0), ("killed", 2), ("raises", 0), ("exits", -1), ("shuts down", 1), ("aborts", -1)],
)
def test_the_others_name_the_rank_that_stopped(launcher, nodes, ending, victim):
    victim %= len(nodes)
    action, event = ENDINGS[ending]
    source = f"""
        init()
        others = [rank for rank in range(SIZE) if rank != {victim}]
        if RANK in others:
            handles = [hpcdl.allreduce_async(1, name="x"), hpcdl.recv_async(np.ones(1), {victim})]
            announce(f"ready.{{RANK}}")
            calls = [lambda: hpcdl.synchronize(handles.pop())] * 2
            for call in (hpcdl.barrier, *calls, hpcdl.join):
                try:
                    call()
                    raise AssertionError("it did not raise")
                except hpcdl.StoppedError as error:
                    report([str(error), error.rank])
            announce(RANK)
        else:
            wait_for(*(f"ready.{{rank}}" for rank in others))
            {action}
    """
    job = run_ranks(len(nodes), source, launcher=launcher, nodes=nodes, check=False, timeout=30)
    check_survivors(job, nodes, victim, event)


@LAYOUTS
def test_a_death_amid_a_transfer_is_noticed_though_a_forked_child_lives(launcher, nodes):
    source = """
        init()
        if RANK == 2 and os.fork() == 0:
            signal.alarm(40)
            wait_for(*(rank for rank in range(SIZE) if rank != 2))
            announce("child")
            os._exit(0)
        try:
            for step in range(10**6):
                if RANK == 2 and step == 2:
                    threading.Timer(0.003, os.kill, [os.getpid(), signal.SIGKILL]).start()
                assert hpcdl.allreduce(np.full(1 << 19, step), op=hpcdl.Max).min() == step
        except hpcdl.StoppedError as error:
            report([str(error), error.rank])
        announce(RANK)
        wait_for("child")
    """
    job = run_ranks(len(nodes), source, launcher=launcher, nodes=nodes, check=False, timeout=30)
    check_survivors(job, nodes, 2, "died")


@pytest.mark.parametrize(
    ("launcher", "nodes"), [("hpcdl", "aaa"), ("sockets", "aab"), ("mpich", "abc")]
)
def test_a_subset_goes_on_after_rank_0_has_exited(launcher, nodes):
    source = """
        import atexit
        atexit.register(announce, f"gone.{RANK}")  # so it runs after hpcdl's own
        rest = hpcdl.ProcessSet([1, 2])
        init(process_sets=[rest])
        if RANK != 0:
            wait_for("gone.0")
            report(sum(hpcdl.allreduce(RANK, op=hpcdl.Sum, process_set=rest) for _ in range(50)))
        if RANK == 1:
            report(outcome(hpcdl.barrier, rest))
    """
    _, (total, message), last = run_ranks(3, source, launcher=launcher, nodes=nodes).reports
    assert [total] == last == [150]
    assert f"rank 2 on {nodes[2]} has exited" in message


@pytest.mark.parametrize("launcher", ["by hand", "mvapich", "mpich", "openmpi"])
def test_abort_reaches_other_sets_and_a_new_init_works(launcher):
    source = """
        rest = hpcdl.ProcessSet([1, 2])
        for turn in range(3):
            init(process_sets=[rest])
            if RANK == 0:
                wait_for(f"{turn}.1", f"{turn}.2")
                hpcdl.abort("again")
            else:
                handle = hpcdl.recv_async(np.ones(1 << 17), 3 - RANK, process_set=rest)
                announce(f"{turn}.{RANK}")
                with raises(hpcdl.StoppedError, "rank 0", "abort('again')"):
                    hpcdl.allreduce(np.ones(1 << 17), name=f"only {RANK}", process_set=rest)
                hpcdl.shutdown()
        init()
        report(hpcdl.allreduce(np.ones(1 << 17), op=hpcdl.Sum).min())
    """
    assert run_ranks(3, source, launcher=launcher, nodes="aab", timeout=30).results == [3] * 3


@pytest.mark.parametrize("mpi", ["mvapich", "mpich", "openmpi"])
def test_abort_amid_mpi_transfers_and_a_new_init(mpi):
    source = """
        for turn in range(5):
            init()
            timer = threading.Timer(0.004 * (turn + 1), hpcdl.abort)
            with raises(hpcdl.CollectiveError):
                hpcdl.barrier()
                if RANK == turn % SIZE:
                    timer.start()
                while True:
                    assert (hpcdl.allreduce(np.full(1 << 19, turn)) == turn).all()
            if timer.ident:
                timer.join()
            hpcdl.shutdown()
        init()
        report(hpcdl.allreduce(np.ones(1 << 19), op=hpcdl.Sum).min())
    """
    assert run_ranks(2, source, launcher=mpi, nodes="ab", timeout=30).results == [2, 2]


@pytest.mark.parametrize("fault", ["done('cable cut') or True", "int('cable cut')"])
def test_a_transport_fault_stops_every_rank_with_its_cause(fault):
    source = f"""
        transport = init()
        hpcdl.barrier()
        announce(RANK)
        wait_for(0, 1, 2)
        if RANK == 2:
            transport.before_send = lambda peer, done: {fault}
        report(outcome(hpcdl.allreduce, 1))
    """
    for message in run_ranks(3, source, launcher="sockets", nodes="aab").results:
        assert message.startswith("StoppedError")
        assert "rank 2 on b lost its network" in message
        assert "cable cut" in message


@pytest.mark.parametrize(
    ("launcher", "call"),
    [
        ("by hand", "hpcdl.allreduce(1)"),
        ("by hand", "hpcdl.synchronize(hpcdl.allreduce_async(1))"),
        ("sockets", "hpcdl.recv(np.ones(1), 1)"),
        ("mpich", "hpcdl.join()"),
        ("by hand", "hpcdl.add_process_set([0, 1], members_only=True)"),
    ],
)
def test_ctrl_c_interrupts_a_blocked_call(launcher, call):
    source = f"""
        def interrupt_once_blocked():
            main = threading.main_thread().ident
            wait_until(lambda: "hpcdl/runtime" in sys._current_frames()[main].f_code.co_filename)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        init()
        if RANK == 0:
            wait_for("ready")
            threading.Thread(target=interrupt_once_blocked).start()
            report(outcome(lambda: {call}))
            announce("interrupted")
        else:
            announce("ready")
            wait_for("interrupted")
            report(outcome(hpcdl.barrier))
    """
    own, other = run_ranks(2, source, launcher=launcher, nodes="ab", timeout=30).results
    assert own == "KeyboardInterrupt: "
    assert other.startswith("StoppedError: barrier failed because rank 0")


def test_hpcdl_run_shows_the_first_cause_and_its_exit_code():
    source = """
        init()
        if RANK == 2:
            sys.exit(7)
        hpcdl.barrier()
    """
    job = run_ranks(3, source, check=False)
    assert job.returncodes == [7], job.output


def test_ctrl_c_while_an_error_is_being_made_stays_itself():
    source = """
        def interrupted(*_):
            raise KeyboardInterrupt

        init()
        hpcdl.common.errors.MismatchError = interrupted
        try:
            hpcdl.allreduce(1, op=hpcdl.Min if hpcdl.rank() else hpcdl.Max)
        except KeyboardInterrupt:
            report("interrupted")
    """
    assert run_ranks(2, source).reports == [["interrupted"]] * 2
