"""Run by torchrun in the place of `-m affseg`: the same command, after which each process notes what it has done."""

import hashlib
import json
import os
import sys
from pathlib import Path

from affseg.cli.main import main
from affseg.training.objectives import AffinityObjective
from affseg.training.trainer import Trainer

notes = {"rates": [], "patches": []}
update, get = Trainer._update, AffinityObjective.get


def digest(*tensors):
    return hashlib.sha256(b"".join(tensor.contiguous().numpy().tobytes() for tensor in tensors)).hexdigest()


def noted_update(trainer, rate):
    loss = update(trainer, rate)
    notes["rates"].append(rate)
    notes["state"] = digest(*trainer.state().values())
    return loss


def noted_get(objective, number):
    batch = get(objective, number)
    notes["patches"].append(digest(batch[0]))
    return batch


Trainer._update, AffinityObjective.get = noted_update, noted_get
status = main(sys.argv[2:])
(Path(sys.argv[1]) / f"{os.environ['RANK']}.json").write_text(json.dumps(notes))
sys.exit(status)
