"""Answering "where should I label next?" from the review queue, in the background."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from affseg.analysis.reviewing.advice import places_to_label
from affseg.geometry import Box
from affseg.progress import Event, Monitor
from affseg.session.events import Segmented
from affseg.session.review_questions import Questions, Ranked

if TYPE_CHECKING:
    from affseg.session.session import Session

_ADVISING = "advice"


@dataclass(frozen=True)
class Advised(Event):
    """A sample and a box of the image, or None if no place is left."""

    place: tuple[int, Box] | None


class LabelAdvice:
    """For the workbench's own thread. No place is advised twice before all the others have been."""

    def __init__(self, session: Session, questions: Questions) -> None:
        self._session, self._questions = session, questions
        self._given: frozenset[tuple[int, Box]] = frozenset()
        self._is_wanted = False
        session.listen(self._follow)

    def ask(self) -> None:
        self._questions.rank()
        queue, given = self._questions.queue, self._given
        self._is_wanted = queue is None
        if queue is None:
            return
        image = queue.corrected.segmentation.image
        labelled = next((pair for pair in self._session.data.training if pair.raw.is_same_image(image)), None)

        def work(monitor: Monitor) -> None:
            places = places_to_label(queue, labelled, monitor)
            monitor.report(Advised(next((place for place in places if place not in given), None)))

        self._session.jobs.start(_ADVISING, work)

    def _follow(self, kind: str, event: Event) -> None:
        match event:
            case Segmented() if kind != "table":
                self._session.jobs.cancel(_ADVISING)
                self._given, self._is_wanted = frozenset(), False
            case Ranked() if self._is_wanted:
                self.ask()
            case Advised(place):
                self._given = self._given | {place} if place else frozenset()
