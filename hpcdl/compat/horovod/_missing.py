"""Errors for the parts of Horovod that hpcdl does not have."""

from __future__ import annotations


def out_of_scope(module: str, product: str) -> ImportError:
    return ImportError(
        f"{module} does not exist: this `horovod` package is hpcdl's, and {product} integration "
        "is out of hpcdl's scope. Start ranks with horovodrun, horovod.run or `hpcdl submit`",
        name=module,
    )
