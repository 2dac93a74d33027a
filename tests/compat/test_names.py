"""The `horovod` import names."""

import shutil
import sys
import textwrap

import pytest

from support import ROOT
from support.programs import run_program


@pytest.fixture
def python(tmp_path):
    def run(source, **variables):
        return run_program(sys.executable, "-c", textwrap.dedent(source), cwd=tmp_path, **variables)

    return run


def test_the_names_are_hpcdls_objects(python):
    python("""
        import sys, horovod, horovod.runner.launch
        assert horovod.__version__ == "0.28.1" and horovod.run is horovod.runner.run
        assert "torch" not in sys.modules

        import hpcdl.torch, horovod.torch as hvd
        for name in hpcdl.torch.__all__:
            assert getattr(hvd, name) is getattr(hpcdl.torch, name), name
        for name in "size rank poll synchronize Sum Adasum is_homogeneous allreduce_async_".split():
            assert getattr(hvd.mpi_ops, name) is getattr(hvd, name), name
            assert getattr(hpcdl.torch.mpi_ops, name) is getattr(hvd, name), name
        from hpcdl.torch.functions import broadcast_optimizer_state
        from hpcdl.torch.mpi_ops import allgather_async
        from horovod.common import basics, exceptions, process_sets, util
        from horovod.torch.compression import Compressor, FP16Compressor, NoneCompressor
        from horovod.torch.functions import allgather_object, broadcast_parameters
        from horovod.torch.optimizer import _DistributedOptimizer
        from horovod.torch.sync_batch_norm import SyncBatchNorm
        assert exceptions.HorovodInternalError is hvd.HorovodInternalError
        assert exceptions.HostsUpdatedInterrupt(True).skip_sync
        assert exceptions.HorovodVersionMismatchError("a", "1", "2").installed_version == "2"
        assert process_sets.global_process_set is hvd.global_process_set
        assert basics.HorovodBasics().rank is hvd.rank
        assert util.extension_available("torch") and not util.extension_available("runtime")
        assert util.gpu_available("torch") == (hvd.cuda_built() or hvd.rocm_built())

        from horovod.torch.elastic import sampler, state
        from horovod.torch.elastic.state import get_handler_registry, OptimizerStateHandler
        from horovod.torch.elastic.sampler import ElasticSampler
        from horovod.common.elastic import ObjectState, State, run_fn
        assert hvd.elastic.run is hpcdl.elastic.run and run_fn is hpcdl.elastic.run_fn
        assert hvd.elastic.ElasticSampler is sampler.ElasticSampler is ElasticSampler
        assert hvd.elastic.TorchState is state.TorchState is hpcdl.torch.elastic.TorchState
        assert issubclass(state.TorchState, ObjectState) and issubclass(ObjectState, State)
        assert exceptions.HostsUpdatedInterrupt is hpcdl.elastic.HostsUpdatedInterrupt
    """)


def test_a_submodule_can_be_the_first_import(python):
    python("import horovod.torch.elastic.state as state; state.TorchState")


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("run.runner", "No module named"),
        ("spark.torch", "Spark integration is out of hpcdl's scope"),
        ("ray", "Ray integration is out of hpcdl's scope"),
    ],
)
def test_what_is_missing_says_so(python, module, words):
    source = f"try: import horovod.{module}\nexcept ImportError as error: print(error)"
    assert words in python(source).stdout


@pytest.mark.parametrize("first", ["real", "hpcdl"])
def test_an_installed_horovod_wins_wherever_it_is_on_the_path(python, tmp_path, first):
    real = tmp_path / "site" / "horovod"
    real.mkdir(parents=True)
    (real / "__init__.py").write_text("from horovod.torch import origin")
    (real / "torch.py").write_text("origin = 'real'")
    paths = f"{real.parent}" if first == "real" else f"{ROOT}/hpcdl/compat:{real.parent}"
    source = "import horovod.torch as hvd, horovod; print(hvd.origin, horovod.origin)"
    assert python(source, PYTHONPATH=paths).stdout == "real real\n"


def test_neither_a_folder_nor_another_hpcdl_passes_for_horovod(python, tmp_path):
    (tmp_path / "horovod").mkdir()
    other = shutil.copytree(ROOT / "hpcdl" / "compat", tmp_path / "other" / "hpcdl" / "compat")
    assert (
        python("import horovod; print(horovod.__version__)", PYTHONPATH=other).stdout == "0.28.1\n"
    )
