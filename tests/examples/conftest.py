import pytest

from support.ranks import run_ranks


@pytest.fixture(scope="session")
def run_examples():
    """Runs each command, a script and its arguments, in one job of two ranks."""

    def run(*commands, timeout=200):
        program = f"""
            import contextlib, gc, io, runpy
            import torch.distributed as dist

            gc.set_threshold(100_000)  # transformers is imported piece by piece
            for command in {[list(map(str, each)) for each in commands]!r}:
                sys.argv[:] = command
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    try:
                        runpy.run_path(command[0], run_name="__main__")
                    except SystemExit as stop:
                        print(stop.code)
                        dist.destroy_process_group()
                report(printed.getvalue())
        """
        return run_ranks(2, program, timeout=timeout).reports[0]

    return run
