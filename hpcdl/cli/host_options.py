"""The options of `hpcdl run` for several hosts and for elastic jobs."""

from __future__ import annotations

from typing import Any

import click

from hpcdl.cli.job_options import Command

ELASTIC_ONLY = {"max_np", "elastic_timeout", "reset_limit", "blacklist_cooldown_range"}
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "hosts": (str, "HOST:SLOTS,...", "Run on these hosts, through ssh or srun."),
    "hostfile": (str, "FILE", "The same from a file, with `HOST slots=N` on each line."),
    "slots_per_host": (int, "N", "For hosts that are given without slots."),
    "ssh_port": (int, "PORT", "For ssh."),
    "ssh_identity_file": (str, "FILE", "Likewise."),
    "network_interfaces": (str, "A,B", "Use only these (default: one that reaches the others)."),
    "min_np": (int, "N", "Elastic: go on while so many ranks are left."),
    "max_np": (int, "N", "Elastic: start no more than so many (default: all slots)."),
    "host_discovery_script": (str, "COMMAND", "Elastic: it prints the HOST:SLOTS to use now."),
    "elastic_timeout": (int, "SECONDS", "How long to wait with too few slots (default 600)."),
    "reset_limit": (int, "N", "Fail rather than change size more often (default: no limit)."),
    "blacklist_cooldown_range": (int, "LOW HIGH", "Reuse a failed slot after so many seconds."),
}


def host_options(command: Command) -> Command:
    for name, (kind, metavar, meaning) in reversed(_OPTIONS.items()):
        flags = ["-H"] * (name == "hosts") + ["--" + name.replace("_", "-")]
        words = len(metavar.split())
        option = click.option(*flags, type=kind, nargs=words, metavar=metavar, help=meaning)
        command = option(command)
    return command


def take_host_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `options`, and returns those that were given."""
    values = {name: options.pop(name) for name in _OPTIONS}
    return {name: value for name, value in values.items() if value is not None}
