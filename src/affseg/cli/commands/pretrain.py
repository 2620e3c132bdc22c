"""`affseg pretrain`."""

from argparse import Namespace

from affseg.annotation.file_matching import match_images
from affseg.cli.console import Console
from affseg.cli.interrupting import interrupt_stops
from affseg.cli.options import reading
from affseg.pipelines.open_pairs import open_raw
from affseg.progress import Monitor
from affseg.settings.choices import parse_choices
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget


def run(options: Namespace) -> None:
    budget, project = Budget(options.seconds), Project(options.project)
    choices = parse_choices(project.manifest.choices) | parse_choices(dict(options.set))
    with Console() as console:
        monitor = Monitor(console)
        matches = (match for path in options.raw for match in match_images(path, None, None, monitor))
        raws = [open_raw(match.image, reading(options), monitor) for match in matches]
        from affseg.pipelines.pretrain import pretrain_project

        with interrupt_stops(control := TrainingControl()):
            pretrain_project(project, raws, choices, budget, options.device, control, console)
    print(f"{project.folder} is pretrained. 'affseg train' on it, with labels, goes on from these weights.")
