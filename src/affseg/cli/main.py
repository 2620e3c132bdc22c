"""The entry point: the arguments of each command, and its failures as a paragraph and an exit status.

Nothing heavy is imported here, so that `--help` is quick.
"""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from affseg.errors import InputError, UserError, explain, is_out_of_memory
from affseg.geometry import parse_slices

SAMPLES = ("epithelium", "nuclei")


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    # A console that cannot show a µ or a file's name gets an escape for it, and not an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from affseg.cli import console, handlers

        with contextlib.closing(console.Console()) as terminal:
            getattr(handlers, f"run_{args.command}")(args, terminal)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not (isinstance(error, UserError | OSError) or is_out_of_memory(error)):
            raise
        print("affseg:", *explain(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, InputError | OSError) else 1
    except KeyboardInterrupt:
        print("affseg: Interrupted.", file=sys.stderr)
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One paragraph, as for any other bad input, and not the whole usage."""
        is_stray = message.startswith("unrecognized") and "--" not in message
        hint = " A path with a space, or a pattern with a *, goes in quotes." if is_stray else ""
        self.exit(2, f"affseg: {message}.{hint} See '{self.prog} --help'.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="affseg", description="Learn from a few labelled objects, and segment the rest.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *shared: Callable[[Any], None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)
        for add in shared:
            add(sub)
        return sub

    gui = command("gui", "open napari with the panel", _reading, _running)
    gui.add_argument("project", nargs="?", type=Path, metavar="PROJECT", help="a project folder, new or existing")
    gui.add_argument("--raw", metavar="PATH", help="an image to open")
    gui.add_argument("--labels", metavar="PATH", help="labels to open")
    gui.add_argument("--sample", choices=SAMPLES, help="open a simulated sample")

    inspect = command("inspect", "say how an image is read", _reading, _json)
    inspect.add_argument("path", metavar="PATH")
    inspect.add_argument("--labels", metavar="PATH", help="also describe these labels, and the settings they lead to")

    train = command("train", "train a network, or resume training one", _reading, _running)
    train.add_argument("project", type=Path, metavar="PROJECT", help="the folder for the model, curves and snapshots")
    for flag, text in {
        "--raw": "an image; repeat with --labels for more",
        "--labels": "its objects, each with an id of its own",
        "--dots": "a CSV file with a dot on each object to count: columns (z,) y, x, and sample if needed",
        "--mask": "only voxels inside it count; with --sparse, where 0 in the labels is background",
        "--val-raw": "an image to score on; without one, part of the labels is held back",
        "--val-labels": "its objects",
        "--val-mask": "only voxels inside it are scored",
    }.items():
        train.add_argument(flag, action="append", default=[], metavar="PATH", help=text)
    train.add_argument("--sparse", action="store_true", help="only some objects are labelled")
    budget = train.add_mutually_exclusive_group()
    budget.add_argument("--seconds", type=float, metavar="N", help="train this long (default: until it levels off)")
    budget.add_argument("--steps", type=int, metavar="N", help="train this many more steps")
    starts = "start from this model's weights, from general, or from none (default: whichever suits the data)"
    train.add_argument("--from", dest="start", type=Path, metavar="MODEL", help=starts)
    train.add_argument("--settings", type=Path, metavar="FILE", help="a TOML file of settings")
    train.add_argument("--seed", type=int, metavar="N", help="fixes every random draw (default: 0)")

    pretrain = command("pretrain", "learn from raw data without labels, as a start for training", _reading, _running)
    pretrain.add_argument("project", type=Path, metavar="PROJECT", help="the folder for the model and snapshots")
    pretrain.add_argument("--raw", nargs="+", action="extend", required=True, metavar="PATH", help="the images")
    pretrain.add_argument("--seconds", type=float, metavar="N", help="train this long")

    for name, text in (("predict", "write affinities and the other outputs"), ("segment", "write object labels")):
        applying = command(name, text, _reading, _running, _overwrite, _importing)
        models = "general, threshold, a project, a model file or a bioimage.io model; or none, if PATH holds affinities"
        applying.add_argument("model", type=Path, metavar="MODEL", help=models)
        applying.add_argument("path", metavar="PATH", help="the image, a quoted glob of several, or a plate")
        applying.add_argument(
            "out", type=Path, metavar="OUT", help="OME-Zarr, or TIFF by its suffix; for a glob, a folder"
        )
        applying.add_argument("--box", type=_box, metavar="A:B,A:B", help="only these voxels, along (z,) y and x")
        applying.add_argument("--mask", metavar="PATH", help="leave the result 0 wherever this is 0")
        applying.add_argument(
            "--diameter", type=float, metavar="N", help="of a typical object in pixels, if not as found or trained"
        )
        applying.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask cluster, not on local threads")
        if name == "predict":
            applying.add_argument(
                "--dtype", choices=("uint8", "float32"), help="0-255 (default), or 0-1 at 4 times the size"
            )
        else:
            applying.add_argument(
                "--keep-affinities", action="store_true", help="also write them, as 8 bits, beside OUT"
            )

    outline = command("outline", "outline one object for each click or box in a table", _reading, _overwrite)
    outline.add_argument("path", metavar="PATH", help="the image")
    columns = "columns y, x for a click, or y0, x0, y1, x1 for a box; z and sample if needed"
    outline.add_argument("prompts", type=Path, metavar="PROMPTS.csv", help=columns)
    outline.add_argument("out", type=Path, metavar="OUT", help="OME-Zarr, or TIFF by its suffix")
    _device(outline)

    count = command(
        "count", "write a dot for each object, with a model that has learned from dots", _reading, _overwrite
    )
    count.add_argument("model", type=Path, metavar="MODEL", help="a project folder or a model file")
    count.add_argument("path", metavar="PATH", help="the image, a quoted glob of several, or a plate")
    count.add_argument("out", type=Path, metavar="OUT.csv", help="the table, with a row for each dot")
    count.add_argument("--diameter", type=float, metavar="N", help="of a typical object in pixels, if not as trained")
    _device(count)

    evaluate = command("evaluate", "score a segmentation against the truth", _json)
    evaluate.add_argument("segmentation", metavar="SEGMENTATION")
    evaluate.add_argument("truth", metavar="TRUTH")

    measure = command("measure", "write a table of the objects' sizes, shapes and intensities", _reading, _overwrite)
    measure.add_argument("labels", metavar="LABELS", help="the objects, or a quoted glob of several images of them")
    measure.add_argument("out", type=Path, metavar="OUT.csv", help="the table")
    measure.add_argument("--raw", metavar="PATH", help="the image, or images, whose intensities are measured")
    measure.add_argument(
        "--inside",
        action="append",
        default=[],
        type=_kind,
        metavar="NAME=PATH",
        help="labels, or a CSV of dots, to relate to each object",
    )
    measure.add_argument("--ring", type=float, metavar="WIDTH", help="measure a ring around each, so many pixels wide")
    measure.add_argument("--classes", type=Path, metavar="PROJECT", help="add each object's class, as taught there")

    export = command("export", "write a model to share", _overwrite)
    export.add_argument("model", type=Path, metavar="MODEL", help="a project folder or a model file")
    export.add_argument("out", type=Path, metavar="OUT", help="a .safetensors file, or a .zip for bioimage.io")
    export.add_argument("--format", choices=("affseg", "bioimageio"), help="(default: by the suffix of OUT)")
    return parser


def _reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading raw data")
    group.add_argument("--axes", help="one letter per axis, such as czyx; s or t for separate pictures")
    group.add_argument("--voxel-size", type=_list_of(float), metavar="Z,Y,X", help="instead of the file's")
    group.add_argument("--channels", type=_list_of(int), metavar="N,N", help="the channels to use, counted from 0")


def _running(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running the network")
    group.add_argument(
        "--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help="change one setting"
    )
    _device(group)


def _device(parser: Any) -> None:
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: a working NVIDIA card, else the CPU)")


def _overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it is an earlier output")


def _importing(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models and affinities from other programs")
    group.add_argument("--trust", action="store_true", help="allow a bioimage.io model to run the code that it holds")
    group.add_argument(
        "--offsets",
        metavar="LIST",
        help='what each channel holds: "(-1,0) (0,-1) foreground", or "foreground boundary"',
    )
    group.add_argument(
        "--polarity", choices=("inside", "boundary"), help="where values are high (default: as they show)"
    )


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _list_of(kind: type) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        try:
            return [kind(part) for part in re.split(r"[,x\s]+", text.strip())]
        except ValueError:
            raise argparse.ArgumentTypeError(f"'{text}' is not a list of numbers with commas between them") from None

    return parse


def _box(text: str) -> list[slice]:
    if not (slices := parse_slices(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not one range of voxels for each axis, as in 0:10,100:300,:")
    return slices


def _kind(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name.strip() and path):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=PATH, as in nucleus=nuclei.tif")
    return name.strip(), path


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form KEY=VALUE, as in training.batch=8")
    return key, value
