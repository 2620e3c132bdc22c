"""Asking the user about the likeliest errors, one at a time, and turning each answer into a correction."""

from dataclasses import dataclass

from psygnal import Signal

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.gestures import Labeller
from affseg.analysis.reviewing.foreground_stats import measure_foreground
from affseg.analysis.reviewing.proposals import Proposal
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.session.gestures import GestureController, Step
from affseg.session.jobs import Ended, Job, JobQueue, Policy, Work
from affseg.session.objects import ObjectController
from affseg.session.results import ResultController


@dataclass(frozen=True)
class Question:
    """The best proposal of `queue`, or None if none is left."""

    queue: ReviewQueue
    proposal: Proposal | None


class QuestionController:
    """Nothing is ranked until it is wanted; from then on, after every edit."""

    ranked = Signal()
    asked = Signal(Question)

    def __init__(
        self, jobs: JobQueue, results: ResultController, objects: ObjectController, gestures: GestureController
    ) -> None:
        self._objects = objects
        self._gestures = gestures
        self._follows_edits = False
        self._skipped: frozenset[str] = frozenset()
        #: The latest ranking, which for a moment after an edit is that of the objects before it.
        self.queue: ReviewQueue | None = None
        #: The question that is waiting for an answer.
        self.question: Question | None = None
        self.is_finding_next = False
        self.job: Job[ReviewQueue | Question] = Job(jobs, "rank", self._take_ranking, policy=Policy.COALESCE)
        self.job.ended.connect(self._end_ranking)
        results.replaced.connect(self._forget)
        objects.result_changed.connect(self._drop_question)
        gestures.stepped.connect(self._ask_again_if_undone)
        objects.job.ended.connect(self._rank_if_due)

    def rank(self) -> None:
        """Keep a `queue` for this result."""
        self._follows_edits = True
        self._rank_if_due()

    def next(self) -> None:
        """Ask the next question. Those that are left unanswered come up again after all the others."""
        if question := self.question:
            self._skipped = self._skipped | {question.proposal.key} if question.proposal else frozenset()
        self.question = None
        self.is_finding_next = True
        self.rank()

    def answer(self, *, yes: bool) -> None:
        if not (self.question and self.question.proposal):
            return
        queue, proposal = self.question.queue, self.question.proposal

        if self._objects.result is not queue.corrected or self._objects.is_busy:
            raise InputError("The objects have changed since that was asked. Look again before you answer.")

        def fix(labeller: Labeller, *_: object) -> None:
            labeller.carry_out(queue.corrected, queue.edit_for(proposal))

        self.question = None
        name = proposal.fix.value if yes else "answer no"
        self._gestures.do(name, fix if yes else None, lambda *_: edits.answer(proposal.key))
        self.next()

    def put_aside(self) -> None:
        self.question = None
        self.is_finding_next = False

    def _rank_if_due(self) -> None:
        self.job.schedule(self._prepare_ranking)

    def _prepare_ranking(self) -> Work[ReviewQueue | Question] | None:
        corrected, before = self._objects.result, self.queue
        is_finding_next, skipped = self.is_finding_next, self._skipped
        if not (corrected and self._follows_edits) or self._objects.is_busy:
            return None
        if before is not None and before.corrected is corrected and not is_finding_next:
            return None

        def work(monitor: Monitor) -> ReviewQueue | Question:
            if before is None:
                queue = ReviewQueue(corrected, measure_foreground(corrected.segmentation, monitor))
            else:
                queue = before.updated_for(corrected)
            return Question(queue, queue.best(skipped)) if is_finding_next else queue

        return work

    def _take_ranking(self, ranking: ReviewQueue | Question) -> None:
        self.queue = ranking.queue if isinstance(ranking, Question) else ranking
        self.ranked.emit()
        if isinstance(ranking, Question) and self.is_finding_next and self.queue.corrected is self._objects.result:
            self.question = ranking
            self.is_finding_next = False
            self.asked.emit(ranking)

    def _end_ranking(self, event: Ended) -> None:
        if event.exception:
            self._follows_edits = self.is_finding_next = False

    def _drop_question(self) -> None:
        self.question = None

    def _ask_again_if_undone(self, step: Step) -> None:
        if self._follows_edits and step is self._gestures.to_redo and step.edit and step.edit.answers:
            self.is_finding_next = True

    def _forget(self) -> None:
        self.job.discard()
        self.queue = None
        self._skipped = frozenset()
        self._follows_edits = False
        self.put_aside()
