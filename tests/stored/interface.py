"""Lists what programs can call: each public name with its parameters, and each command's options.

`python tests/stored/interface.py MODULE...` prints it for the hpcdl that is installed.
"""

import importlib
import inspect
import json
import sys

import click

NOT_EXPORTED = {
    "hpcdl.launch.command": ["LaunchError"],
    "hpcdl.launch.local": ["run_local"],
    "hpcdl.runtime.discovery": ["Launch"],
    "hpcdl.runtime.transport": ["Transport"],
    "hpcdl.torch.elastic.state": ["StateHandler", "get_handler_registry", "set_handler_registry"],
}


def parameters_of(value):
    try:
        return [str(p.replace(annotation=p.empty, default=p.empty)) for p in parameters(value)]
    except (TypeError, ValueError):  # a constant, or a class without a signature
        return []


def parameters(value):
    return inspect.signature(value).parameters.values()


def options_of(command, path):
    found = {path: sorted(name for each in command.params for name in each.opts if name[0] == "-")}
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            found |= options_of(command.get_command(None, name), f"{path} {name}")
    return found


def interface_of(module_name):
    module = importlib.import_module(module_name)
    if module_name == "hpcdl.cli":
        return options_of(module.main, "hpcdl")
    names = NOT_EXPORTED.get(module_name) or module.__all__
    return {name: parameters_of(getattr(module, name)) for name in sorted(names)}


if __name__ == "__main__":
    print(json.dumps({name: interface_of(name) for name in sys.argv[1:]}))
