"""Asking the user about the likeliest errors, one at a time, and turning each answer into a correction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.reviewing.foreground_stats import measure_foreground
from affseg.analysis.reviewing.proposals import Proposal
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.errors import InputError
from affseg.progress import Event, Monitor
from affseg.session.events import Segmented
from affseg.session.jobs import Ended
from affseg.session.review import Edited, Review

if TYPE_CHECKING:
    from affseg.session.session import Session

RANKING = "ranking"


@dataclass(frozen=True)
class Ranked(Event):
    queue: ReviewQueue


@dataclass(frozen=True)
class Asked(Event):
    """The best proposal of `queue`, or None if none is left."""

    queue: ReviewQueue
    proposal: Proposal | None


class Questions:
    """For the workbench's own thread. Nothing is ranked until it is wanted; from then on, after every edit."""

    def __init__(self, session: Session, review: Review) -> None:
        self._session, self._review = session, review
        #: The latest ranking, which for a moment after an edit is that of the objects before it.
        self.queue: ReviewQueue | None = None
        #: The question that is waiting for an answer.
        self.asked: Asked | None = None
        self.is_looking = False
        self._keeps_up = False
        self._skipped: frozenset[str] = frozenset()
        session.listen(self._follow)

    def rank(self) -> None:
        """Have a `queue` for this result."""
        self._keeps_up = True
        self._start_what_is_due()

    def next(self) -> None:
        """Ask the next question. Those that are left unanswered come up again after all the others."""
        if asked := self.asked:
            self._skipped = self._skipped | {asked.proposal.key} if asked.proposal else frozenset()
        self.asked, self.is_looking = None, True
        self.rank()

    def answer(self, *, yes: bool) -> None:
        if not ((asked := self.asked) and (proposal := asked.proposal)):
            return

        def gesture(now: Corrected, monitor: Monitor) -> Edit:
            if now is not asked.queue.corrected:
                raise InputError("The objects have changed since that was asked. Look again before you answer.")
            return asked.queue.edit_for(proposal) if yes else edits.as_answer(None, proposal.key)

        self.asked = None
        self._review.do(gesture)
        self.next()

    def put_aside(self) -> None:
        self.asked, self.is_looking = None, False

    def _start_what_is_due(self) -> None:
        now, before, is_looking, skipped = self._review.current, self.queue, self.is_looking, self._skipped
        is_busy = self._review.is_busy or self._session.jobs.is_running(RANKING) or self._session.is_closed
        if (
            not (now and self._keeps_up)
            or is_busy
            or (before is not None and before.corrected is now and not is_looking)
        ):
            return

        def work(monitor: Monitor) -> None:
            queue = (
                ReviewQueue(now, measure_foreground(now.segmentation, monitor))
                if before is None
                else before.updated_for(now)
            )
            monitor.report(Ranked(queue))
            if is_looking:
                monitor.report(Asked(queue, queue.best(skipped)))

        self._session.jobs.start(RANKING, work)

    def _follow(self, kind: str, event: Event) -> None:
        now = self._review.current
        match event:
            case Segmented() if kind != "table":
                self._session.jobs.cancel(RANKING)
                self.queue, self._skipped, self._keeps_up = None, frozenset(), False
                self.put_aside()
            case Ranked(queue) if now and queue.corrected.segmentation.fragments is now.segmentation.fragments:
                self.queue = queue
            case Asked(queue) if self.is_looking and queue.corrected is now:
                self.asked, self.is_looking = event, False
            case Edited(to_redo=undone, edit=edit):
                self.asked = None
                # An answer that is taken back is asked for again.
                self.is_looking |= bool(self._keeps_up and edit and edit is undone and edit.answers)
            case Ended() if kind == RANKING and event != Ended():
                self._keeps_up = self.is_looking = False
            case Ended():
                self._start_what_is_due()
