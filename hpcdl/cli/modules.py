"""`hpcdl modules`: offers this installation as environment modules."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hpcdl import __version__, _core
from hpcdl.cli.output import report
from hpcdl.cluster.modules.frameworks import FRAMEWORKS
from hpcdl.cluster.modules.installation import closed_to_others, current_installation
from hpcdl.cluster.modules.modulefiles import FORMATS, InstalledModule, install_modules
from hpcdl.cluster.modules.plan import Choices, Module, plan_modules
from hpcdl.cluster.quoting import shell_word
from hpcdl.cluster.request import ACCELERATORS


@click.group("modules")
def command() -> None:
    """Offer this installation through Lmod or Environment Modules."""


@command.command()
@click.argument("tree", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--framework",
    "frameworks",
    type=click.Choice(list(FRAMEWORKS)),
    multiple=True,
    help="Write only this one's module. Repeatable. [default: all that are installed]",
)
@click.option(
    "--accelerator",
    type=click.Choice(ACCELERATORS),
    help="[default: what the framework is built for]",
)
@click.option(
    "--mpi-home",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The MPI's prefix. [default: that of --mpi-module, --site, hpcdl's build or the PATH]",
)
@click.option("--mpi-module", metavar="NAME", help="The MPI's module. [default: the loaded one]")
@click.option(
    "--compiler-module", metavar="NAME", help="The compiler's module. [default: the loaded one]"
)
@click.option(
    "--module",
    "modules",
    metavar="NAME",
    multiple=True,
    help="Another module to depend on, such as CUDA's, ROCm's or NCCL's. Repeatable.",
)
@click.option("--site", metavar="NAME|FILE", help="The site profile for hpcdl submit.")
@click.option(
    "--gdrcopy-lib",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="libgdrapi.so, for MVAPICH2-GDR.",
)
@click.option("--hierarchical", is_flag=True, help="Write into DIR/Core, DIR/Compiler or DIR/MPI.")
@click.option(
    "--format",
    "language",
    type=click.Choice(list(FORMATS)),
    help="Only Lua, for Lmod, or only Tcl, for Environment Modules. [default: both]",
)
@click.option("--suffix", metavar="WORD", help="Ends the full name, to tell like stacks apart.")
@click.option("--default", "make_default", is_flag=True, help="Take over the short names.")
def install(
    tree: Path,
    frameworks: tuple[str, ...],
    language: str | None,
    make_default: bool,
    **options: Any,
) -> None:
    """Write a module for each framework into the module tree DIR.

    Loading one gives the python, the packages and the hpcdl of the environment that runs this
    command, and tells hpcdl submit which MPI and site profile to use.
    """
    tree = Path(os.path.abspath(tree))
    for name in ("mpi_home", "gdrcopy_lib"):
        options[name] = options[name] and Path(os.path.abspath(options[name]))
    modules = plan_modules(current_installation(frameworks), Choices(**options), os.environ)
    formats = [language] if language else list(FORMATS)
    results = install_modules(modules, tree, formats, make_default)
    closed = closed_to_others(
        path for result in results for path in (*result.paths, *result.module.needed_paths)
    )

    for result in results:
        _report(result)
    _explain_use(results[0], tree)
    if "HPCDL_MPI_HOME" not in modules[0].variables:
        _warn("no MPI was found, which jobs on several nodes need; give --mpi-home or --mpi-module")
    if gpu := _gpu_without_kernels(modules):
        _warn(
            f"PyTorch is offered for {gpu}, but this hpcdl is built for CPUs and will copy GPU "
            f"tensors through the host; reinstall it with HPCDL_GPU={gpu}, or on a cluster "
            "without GPUs give --accelerator cpu"
        )
    for path in closed:
        _warn(f"{path} is closed to other users, who need it")


def _gpu_without_kernels(modules: Sequence[Module]) -> str | None:
    """The other frameworks' tensors pass through the host in any build."""
    kinds = {m.variables["HPCDL_FRAMEWORK"]: m.variables["HPCDL_ACCELERATOR"] for m in modules}
    kind = kinds.get("pytorch", "cpu")
    return None if kind == "cpu" or _core.GPU else kind


def _report(result: InstalledModule) -> None:
    module = result.module
    for path in result.paths:
        click.echo(f"Wrote {path}")
    if module.dependencies:
        click.echo(f"  It loads {', '.join(module.dependencies)}.")
    if not result.is_default:
        click.echo(f"  {module.short_name} keeps its meaning; --default changes that.")


def _explain_use(result: InstalledModule, tree: Path) -> None:
    module = result.module
    name = module.short_name if result.is_default else f"{module.full_name}/{__version__}"
    click.echo("To use it:")
    if module.unlocked_by:
        branch = shell_word(tree / module.branch)
        click.echo(f"  # {module.unlocked_by[-1]} must put {branch} on the MODULEPATH")
    else:
        click.echo(f"  module use {shell_word(tree / module.branch)}")
    click.echo(f"  module load {' '.join([*module.unlocked_by, name])}")


def _warn(message: str) -> None:
    report(f"warning: {message}")
