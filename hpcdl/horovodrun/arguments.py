"""horovodrun's flags. argparse reads them, since scripts rely on its abbreviations."""

from __future__ import annotations

import argparse
from typing import NoReturn

from hpcdl.horovodrun import HOROVOD_VERSION, variables
from hpcdl.horovodrun.job import PROGRAM


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        usage="%(prog)s [flags] COMMAND...",
        description="Starts the ranks of a Horovod script on hpcdl.",
        epilog="Example: horovodrun -np 4 python train.py --epochs 3",
    )
    add = parser.add_argument
    add("-v", "--version", action="version", version=HOROVOD_VERSION)
    add("-cb", "--check-build", action="store_true", help="list what this install supports")
    add("-np", "--num-proc", type=int, metavar="N", help="ranks; by default, the hosts' slots")
    add("--config-file", metavar="FILE", help="YAML; flags beat it")
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        dest="timestamps",
        action="store_true",
        help="start each line with the time",
    )
    add("--verbose", action="store_true", help="say how the ranks are started")
    add("--mpi-args", default="", metavar="TEXT", help="for mpiexec; write --mpi-args='...'")
    add("--binding-args", default="", metavar="TEXT", help="for mpiexec too")
    add("--tcp", action="store_true", help="set NCCL_IB_DISABLE=1")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")

    add = parser.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="where the ranks run")
    add("-hostfile", "--hostfile", metavar="FILE", help="a `HOST slots=N` on each line")

    add = parser.add_mutually_exclusive_group().add_argument
    for name, meaning in (
        ("gloo", "start the ranks without MPI, through ssh or srun"),
        ("mpi", "start the ranks through mpiexec"),
        ("jsrun", "refused: run the command under jsrun itself"),
    ):
        add(f"--{name}", dest="controller", action="store_const", const=name, help=meaning)

    add = parser.add_argument_group("ssh and interfaces", "Not passed to mpiexec.").add_argument
    add("-p", "--ssh-port", type=int, metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--network-interfaces", dest="interfaces", action="append", metavar="A,B")
    add("--network-interface", dest="interfaces", action="append", metavar="A")
    add("--disable-cache", action="store_true", help="not needed: nothing is cached")

    add = parser.add_argument_group(
        "elastic mode", "Either of the first two turns it on."
    ).add_argument
    add("--host-discovery-script", metavar="FILE")
    add("--min-np", "--min-num-proc", type=int, metavar="N")
    add("--max-np", "--max-num-proc", type=int, metavar="N")
    add("--slots-per-host", type=int, metavar="N")
    add("--elastic-timeout", type=int, metavar="SECONDS")
    add("--reset-limit", type=int, metavar="N")
    add("--blacklist-cooldown-range", type=int, nargs=2, metavar=("LOW", "HIGH"))

    _add_variables(parser)
    return parser


def _add_variables(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("variables for the ranks").add_argument
    for verdict, group in variables.GROUPS.items():
        for variable in (each for each in group if each.flags):
            name = variable.full_name
            meaning = f"sets {name}. {verdict}"
            if variable.off_flags:
                add(*variable.flags, dest=name, action="store_const", const="1", help=meaning)
                add(*variable.off_flags, dest=name, action="store_const", const="0")
            else:
                add(*variable.flags, dest=name, metavar="VALUE", help=meaning)


def flag_values(arguments: argparse.Namespace) -> dict[variables.Variable, str]:
    values = {}
    for variable in variables.ALL:
        given = getattr(arguments, variable.full_name, None)
        if given is not None:
            values[variable] = (
                given if variable.off_flags else variable.kind.read(given, variable.flags[0])
            )
    return values
