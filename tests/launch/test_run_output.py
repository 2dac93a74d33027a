"""How the ranks' output reaches the user."""

import functools
import os
import pty
import resource
import select
import subprocess

import pytest

pytestmark = pytest.mark.timeout(120)


def read_until(descriptor, text):
    seen = b""
    while text not in seen:
        assert select.select([descriptor], [], [], 60)[0], seen
        data = os.read(descriptor, 4096)
        assert data, seen
        seen += data
    return seen


def test_lines_stay_whole_ordered_and_on_their_stream(run_here):
    result = run_here(
        3,
        """
        for index in range(1000):
            print("out", rank, index)
            print("err", rank, index, file=sys.stderr)
        """,
    )
    for name, text in (("out", result.stdout), ("err", result.stderr)):
        lines = sorted(text.splitlines(), key=lambda line: line[:3])
        assert lines == [f"[{r}] {name} {r} {index}" for r in range(3) for index in range(1000)]


def test_a_slow_line_is_not_interrupted(run_here):
    result = run_here(2, "print('slow', end=''); time.sleep(0.5); print(' line')")
    assert sorted(result.stdout.splitlines()) == ["[0] slow line", "[1] slow line"]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"no newline", b"[0] no newline\n"),
        (b"a\n\nb\n", b"[0] a\n[0] \n[0] b\n"),
        (b"dos\r\nline\r\n", b"[0] dos\r\n[0] line\r\n"),
        (b"\r10%\r20%\n", b"[0] 10%\r[0] 20%\n"),
        (b"\xff\xfe\x00\n", b"[0] \xff\xfe\x00\n"),
    ],
)
def test_bytes_pass_unchanged(run_here, written, shown):
    result = run_here(1, f"os.write(1, {written!r}); os.write(2, {written!r})")
    assert result.stdout == result.stderr == shown.decode(errors="surrogateescape")


def test_huge_lines(run_here):
    lines = sorted(run_here(2, "print(str(rank) * 3_000_000)").stdout.splitlines())
    assert lines == [f"[{rank}] " + str(rank) * 3_000_000 for rank in range(2)]
    past_the_buffer = run_here(1, "print('x' * 20_000_000)").stdout
    assert past_the_buffer == "[0] " + "x" * 20_000_000 + "\n"


def test_a_progress_bar_is_live_and_shares_no_line(jobs):
    launcher = jobs.start(
        2,
        """
        if rank == 0:
            sys.stderr.write("\\r10%\\r20%")
            wait_until(lambda: folder.has_exited(1))
            sys.stderr.write("\\r100%\\n")
        else:
            wait_until(Path("go").exists)
            print("news")
        """,
        stderr=subprocess.STDOUT,
    )
    assert read_until(launcher.stdout.fileno(), b"20%") == b"[0] 10%\r[0] 20%"
    (jobs.path / "go").touch()
    assert jobs.finish(launcher).stdout == "\n[1] news\n[0] 100%\n"


def test_a_prompt_works_on_a_terminal(jobs):
    keyboard, terminal = pty.openpty()
    source = "rank or print('hello', input('name? '))"
    launcher = jobs.start(2, source, stdin=terminal, stdout=terminal, stderr=terminal)
    read_until(keyboard, b"[0] name? ")
    os.write(keyboard, b"Ada\n")
    read_until(keyboard, b"hello Ada")
    assert jobs.finish(launcher).returncode == 0
    os.close(keyboard)
    os.close(terminal)


def test_a_closed_pipe_ends_the_job_quietly(jobs):
    launcher = jobs.start(2, "announce(rank)\nwhile True: print('y' * 100)")
    jobs.announced(2)
    launcher.stdout.close()
    assert launcher.wait(timeout=60) == 141
    assert launcher.stderr.read() == b"" and not jobs.leftovers()


def test_unwritable_output_does_not_end_the_job(jobs):
    source = "print('x' * 200_000); print('done', file=sys.stderr)"
    with open("/dev/full", "wb") as full_disk:
        on_full_disk = jobs.run(1, source, stdout=full_disk)
    with_closed_stdout = jobs.run(1, source, preexec_fn=lambda: os.close(1))
    assert (with_closed_stdout.returncode, with_closed_stdout.stderr) == (0, "[0] done\n")
    (kept,) = jobs.temporary.glob("hpcdl-output-*")
    assert on_full_disk.returncode == 0 and str(kept) in on_full_disk.stderr
    assert kept.read_text() == f"[0] {'x' * 200_000}\n"
    assert kept.stat().st_mode & 0o777 == 0o600
    kept.unlink()


def test_output_that_found_no_room_follows_when_there_is(jobs):
    source = """
        import resource
        print("x" * 2000)
        wait_until(lambda: os.path.getsize("log") == 1000)
        resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, [resource.RLIM_INFINITY] * 2)
        print("end")
    """
    log = jobs.path / "log"
    with log.open("wb") as file:
        limits = 1000, resource.RLIM_INFINITY
        limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        result = jobs.run(
            1, source, stdout=file, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"}
        )
    assert (result.returncode, result.stderr) == (0, "")
    assert log.read_text() == f"[0] {'x' * 2000}\n[0] end\n"


def test_a_stalled_reader_does_not_keep_a_failed_job_alive(jobs):
    launcher = jobs.start(
        2,
        """
        if rank == 1:
            wait_until(Path("pid.0").exists)
            sys.exit(3)
        announce(rank)
        while True:
            print("y" * 1000)
        """,
    )
    (pid,) = jobs.announced(1)
    jobs.wait_until(lambda: jobs.state(pid) in ("gone", "Z"))
    assert jobs.finish(launcher).returncode == 3
