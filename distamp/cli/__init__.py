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
    pack.add_argument("--train-folder", metavar="NAME", help="in IMAGE_FOLDER, where its name does not tell")
    pack.add_argument("--test-folder", metavar="NAME", help="likewise")

    plot = command("plot", "plot", "draw the curves of one or several runs")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR")
    plot.add_argument("--out", type=Path, default=Path("plot.png"), help="a .png or .svg (default: plot.png)")

    export = command("export", "export", "write a run's model for inference")
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    export.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.path, if the data has moved")
    export.add_argument("--format", choices=["savedmodel", "onnx"], required=True)
    export.add_argument("--dtype", choices=["fp32", "fp16"], default="fp32")
    export.add_argument("--weights", choices=["last", "best", "ema"], help="default: ema if the run has it, else last")
    export.add_argument("--out", type=Path, required=True, metavar="PATH")

    arguments = vars(parser.parse_args())
    try:
        pkgutil.resolve_name(arguments.pop("function"))(**arguments)
    except DistampError as error:
        sys.exit(f"error: {error}")
