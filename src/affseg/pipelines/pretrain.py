"""Pretraining a project on raw data alone. Loads torch."""

from collections.abc import Sequence

from affseg.errors import InputError
from affseg.network.device_lock import exclusive, released
from affseg.network.model import Model
from affseg.pipelines.devices import choose_device
from affseg.pipelines.project import training_lock
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.store.image import Image
from affseg.store.project import Project
from affseg.training.checkpoints import checkpoint_to_resume
from affseg.training.control import TrainingControl
from affseg.training.events import Budget
from affseg.training.pretraining.loop import PretrainingLoop, can_resume, pretraining_network, raw_sampler
from affseg.training.trainer import Trainer


def pretrain(
    project: Project,
    raws: Sequence[Image],
    choices: Choices,
    budget: Budget,
    device_name: str | None,
    control: TrainingControl,
    monitor: Monitor,
) -> Model:
    """Begin or resume the project's pretraining. Bad input is refused before anything is written."""
    device = choose_device(device_name, monitor)
    choices = choices | {"training.freeze_encoder": False}
    with training_lock(project), exclusive(device):
        if project.model_path.exists() or any(project.checkpoints.glob("step-*")):
            raise InputError(
                f"{project.folder} has been trained on labels already, and pretraining comes before that. "
                "Start training over, or use a new project."
            )
        inner = project.pretraining()
        earlier = checkpoint_to_resume(inner, monitor)
        checkpoint = earlier if earlier and can_resume(earlier.info, raws[0], choices) else None
        # Another thread may be timing the device, and is waited for.
        with released():
            info = pretraining_network(raws, choices, checkpoint.info if checkpoint else None, device, budget)
        trainer = Trainer(info, raw_sampler(raws, info.settings, monitor), device, monitor)
        project.update()
        inner.update(choices=choices)
        if checkpoint:
            trainer.restore(checkpoint.tensors, checkpoint.info.step)
        elif earlier:
            inner.archive_training()
            monitor.notice("The earlier pretraining was of another kind or on other images, and has been set aside.")
        return PretrainingLoop(inner, trainer, checkpoint, budget, control, monitor).run()
