"""Settings, and what `init()` makes of bad ones."""

import pytest

from hpcdl.common import settings
from hpcdl.common.errors import InitError

from support.forked import run_forked
from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        (settings.TRANSPORT, "pigeon"),
        (settings.CHUNK_BYTES, "63"),
        (settings.CHUNK_BYTES, "256K"),
        (settings.CHUNK_BYTES, str(1 << 40)),
        (settings.CACHE_CAPACITY, "-1"),
        (settings.START_TIMEOUT, "0"),
        (settings.MPI_COLLECTIVES, "barrier:0-"),
        (settings.MPI_COLLECTIVES, "allreduce:2MiB-1MiB"),
        (settings.MPI_COLLECTIVES, ","),
        (settings.MPI_COLLECTIVES, "99999999999GiB-"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_bad_value_is_named_with_what_would_do(monkeypatch, setting, text):
    monkeypatch.setenv(f"HPCDL_{setting.name}", text)
    with pytest.raises(InitError) as caught:
        setting.get()
    assert str(caught.value) == f"HPCDL_{setting.name} is {text!r}, but takes: {setting.kind.takes}"


def test_hpcdl_beats_the_horovod_alias_unless_blank(monkeypatch):
    monkeypatch.setenv("HOROVOD_CACHE_CAPACITY", "7")
    for text, expected in [(" 0 ", 0), (" ", 7)]:
        monkeypatch.setenv("HPCDL_CACHE_CAPACITY", text)
        assert settings.CACHE_CAPACITY.get() == expected


def test_init_refuses_a_bad_setting_and_works_once_it_is_mended():
    source = """
        for name in ("TRANSPORT", "CHUNK_BYTES", "CACHE_CAPACITY", "START_TIMEOUT"):
            os.environ[f"HPCDL_{name}"] = "lots"
            with raises(hpcdl.InitError, f"HPCDL_{name} is 'lots'"):
                init()
            del os.environ[f"HPCDL_{name}"]
        init()
        report(hpcdl.allreduce(1, op=hpcdl.Sum))
    """
    assert run_forked(2, source).results == [2, 2]


def test_a_bad_setting_on_one_mpi_rank_ends_the_job():
    source = "RANK == 1 and os.environ.update(HPCDL_CHUNK_BYTES='lots'); init(); hpcdl.barrier()"
    job = run_ranks(2, source, launcher="mpich", check=False, timeout=30)
    assert job.returncodes != [0]
    assert "HPCDL_CHUNK_BYTES is 'lots'" in job.output
    assert "Timeout" not in job.output


@pytest.mark.parametrize(("launcher", "nodes"), [("hpcdl", "aaa"), ("sockets", "aab")])
def test_the_tuning_of_rank_0_applies(launcher, nodes):
    source = """
        os.environ.update(HPCDL_CHUNK_BYTES=str(64 << 3 * RANK), HPCDL_CACHE_CAPACITY=str(RANK * 2))
        init()
        ones = np.ones(5000)
        report(sum(hpcdl.allreduce(ones, name=str(i % 3), op=hpcdl.Sum).sum() for i in range(10)))
    """
    assert run_ranks(3, source, launcher=launcher, nodes=nodes).results == [150_000] * 3


def test_shm_refuses_a_second_node():
    env = {"HPCDL_TRANSPORT": "shm"}
    job = run_ranks(2, "report(outcome(init))", launcher="mpich", nodes="ab", env=env)
    assert job.results == ["InitError: the transport is shm, but the ranks are on 2 nodes"] * 2
