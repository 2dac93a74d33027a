from hpcdl.horovodrun.function import run

__all__ = ["run"]
