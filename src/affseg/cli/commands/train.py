"""`affseg train`."""

import os
from argparse import Namespace

from affseg.cli.console import Console
from affseg.cli.interrupting import interrupt_stops
from affseg.cli.options import reading
from affseg.pipelines.open_pairs import gather_data
from affseg.progress import Monitor, ignore
from affseg.settings.choices import parse_choices, read_settings_file
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget


def run(options: Namespace) -> None:
    budget, project = Budget(options.seconds, options.steps), Project(options.project)
    choices = parse_choices(project.manifest.choices) | (
        read_settings_file(options.settings) if options.settings else {}
    )
    choices |= parse_choices(dict(options.set)) | parse_choices(
        {} if options.seed is None else {"training.seed": options.seed}
    )
    # Of the processes that torchrun starts, only the first speaks.
    speaks = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    with Console() as console:
        data = gather_data(
            project,
            (options.raw, options.labels, options.mask),
            (options.val_raw, options.val_labels, options.val_mask),
            sparse=options.sparse,
            options=reading(options),
            monitor=Monitor(console if speaks else ignore),
        )
        from affseg.pipelines.train import TrainingRequest, train_project

        request = TrainingRequest(data, choices, budget, options.device, check_labels=True, start=options.start)
        with interrupt_stops(control := TrainingControl()):
            train_project(project, request, control, console)
    if speaks:
        print(f"The model is in {project.folder}")
