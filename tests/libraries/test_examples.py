"""The examples that have no word of hpcdl in them, under --backend hpcdl."""

import pytest

from support import ROOT
from support.libraries import loss_of_one_process, losses_in, run_forced


@pytest.mark.slow
def test_accelerate_fsdp2_and_deepspeed_give_the_loss_of_one_process():
    program = f"""
        import runpy
        for name, *sys.argv[1:] in (
            ["accelerate_loop"], ["pytorch_fsdp2"], ["deepspeed_zero", "--stage=3"]
        ):
            runpy.run_path(f"{ROOT}/examples/{{name}}.py", run_name="__main__")
    """
    job = run_forced(2, program)
    assert losses_in(job.output) == pytest.approx([loss_of_one_process()] * 3, abs=1e-5)
    assert job.output.count("hpcdl: backend") == job.output.count("hpcdl: backend hpcdl;") == 1
