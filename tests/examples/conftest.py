import pytest

from support import ROOT
from support.ranks import run_ranks


@pytest.fixture(scope="session")
def run_example():
    """Runs an example on two ranks, once for each list of arguments, all in one job."""

    def run(name, *argument_lists, timeout=200):
        program = f"""
            import contextlib, io, runpy
            import torch.distributed as dist

            for arguments in {[list(map(str, each)) for each in argument_lists]!r}:
                sys.argv[1:] = arguments
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    try:
                        runpy.run_path({str(ROOT / "examples" / name)!r}, run_name="__main__")
                    except SystemExit as stop:
                        print(stop.code)
                        dist.destroy_process_group()
                report(printed.getvalue())
        """
        return run_ranks(2, program, timeout=timeout).reports[0]

    return run
