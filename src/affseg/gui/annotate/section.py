"""The Annotate step: painting objects and background, and the findings of the label checks."""

import itertools
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QWidget

from affseg.annotation.checks import Finding
from affseg.errors import NoObjectsError
from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.controls.widgets import (
    Button,
    Collapsible,
    Label,
    Section,
    column,
    describe_progress,
    fill_column,
    row,
    set_tone,
)
from affseg.gui.data.section import DataSection
from affseg.gui.viewer.box_tool import BoxTool
from affseg.gui.viewer.guides import Guides
from affseg.pipelines.datatypes import View
from affseg.progress import Progress
from affseg.session.jobs import Ended
from affseg.text import counted
from affseg.training.events import LabelsRead

_RECHECK_MILLISECONDS = 700
_FEW_OBJECTS = 5
_HOW_TO_PAINT = "Paint one whole object, press N for a new colour, and paint the next. Five to ten are enough to start."
_IN_A_VOLUME = " In a volume, do so on two or three planes that lie well apart."
_QUESTION = "Is there background between the objects?"
_ADVICE = "Brush background, close to the objects and far from them, until this line goes."


class BackgroundQuestion(QWidget):
    """Asks for background while too little is marked, unless the user has said that there is none."""

    appeared = Signal()

    def __init__(self, brush: Callable[[], object]) -> None:
        super().__init__()
        self.is_dropped = False
        self.text = Label(_QUESTION)
        set_tone(self.text, "warning")
        self.yes = Button("Yes: brush some", "As around nuclei. The network must be shown what it looks like.", brush)
        self.no = Button("No: they fill the image", "As cells in a tissue, with only membranes between.", self.drop)
        fill_column(self, self.text, row(self.yes, self.no))
        self.hide()

    def consider(self, *, lacks_background: bool) -> None:
        was_hidden = self.isHidden()
        self.setVisible(lacks_background and not self.is_dropped)
        if was_hidden and not self.isHidden():
            self.appeared.emit()

    def advise(self) -> None:
        """Replace the question with advice, once the user has chosen the background brush."""
        self.text.set_text(_ADVICE)

    def drop(self) -> None:
        self.is_dropped = True
        self.hide()


