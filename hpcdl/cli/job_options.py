"""What the commands that start or look at Slurm jobs have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import click

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.request import OPTIONS, Option

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def launch_options(command: Command) -> Command:
    return submit_options(command, {name: each for name, each in OPTIONS.items() if each.in_run})


def submit_options(command: Command, options: dict[str, Option] = OPTIONS) -> Command:
    for name, option in reversed(options.items()):
        words = option.usage.split()
        is_switch = option.default is False
        kind: dict[str, Any] = {"is_flag": True} if is_switch else {"type": option.type}
        command = click.option(
            *(word for word in words if word.startswith("-")),
            name,
            help=option.help,
            metavar=None if words[-1].startswith("-") else words[-1],
            default=option.default,
            multiple=option.default == (),
            callback=partial(_parsed, option),
            **kind,
        )(command)
    return command


def _parsed(option: Option, _context: click.Context, _parameter: object, value: object) -> object:
    with refusals():
        return option.parse(value) if option.parse else value


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        advice = "set LC_ALL=C.UTF-8"
        raise click.ClickException(f"this shell's locale cannot hold {text!a}; {advice}") from None
    except (ClusterError, OSError) as error:
        raise click.ClickException(str(error)) from error


def report(message: str) -> None:
    click.echo(f"hpcdl: {message}", err=True)
