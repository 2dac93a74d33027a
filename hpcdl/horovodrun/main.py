"""The `horovodrun` command."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path

from hpcdl.horovodrun.arguments import build_parser, flag_values
from hpcdl.horovodrun.build_report import build_report
from hpcdl.horovodrun.config import Config, read_config
from hpcdl.horovodrun.job import PROGRAM, Job, say
from hpcdl.launch.command import LaunchError
from hpcdl.launch.request import Request


def run_commandline() -> None:
    """Runs the job that `sys.argv` describes. Returns if it succeeds, and exits if not."""
    parser = build_parser()
    arguments = parser.parse_args()
    if arguments.check_build:
        print(build_report())
        return
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error(f"no command to run. Example: {PROGRAM} -np 2 python train.py")
    try:
        ending = _job(arguments).run(command)
    except ValueError as error:
        parser.error(str(error))
    except LaunchError as error:
        parser.exit(error.exit_code, f"{PROGRAM}: error: {error}\n")
    if ending.exit_code:
        sys.exit(ending.exit_code)


def _job(arguments: argparse.Namespace) -> Job:
    if arguments.controller == "jsrun":
        raise ValueError("hpcdl does not start jsrun; run the command under jsrun itself")
    config = read_config(Path(arguments.config_file)) if arguments.config_file else Config()
    if config.unknown_keys:
        say(f"{arguments.config_file}: ignoring the unknown keys {', '.join(config.unknown_keys)}")
    values = config.values | flag_values(arguments)
    variables = {name: text for each, text in values.items() for name in each.names_to_set}
    if arguments.tcp:
        variables["NCCL_IB_DISABLE"] = "1"
    same_names = (each.name for each in dataclasses.fields(Request) if each.name in arguments)
    return Job(
        request=Request(
            ranks=arguments.num_proc,
            network_interfaces=",".join(arguments.interfaces or ()),
            **{name: getattr(arguments, name) for name in same_names},
        ),
        controller=arguments.controller or config.controller,
        variables=variables,
        mpi_arguments=shlex.split(arguments.binding_args) + shlex.split(arguments.mpi_args),
        output_folder=arguments.output_filename,
        timestamps=arguments.timestamps,
        verbose=arguments.verbose,
    )
