"""The command line's arguments and help."""

import argparse
import csv
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

INPUTS = "a folder or list of images, a table (.csv, .parquet, .xlsx, .arff), or arrays (.npz, .npy, .mat, .pt, .svm)"
BACKBONE = "a timm model's name, hf-hub:OWNER/MODEL, or a folder that holds one (default: resnet50.tv_in1k)"
PRESETS = "default, literal (the paper as printed), source-only, dan, jan, lmmd, coral, dann, cdan, mcc, pada or iwan"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(
        prog="pdavi-fast",
        description="Classify unlabelled data from a new domain that holds only some of your labelled data's classes.",
        epilog="Start with: pdavi-fast demo",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> Parser:
        # An option that was not given is left out, so that it can come from a recorded run.
        return commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)

    _add_train(command("train", "adapt from a labelled source to an unlabelled target, and label the target"))

    predict = command("predict", "label new data with a trained model")
    predict.add_argument("run", type=Path, metavar="RUN", help="the folder that train wrote")
    predict.add_argument("input", type=Path, metavar="INPUT", help=INPUTS)
    _add_output_file(predict, "FILE.csv")
    predict.add_argument("--source-only", action="store_true", help="use the model as it was before adaptation")
    _add_columns(predict)
    _add_reading(predict)
    _add_device(predict)

    embed = command("embed", "turn images into a file of features")
    embed.add_argument("images", type=Path, metavar="IMAGES", help='a folder of images, or a "path label" list')
    embed.add_argument("--backbone", metavar="NAME", help=BACKBONE)
    _add_output_file(embed, "FILE.npz")
    _add_reading(embed)
    _add_device(embed)

    demo = command("demo", "adapt between two sets of real digits, and time the kernels on this machine")
    demo.add_argument("--out", type=Path, metavar="RUN", help="a new folder for the results (default: a temporary one)")

    command("info", "show versions, and which back ends are available and why")
    return parser


def _add_train(train: Parser) -> None:
    train.usage = "%(prog)s SOURCE [TARGET] --out RUN [options]"
    source = train.add_argument("source", metavar="SOURCE", help=f"labelled data: {INPUTS}")
    target = train.add_argument(
        "target", metavar="TARGET", help="data to label; its labels only give accuracy (default: rows labelled -1)"
    )
    source.required = target.required = False  # nargs="?" would allow no option between the two

    run = train.add_argument_group("the run")
    run.add_argument("--out", type=Path, required=True, metavar="RUN", help="folder for predictions, model and report")
    existing = run.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint in RUN")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in RUN, once the new one is whole")
    run.add_argument("--like", type=Path, metavar="OLD_RUN", help="take data and options from this run, unless given")
    run.add_argument("--checkpoint-every", type=_at_least(0.0), metavar="SECONDS", help="(default: 30)")
    run.add_argument("--tensorboard", action="store_true", help="log metrics to RUN/tensorboard")

    data = train.add_argument_group("data")
    data.add_argument(
        "--target-classes", type=_names, metavar="A,B,C", help="cut a benchmark's target to these classes"
    )
    data.add_argument("--source-labels", metavar="FILE", help="labels kept apart: .npy, or text with one a line")
    data.add_argument("--target-labels", metavar="FILE", help="the same for the target")
    _add_columns(data)
    _add_reading(data)

    method = train.add_argument_group("method")
    method.add_argument("--seed", type=_at_least(0), metavar="N", help="(default: 0)")
    method.add_argument("--all-classes", action="store_true", help="the target is known to hold every class")
    method.add_argument("--steps", type=_at_least(1), metavar="N", help="(default: chosen from the data's size)")
    method.add_argument("--batch-size", type=_at_least(2), metavar="N", help="rows of each domain in a step")
    method.add_argument("--learning-rate", "--lr", type=_at_least(0.0), metavar="X", help="AdamW's, at the start")
    method.add_argument("--mmd-weight", type=_at_least(0.0), metavar="X", help="add a class-weighted MMD term; try 1")
    preset = method.add_mutually_exclusive_group()
    preset.add_argument("--preset", metavar="NAME", help=PRESETS)
    preset.add_argument("--source-only", action="store_const", const="source-only", dest="preset", help="do not adapt")

    images = train.add_argument_group("images")
    images.add_argument("--backbone", metavar="NAME", help=BACKBONE)
    images.add_argument("--fine-tune", action="store_true", help="train the backbone too, with augmentation")
    images.add_argument("--backbone-learning-rate", type=_at_least(0.0), metavar="X", help="(default: 1e-5)")

    hardware = train.add_argument_group("hardware")
    _add_device(hardware)
    hardware.add_argument("--bfloat16", action="store_true", help="run training steps under bfloat16 autocast")


def _add_output_file(parser: Parser, name: str) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar=name, help="the file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this command did not write")


def _add_columns(group: Any) -> None:
    position = "by name or by position: 0 is the first, -1 the last"
    group.add_argument("--label-column", metavar="NAME|N", help=f"a table's labels, {position} (default: label)")
    group.add_argument("--id-column", metavar="NAME|N", help="a table's row names, likewise (default: id)")


def _add_reading(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1252")
    group.add_argument("--image-root", metavar="FOLDER", help="where a list's images are, whatever its paths' prefix")
    group.add_argument("--skip-damaged", action="store_true", help="leave out unreadable images, and list them")


def _add_device(group: Any) -> None:
    group.add_argument("--device", metavar="NAME", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _at_least(low: float) -> Callable[[str], float]:
    """A parser of finite numbers of the same type as `low`."""

    def number(text: str) -> float:
        value = type(low)(text)
        if not low <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {low:g}, not {text}")
        return value

    return number


def _names(text: str) -> list[str]:
    """Separated by commas; a name that holds one goes in double quotes."""
    names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True)) if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("names no class")
    return names
