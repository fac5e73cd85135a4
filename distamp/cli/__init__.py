"""The `distamp` command."""

import argparse
import sys

from distamp.cli.setup import set_up
from distamp.errors import DistampError


def main() -> None:
    parser = argparse.ArgumentParser(prog="distamp")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    setup = commands.add_parser("setup", help="build Horovod and install it into this environment")
    setup.add_argument("--cuda", action="store_true", help="build for GPUs, though this machine has none")
    setup.add_argument("--rebuild", action="store_true", help="build even if the installed Horovod fits")
    setup.set_defaults(command=set_up)

    arguments = vars(parser.parse_args())
    try:
        arguments.pop("command")(**arguments)
    except DistampError as error:
        sys.exit(f"error: {error}")
