"""The `distamp` command."""

import argparse
import pkgutil
import sys
from pathlib import Path

from distamp.errors import DistampError


def main() -> None:
    parser = argparse.ArgumentParser(prog="distamp")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(function=f"distamp.cli.{name}:{function}")  # imported only if it is chosen
        return subparser

    setup = command("setup", "set_up", "build Horovod and install it into this environment")
    setup.add_argument("--cuda", action="store_true", help="build for GPUs, though this machine has none")
    setup.add_argument("--rebuild", action="store_true", help="build even if the installed Horovod fits")

    new = command("new", "new_project", "write an editable train.py, configs/ and launch/")
    new.add_argument("folder", type=Path, metavar="DIR")

    command("doctor", "examine", "check this machine, or under a launcher a whole cluster")

    pack = command("pack", "pack", "turn an image folder into TFRecord files")
    pack.add_argument("folder", type=Path, metavar="IMAGE_FOLDER")
    pack.add_argument("out", type=Path, metavar="OUT")
    pack.add_argument("--shard-size", type=int, default=2000, metavar="N", help="images in a file (default: 2000)")

    arguments = vars(parser.parse_args())
    try:
        pkgutil.resolve_name(arguments.pop("function"))(**arguments)
    except DistampError as error:
        sys.exit(f"error: {error}")
