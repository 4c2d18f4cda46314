"""The command line: parse the arguments, run a command, and turn its errors into messages and an exit status."""

import argparse
import errno
import importlib
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from tqdm import tqdm

from onecard import __version__
from onecard.device.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.messages import UserError, log
from onecard.versions import require_supported_torch

COMMANDS = {
    "train": "train a preset or a config file; also under torchrun",
    "eval": "score weights=FILE with the benchmark's official metrics",
    "predict": "write results and pictures for FILES to out=DIR",
    "plan": "say whether a run fits memory.card, how, and in how many hours",
    "verify": "check the planned step against the plain one, in float64 on small inputs",
    "bench": "compare memory tricks side by side",
    "data": "check every file of a data set, write its table of samples, and picture some of them",
    "prepare": "unpack a data set's ARCHIVES into data.root, say what is missing, and cache what training needs",
    "compare": "show RUNS side by side: settings, metrics over seeds, time, memory and curves",
    "export": "write weights=FILE and its config as one safetensors file, or the network as out=NAME.onnx",
}
_USE_WEIGHTS = ("eval", "predict", "export")  # ours carry their config
_TAKE_A_MODEL = ("plan", "verify", "bench")
_FILES = {"predict": " FILES", "prepare": " [ARCHIVES]", "compare": " RUNS"}  # the commands that take paths
_SETTING = re.compile(r"[A-Za-z_][\w.]*=")
_HOW_TO_GO_ON = {
    "train": " Add --resume to go on from the last checkpoint.",
    "prepare": " Run the same command again to go on.",
}
_REMEDIES = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space; a run goes on with --resume") | {
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or write to another disk",
    errno.ENAMETOOLONG: "Use a shorter path",
}


def main(argv: Sequence[str] | None = None, run: Callable[[argparse.Namespace], Any] | None = None) -> int:
    """Run a command, and return its exit status.

    Args:
        run: Is called in place of the command's own `run`. train.py gives its own, so that an edited copy works.
    """
    args = _parse(argv)
    is_main_process = os.environ.get("RANK", "0") == "0"
    stdout = sys.stdout
    if isinstance(stdout, io.TextIOWrapper):
        stdout.reconfigure(errors="backslashreplace")  # as stderr has it: a file's name may have any letter
    # With --json nothing else may reach standard output, not even a library's print.
    with redirect_stdout(sys.stderr if args.json else stdout), _console(is_main_process):
        try:
            require_supported_torch()
            module = "onecard.train" if args.command == "train" else f"onecard.commands.{args.command}"
            result = (run or importlib.import_module(module).run)(args)
        except UserError as error:
            log.error(str(error))
            return 2
        except KeyboardInterrupt as stop:
            log.error(f"Interrupted.{_HOW_TO_GO_ON.get(args.command, '')}")
            return getattr(stop, "status", 130)
        except OSError as error:
            if error.errno is None:
                raise
            log.error(
                f"{str(error)[:400]}. {_REMEDIES.get(error.errno, 'Check the path, its permissions and the disk')}."
            )
            return 2
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log.error(str(OutOfMemory(str(error))))
            return 2
    if args.json and is_main_process:
        finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        print(json.dumps(finite), file=stdout)
    return 2 if isinstance(result, dict) and result.get("problems") else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("onecard", description="Train a paper's published step on one small card.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {name: _add_command(commands, name) for name in COMMANDS}
    parsers["train"].add_argument("--resume", action="store_true", help="continue from the run's last checkpoint")
    parsers["plan"].add_argument("--explain", action="store_true", help="list the graph after each stage of planning")

    bench, compare = parsers["bench"], parsers["compare"]
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    bench.add_argument("--only", metavar="NAME,NAME", help="run these rows only, such as amp,onecard-*")
    bench.add_argument("--trick", metavar="MODULE:NAME", help="add your own onecard.Trick as a row", **repeatable)
    bench.add_argument("--steps", type=int, default=3, help="timed steps for each row (default 3); 0 times none")
    bench.add_argument("--timed-with", metavar="KEY=VALUE", help="time a smaller step than is counted", **repeatable)
    compare.add_argument(
        "--at",
        choices=("last", "best"),
        default="last",
        help="which validation of each run: the last one (default), or the one that best.pt is from",
    )
    compare.add_argument(
        "--metric", metavar="NAME", help="draw this validation metric, in place of the first few", **repeatable
    )

    # The words that are left may stand anywhere among the options.
    args, words = parser.parse_known_args(argv)
    if options := [word for word in words if word.startswith("-")]:
        parsers[args.command].error(f"unknown option {options[0]}. Settings take no dashes: batch.size=12")
    args.files = [word for word in words if args.command in _FILES and _is_a_file(word)]
    args.overrides = [word for word in words if word not in args.files]
    return args


def _is_a_file(word: str) -> bool:
    """Return whether a word is a path and not a setting. `id=3.jpg` is a path if that file exists."""
    return not _SETTING.match(word) or (os.path.exists(word) and not word.startswith(("weights=", "out=")))  # noqa: PTH110


def _add_command(commands: Any, name: str) -> argparse.ArgumentParser:
    """Add a command, with the options that it shares with others."""
    command = commands.add_parser(name, help=COMMANDS[name], description=COMMANDS[name], allow_abbrev=False)
    command.add_argument("--json", action="store_true", help="print one JSON value, and nothing else")
    if name == "compare":  # it reads the runs' own configs
        command.usage = "onecard compare [options] [out=DIR] RUNS"
        return command
    source = command.add_mutually_exclusive_group(required=name not in _USE_WEIGHTS)
    source.add_argument("--config", help="a preset's name, a YAML file or a run's folder")
    usage = "[--config CONFIG]" if name in _USE_WEIGHTS else "--config CONFIG"
    if name in _TAKE_A_MODEL:
        source.add_argument("--model", metavar="SPEC", help="timm:NAME, torchvision:NAME, or file.py:function")
        command.add_argument("--input", metavar="N,C,H,W", action="append", help="a shape for each argument")
        usage = "(--config CONFIG | --model SPEC --input N,C,H,W)"
    command.usage = f"onecard {name} {usage} [options] [key=value ...]" + _FILES.get(name, "")
    command.epilog = "Any config key can be set as key=value, such as memory.card=8GB or data.crop=[256,512]."
    return command


class _Console(logging.Handler):
    """Prints log records above any progress bar.

    Progress goes to standard output. Notices, each only once, and errors go to standard error.
    """

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        stream = sys.stdout if record.levelno == logging.INFO else sys.stderr
        if record.levelno == logging.WARNING:
            if text in self.said:
                return
            self.said.add(text)
        prefix = {logging.WARNING: "Notice: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        with suppress(OSError):  # a terminal that has closed must not keep a run from saving
            tqdm.write(prefix + text, file=stream)
            stream.flush()


@contextmanager
def _console(is_main_process: bool) -> Iterator[None]:
    handler, level = _Console(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_main_process else logging.ERROR)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
