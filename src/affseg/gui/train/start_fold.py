"""What a new network starts from: nothing, an earlier model, or pretraining on the raw data."""

from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QFileDialog

from affseg.gui.context import Context
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.pictures import Picture
from affseg.gui.controls.widgets import Button, Choice, Fold, Text, column, row
from affseg.pipelines.project import starting_point
from affseg.session.jobs import Ended
from affseg.session.pretrainer import JOB, OfPretraining, Pretrainer
from affseg.store.snapshots import Snapshot
from affseg.training.events import Budget, Finished, SnapshotTaken, Stepped

_BUDGETS = {"1 min": Budget(60), "30 s": Budget(30), "5 min": Budget(300), "until it levels off": Budget()}
_PICTURE_WIDTH, _PICTURE_SIDE = 270, 192
# This may say only what "Starting points" in docs/benchmarks.md shows.
_ADVICE = "A model of similar images can save labelling. Pretraining seldom helps: label more objects instead."


class StartFold:
    def __init__(self, context: Context) -> None:
        self._context, self.pretrainer = context, Pretrainer(context.session)
        self.origin = Text()
        self.model = Button(
            "Earlier model...",
            "Start from what another project has learned, and fine-tune it: choose its best.safetensors.",
            self._ask_for_model,
        )
        self.nothing = Button("Nothing", "Start from random weights. Any pretraining is set aside.", self._forget)
        self.freeze = SettingsForm(context, "training.freeze_encoder")
        self.freeze.reset.hide()
        self.freeze.widget.setContentsMargins(0, 0, 0, 0)
        self.form = SettingsForm(context, "pretrain")
        self.form.widget.setContentsMargins(0, 0, 0, 0)
        self.pretrain = Button(
            "Pretrain", "Learn from your images without any labels. Train then goes on from that.", self._pretrain
        )
        self.stop = Button("Stop", "Keep what has been learned so far.", self._stop)
        self.budget = Choice("How long to pretrain.", _BUDGETS)
        self.status = Text()
        self.picture = Picture(
            "Left: what the network is shown. Right: the boundaries that it finds, the points that it takes to be "
            "alike in like colours, or the picture without the noise."
        )
        self.pretraining = Fold(
            "Pretrain without labels",
            "Let the network get to know your images before you label any.",
            column(self.form.widget, row(self.pretrain, self.stop, self.budget), self.status, self.picture),
        )
        body = column(Text(_ADVICE), self.origin, row(self.model, self.nothing), self.freeze.widget, self.pretraining)
        body.setContentsMargins(10, 0, 0, 0)
        self.widget = Fold("Start from", "A network that has learned something before may need fewer labels.", body)
        context.happened.connect(self._follow)
        context.changed.connect(self._update)

    def start_from(self, path: Path) -> None:
        with self._context.reporting():
            self._context.session.start = path

    def _ask_for_model(self) -> None:
        kinds = "Models (*.safetensors *.zip)"
        if name := QFileDialog.getOpenFileName(self._context.window, "Start from a model", "", kinds)[0]:
            self.start_from(Path(name))

    def _forget(self) -> None:
        with self._context.reporting():
            self._context.session.forget_start()
            self.pretrainer.set_aside()
            self.status.say("")
            self.picture.hide()

    def _pretrain(self) -> None:
        context = self._context
        if reference := context.reference:
            with context.reporting():
                raws = dict.fromkeys([reference.image, *(pair.raw for pair in context.session.data.training)])
                self.pretrainer.start(list(raws), self.budget.value)
                self.status.say("starting...")

    def _stop(self) -> None:
        self.pretrainer.control.stop()
        self._context.changed.emit()

    def _follow(self, kind: str, event: object) -> None:
        match event:
            case OfPretraining(Stepped(point=point, budget_used=used)):
                self.status.say(f"step {point.step}, loss {point.loss:.3f}" + (f", {used:.0%} done" if used else ""))
            case OfPretraining(SnapshotTaken(snapshot=snapshot)):
                self.picture.draw(_before_and_after(snapshot), _PICTURE_WIDTH)
            case OfPretraining(Finished(step=step)):
                self.status.say(f"Pretrained for {step} steps. Now label a few objects, and press Train.")
            case Ended() if kind == JOB and event != Ended():
                self.status.say("")
            case Ended() if kind == "train" and self._context.session.trained:
                # Going on must not depend on a file that may since have changed or moved.
                self._context.session.start = None

    def _update(self) -> None:
        session, pretrainer = self._context.session, self.pretrainer
        begun = "The network has begun to learn. To start it from something else: Project > Start training over."
        fixed = session.training_blocker or (begun if session.trained else None)
        start = None if session.trained else starting_point(session.project, session.start)
        if session.trained:
            self.origin.say("Training goes on from where it stopped.")
        else:
            self.origin.say(f"Train will start from {start.name if start else 'nothing'}.")
        self.model.block(fixed)
        self.nothing.block(fixed or (None if start else "It starts from nothing already."))
        self.pretrain.block(fixed or (None if self._context.reference else "Open an image first."))
        self.budget.block(fixed)
        self.stop.block(None if pretrainer.is_running and not pretrainer.control.stopping else "It is not running.")


def _before_and_after(snapshot: Snapshot) -> np.ndarray:
    """The network's input beside its output, on the middle plane, as (y, x, 3)."""

    def colours(name: str) -> np.ndarray:
        values = snapshot.arrays[name]
        plane = values if values.ndim == 3 else values[:, values.shape[1] // 2]
        if name == "affinities":
            # The nearest neighbours within the plane.
            plane = plane[[sum(map(abs, offset[-2:])) == sum(map(abs, offset)) == 1 for offset in snapshot.offsets]]
        plane = plane if name == "embedding" else plane.mean(0, keepdims=True).repeat(3, axis=0)
        return np.moveaxis(plane[:, :_PICTURE_SIDE, :_PICTURE_SIDE], 0, -1)

    (output,) = snapshot.arrays.keys() - {"raw", "noisy"}
    return np.hstack([colours("noisy" if "noisy" in snapshot.arrays else "raw"), colours(output)])
