import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from training.builders import RecordedTraining
from training.projects import marked_project

from affseg.training.checkpoints import last_checkpoint


@pytest.mark.skipif(sys.platform == "win32", reason="gloo cannot be bound to the loopback by name")
def test_two_processes_go_on_from_a_checkpoint_with_patches_of_their_own_and_end_with_identical_weights(tmp_path):
    project = tmp_path / "project"
    choices = {"training.patch": (32, 32), "network.depth": 2, "training.accumulate": 2, "targets.descriptor_weight": 0}
    RecordedTraining(project, marked_project(project)[0].pair, choices | {"validation.interval": 4}, steps=10).run()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [Path(__file__).with_name("rank.py"), tmp_path, "train", project, "--seconds=1.5", "--device=cpu"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *torchrun, *command], env=os.environ | loopback, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first["state"], first["rates"]) == (second["state"], second["rates"])
    assert not {*first["patches"]} & {*second["patches"]}
    assert last_checkpoint(project / "checkpoints", None).info.step == 10 + len(second["rates"])
    assert (done.stdout.count("The model is in"), done.stderr.count("Resuming from step 10")) == (1, 1)
