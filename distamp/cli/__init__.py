"""The `distamp` command."""

import argparse
import pkgutil
import sys
from pathlib import Path

from distamp.cluster.launcher import launched_as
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

    predict = command("predict", "predict", "label inputs with a run's model, on one rank or under a launcher on many")
    export = command("export", "export", "write a run's model for inference")
    for each in (predict, export):
        each.add_argument("run_dir", type=Path, metavar="RUN_DIR")
        if each is predict:
            each.add_argument("inputs", metavar="INPUT", help="a folder of images, a table of texts, train or test")
        each.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.path, if the data has moved")
        each.add_argument(
            "--weights", choices=["last", "best", "ema"], help="default: ema if the run has it, else last"
        )
    predict.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    predict.add_argument("--batch", type=int, default=32, metavar="N", help="inputs at a time (default: 32)")
    export.add_argument("--format", choices=["savedmodel", "onnx"], required=True)
    export.add_argument("--dtype", choices=["fp32", "fp16"], default="fp32")
    export.add_argument("--always-crop", action="store_true", help="also crop images that have the run's size already")
    export.add_argument("--out", type=Path, required=True, metavar="PATH")

    arguments = vars(parser.parse_args())
    try:
        pkgutil.resolve_name(arguments.pop("function"))(**arguments)
    except DistampError as error:
        if "horovod.tensorflow" in sys.modules and launched_as().size > 1:
            raise  # in a job, the hook has one rank report it and ends the others
        sys.exit(f"error: {error}")
