"""The arguments of train.py."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from distamp.config.key_listing import list_keys
from distamp.config.loading import load_config
from distamp.config.schema import Config
from distamp.errors import DistampError


@dataclass(frozen=True)
class Command:
    config: Config
    config_name: str
    dry_run: bool = False
    ranks: int = 1
    eval_only: bool = False
    benchmark: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DistampError(f"{message}; see --help")  # so that one rank reports it, not all


def parse_command_line(default_config: Path, kind: type[Config] = Config) -> Command:
    parser = _Parser(
        description="Trains a model on one rank, or on many under horovodrun, mpirun or srun.",
        epilog=list_keys(kind),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[CONFIG.yaml] key=value",
        help=f"a config file (default: {default_config.name}), then overrides such as optimizer.lr=0.1",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--eval-only", action="store_true", help="evaluate the newest checkpoint in run_dir")
    instead.add_argument("--benchmark", action="store_true", help="time some steps, and write nothing")
    instead.add_argument("--dry-run", action="store_true", help="print the rescaled plan, and do not train")
    parser.add_argument("--ranks", type=int, help="the rank count that --dry-run plans for (default: 1)")
    arguments = parser.parse_intermixed_args()
    if arguments.ranks is not None and not (arguments.dry_run and arguments.ranks >= 1):
        parser.error("--ranks takes a count of 1 or more, with --dry-run; a real run gets its ranks from the launcher")

    words = arguments.words
    names_a_file = words and ("=" not in words[0] or Path(words[0]).is_file())
    path = Path(words.pop(0)) if names_a_file else default_config
    config = load_config(path, words, kind)
    if arguments.eval_only and config.run_dir is None:
        parser.error("--eval-only needs a run: pass its config.yaml, or run_dir=")
    if config.run_dir is None:  # a job script names the run that its restarts go on with
        config = config.model_copy(update={"run_dir": os.environ.get("DISTAMP_RUN_DIR") or None})
    return Command(config, path.stem, arguments.dry_run, arguments.ranks or 1, arguments.eval_only, arguments.benchmark)
