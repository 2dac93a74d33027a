from hpcdl.horovodrun.main import run_commandline

__all__ = ["run_commandline"]

if __name__ == "__main__":
    run_commandline()
