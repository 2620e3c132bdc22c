"""Running other tools, each in an environment of its own, since their requirements clash with ours.

A peer is a script that trains on STORE/train, and prints a line of JSON with `seconds` of training and its `ap50` and
`voi` on STORE/test:

    peer_gunpowder.py STORE --metric ap50|voi --seconds N... [--small]      one line for each time
    peer_cellpose.py STORE --epochs N                                       stacks of 2D pictures only
"""

import json
import subprocess
import sys
import venv
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch

import affseg

REQUIREMENTS = {
    "gunpowder": ["gunpowder", "tems", "mwatershed", "scipy", "lsd-lite"],
    "cellpose": ["cellpose==3.1.1.2", "zarr<3"],
}
#: About what an epoch takes Cellpose on two cores. Its result states the time that it really took.
_CELLPOSE_EPOCH_SECONDS = 60


def interpreter_for(tool: str, out: Path) -> Path:
    """The Python of the tool's environment in `out`, which is made on first use, with the same torch as ours."""
    folder = out / f"environment-{tool}"
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        for packages in ([f"torch=={torch.__version__.partition('+')[0]}"], REQUIREMENTS[tool]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python


def peer_results(
    scripts: Path, store: Path, metric: str, seconds: Sequence[float], out: Path, skip: Collection[str]
) -> Iterator[dict]:
    """Run each recipe that has a script in `scripts`, can read `store`, and is not named in `skip`."""
    if not (store / "train/raw").exists():
        return
    marks = ["--metric", metric, "--seconds", *map(str, seconds)]
    recipes = {"gunpowder": ("gunpowder", marks), "gunpowder, small": ("gunpowder", [*marks, "--small"])}
    if metric == "ap50" and len(affseg.open_image(store / "train/raw").shape) == 2:
        recipes["Cellpose 3"] = "cellpose", ["--epochs", str(max(1, round(max(seconds) / _CELLPOSE_EPOCH_SECONDS)))]
    for recipe, (tool, arguments) in recipes.items():
        if recipe not in skip and (script := scripts / f"peer_{tool}.py").exists():
            command = [interpreter_for(tool, out), script, store, *arguments]
            lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
            yield from ({"recipe": recipe} | json.loads(line) for line in lines if line.startswith("{"))
