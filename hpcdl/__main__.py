"""`python -m hpcdl` is the `hpcdl` command."""

from hpcdl.cli import main

main(prog_name="hpcdl")
