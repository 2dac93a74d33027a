from hpcdl.launch.horovodrun.function import run

__all__ = ["run"]