class AnnotateSection(Section):
    def __init__(self, context: Context, data: DataSection, guides: Guides) -> None:
        super().__init__()
        self._context, self._data = context, data
        self._tool = BoxTool(context, guides)
        self._checked_edits = 0
        self._selected: Any = None
        #: The Review step starts an annotation too, and then the brush should stay where it is.
        self._was_start_pressed = False
        self.start = Button(
            "Start annotating",
            "Make a layer to paint on that is saved as you go. Chosen labels are copied in; their file is not changed.",
            self._start,
        )
        self.new_object = Button("New object", "Paint one more object, in a new colour. Key: N", self._new_object)
        self.background = Button("Background", "Brush where there is no object. Key: G", self._brush_background)
        self.accept = Button(
            "Accept",
            "Click an outlined object that is right, or drag a box around several, to make them labels. "
            "Key: A. Shift-A accepts all in view.",
            lambda: self._toggle(self.accept, self._accept),
        )
        self.complete_box = Button(
            "Box is complete",
            "Drag a box in which you have painted every object. The rest of it becomes background. Key: C",
            lambda: self._toggle(self.complete_box, self._complete),
        )
        self.complete_plane = Button(
            "Plane is complete",
            "You have painted every object on this plane. The rest of it becomes background.",
            self._complete_plane,
        )
        for button in (self.new_object, self.background, self.accept, self.complete_box):
            button.setCheckable(True)
        self._tools = column(
            row(self.new_object, self.background, self.accept), row(self.complete_box, self.complete_plane)
        )
        self.counts, self.hint = Label(), Label()
        self.question = BackgroundQuestion(self._brush_background)
        # Whoever has trained this project before has been asked.
        self.question.is_dropped = context.session.project.model_path.exists()
        self.findings: list[tuple[Finding, Button]] = []
        self._advice = column()
        self.checks = Collapsible("", "Faults in the labels that would mislead the network.", self._advice)
        self.fill("Annotate", self.counts, self.start, self._tools, self.hint, self.question, self.checks)
        set_tone(self.checks.heading, "warning")
        self.checks.hide()

        for key, action in {
            "N": self.new_object.click,
            "G": self.background.click,
            "A": self.accept.click,
            "C": self.complete_box.click,
            "Shift-A": self._accept_view,
        }.items():
            context.bind_key(context.viewer, key, action)
        self._tool.released.connect(self._tool_released)
        context.listen(context.viewer.layers.selection.events.active, self._watch_selected)
        context.on_close(lambda: self._watch_tool_of(None))
        self._watch_selected()
        session = context.session
        session.checks.labels_job.ended.connect(self._show_check)
        session.training.job.on(LabelsRead, self._show_labels_read)
        session.data.painting_job.on(Progress, lambda event: self.counts.set_text(describe_progress(event)))
        session.data.painting_job.succeeded.connect(self._activate_brush)
        session.review.teach_job.succeeded.connect(self._redraw_labels)
        context.changed.connect(self._update)
        session.settings.changed.connect(self._check)
        data.data_changed.connect(self._check)
        self._recheck = QTimer(self, interval=_RECHECK_MILLISECONDS)
        self._recheck.timeout.connect(self._check_if_edited)
        self._recheck.start()
        self._check()

    def put_brush_down(self) -> None:
        if any(layers.active_role for layers in self._data.painted):
            self._context.put_tools_down()

    def _watch_selected(self, event: Any = None) -> None:
        self._watch_tool_of(self._context.viewer.layers.selection.active)
        self._show_brush()

    def _watch_tool_of(self, layer: Any) -> None:
        if self._selected is not None:
            self._selected.events.mode.disconnect(self._show_brush)
        if layer is not None:
            layer.events.mode.connect(self._show_brush)
        self._selected = layer

    def _show_brush(self, event: Any = None) -> None:
        layers = self._data.paint_layers
        role = layers.active_role if layers else None
        self.new_object.setChecked(role == "annotation")
        self.background.setChecked(role == "background")

    def _new_object(self) -> None:
        if layers := self._data.paint_layers:
            self._tool.release()
            layers.new_object()
        self._show_brush()

    def _brush_background(self) -> None:
        if layers := self._data.paint_layers:
            self._tool.release()
            layers.background()
            self.question.advise()
        self._show_brush()

    def _start(self) -> None:
        with self._context.user_action():
            if reference := self._context.reference:
                self._was_start_pressed = True
                labelled = self._context.session.data.selected
                if labelled and not labelled.sparse:
                    self.question.drop()
                self._context.session.training.start_annotating(reference.image, labelled)

    def _toggle(self, button: Button, action: Callable[[View], None]) -> None:
        """Switch the tool of `button` on or off. The tool calls `action` with each clicked voxel or dragged box."""
        if button.isChecked() and self._context.viewer.dims.ndisplay != 2:
            self._context.message.emit("This works on one plane at a time. Switch to the 2D view.", False)
            button.setChecked(False)
        elif button.isChecked() and (layers := self._data.paint_layers):
            self._tool.take_up(layers.ids if button is self.accept else layers.known, action)
            button.setChecked(True)
        else:
            self._tool.release()
            button.setChecked(False)

    def _tool_released(self) -> None:
        self.accept.setChecked(False)
        self.complete_box.setChecked(False)

    def _accept(self, chosen: View) -> None:
        with self._context.user_action():
            if (layers := self._data.paint_layers) and not layers.accept(chosen):
                self._context.message.emit(
                    "Nothing was accepted: it is painted already, or cut off by the view.", False
                )

    def _accept_view(self) -> None:
        if self._context.view and (layers := self._data.paint_layers):
            self._context.viewer.layers.selection.active = layers.ids
            self._accept(self._context.view)

    def _complete(self, region: View) -> None:
        with self._context.user_action():
            if layers := self._data.paint_layers:
                self._context.viewer.layers.selection.active = layers.known
                layers.mark_complete(region)
                self.question.drop()
        self._tool.release()

    def _complete_plane(self) -> None:
        if view := self._context.view:
            spans = [
                (start, start + 1) if seen == 1 else (0, whole)
                for start, seen, whole in zip(view.box.start, view.box.shape, view.image.shape, strict=True)
            ]
            self._complete(View(view.image, view.sample, Box(*zip(*spans, strict=True))))

    @property
    def _edit_count(self) -> int:
        return sum(painting.edit_count for painting in self._context.session.data.paintings)

    @property
    def _asks_for_background(self) -> bool:
        session = self._context.session
        return bool(session.data.paintings) and "data.objects_fill" not in session.settings.choices

    def _check(self) -> None:
        session = self._context.session
        self._checked_edits = self._edit_count
        if not session.data.training:
            self.counts.set_text("no labels yet" if self._context.reference else "")
            self._list_findings(())
        elif not session.training.is_running:
            session.checks.check_labels()

    def _check_if_edited(self) -> None:
        session = self._context.session
        is_busy = session.training.is_running or session.checks.labels_job.is_running or session.is_closed
        if not is_busy and self._checked_edits != self._edit_count:
            self._check()

    def _show_check(self, event: Ended) -> None:
        if not self._context.session.data.training:
            return
        if event.error:
            is_blank = isinstance(event.exception, NoObjectsError) and self._data.paint_layers
            self.counts.set_text("no objects yet" if is_blank else event.error)
            self._guide(0)
            self._list_findings(())
        elif check := event.result:
            facts = check.facts
            self.counts.set_text(f"{counted(facts.objects, 'object')}, about {facts.diameter:.0f} px wide")
            self._guide(facts.objects, objects_fill=facts.objects_fill)
            is_asked = self._asks_for_background and facts.objects_fill
            self._list_findings(
                tuple(found for found in check.findings if not (is_asked and found.kind == "no background"))
            )

    def _show_labels_read(self, event: LabelsRead) -> None:
        objects = counted(event.objects, "object")
        self.counts.set_text(f"{objects}; yellow: for scoring" if event.held_back else objects)
        self._guide(event.objects, objects_fill=event.objects_fill)
        if self._checked_edits != self._edit_count:
            self._list_findings(())

    def _activate_brush(self) -> None:
        if self._was_start_pressed:
            self._was_start_pressed = False
            self._new_object()
            self._guide(0)

    def _redraw_labels(self) -> None:
        if layers := self._data.paint_layers:
            layers.redraw()

    def _guide(self, objects: int, *, objects_fill: bool = False) -> None:
        """Show the next thing to paint: first the objects, then their background."""
        context = self._context
        is_painting = self._data.paint_layers is not None
        is_volume = context.reference is not None and len(context.reference.image.shape) == 3
        is_starting = is_painting and objects < _FEW_OBJECTS and not context.session.model.is_ready
        hint = _HOW_TO_PAINT + _IN_A_VOLUME if is_volume else _HOW_TO_PAINT
        self.hint.set_text(hint if is_starting else "")
        self.question.consider(lacks_background=self._asks_for_background and objects > 0 and objects_fill)

    def _list_findings(self, findings: tuple[Finding, ...]) -> None:
        if findings == tuple(finding for finding, _ in self.findings):
            return
        for old in [child for child in self._advice.children() if isinstance(child, QWidget)]:
            old.hide()
            old.deleteLater()
        self.findings = [(finding, self._go_button(finding)) for finding in findings]
        for finding, button in self.findings:
            self._advice.layout().addWidget(row(Label(finding.text), button))
        self.checks.retitle(f"⚠ {counted(len(findings), 'thing')} to check in the labels")
        self.checks.setVisible(bool(findings))

    def _go_button(self, finding: Finding) -> Button:
        places = itertools.cycle(finding.places)

        def go() -> None:
            number, sample, voxel = next(places)
            context = self._context
            raw = context.session.data.training[number].raw
            if context.reference and context.reference.image is raw:
                context.reference.go_to(context.viewer, voxel, sample)
                self._zoom_in()
            else:
                context.message.emit(f"This is at {voxel} in {raw.name}, which is not the chosen raw image.", False)

        button = Button("Show", "Go to the place. Press again for the next one.", go)
        button.setFixedWidth(52)
        return button

    def _zoom_in(self) -> None:
        viewer, reference = self._context.viewer, self._context.reference
        if reference:
            close_up = min(viewer.canvas.size) / 150 / reference.layer.scale[-1]
            viewer.scene.camera.zoom = max(viewer.scene.camera.zoom, close_up)

    def _update(self) -> None:
        context = self._context
        is_annotating = self._data.paint_layers is not None
        self.start.setVisible(not is_annotating)
        self._tools.setVisible(is_annotating)
        self._show_brush()
        self.question.yes.block(None if is_annotating else "Press 'Start annotating' first.")
        self.start.block(
            self._data.problem
            or ("Open an image first." if not context.reference else None)
            or ("The layer is being made." if context.session.data.painting_job.is_running else None)
        )
        has_outlines = context.session.preview.segmentation is not None
        self.accept.block(None if has_outlines else "There are no outlines yet. Choose a first guess, or train.")
