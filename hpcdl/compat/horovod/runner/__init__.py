"""`horovod.run` and the `horovodrun` command."""

from hpcdl.horovodrun.function import run

__all__ = ["run"]
