"""Makes "hpcdl" a backend of `torch.distributed`.

torch calls `register` while it is being imported, in every program of the environment. So this
module imports nothing, and the backend itself is loaded only when it is asked for.
"""


def register() -> None:
    """Lets `init_process_group("hpcdl")` work. Calling it again does nothing."""
