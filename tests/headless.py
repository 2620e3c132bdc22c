"""Driving a session without a window."""

import time

from affseg.annotation.pair import Pair
from affseg.pipelines.pictures import ProjectPicture
from affseg.session.jobs import Ended
from affseg.session.session import Session


class EventLog:
    """All that the jobs of a queue deliver from now on."""

    def __init__(self, jobs):
        self.entries = []
        jobs.delivered.connect(self._note)

    @property
    def errors(self):
        return [event.error for event in self.of(Ended) if event.error]

    def of(self, kind, job=None):
        """The events and the results of one type, of one job or of all."""
        events = [event for source, event in self.entries if job in (None, source)]
        results = [event.result for event in events if isinstance(event, Ended)]
        return [item for item in events + results if isinstance(item, kind)]

    def _note(self, job, event):
        self.entries.append((job, event))


class HeadlessUser:
    """Has a session on the CPU. As a context manager, it closes that at the end."""

    def __init__(self, folder):
        self.session = Session(folder)
        self.session.settings.set_device("cpu")
        self.objects, self.classes = self.session.objects, self.session.object_classes
        self.gestures = self.session.gestures
        self.gestures.set_starts_training(False)
        self.log = EventLog(self.session.jobs)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.session.close()

    def wait(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.log.entries[-10:]
            self.session.poll()
            time.sleep(0.002)

    def settle(self, condition=lambda: True):
        """Also wait for the corrections and the classes of objects."""
        self.wait(lambda: condition() and not (self.objects.is_busy or self.classes.is_busy))

    def show(self, image, labels=None, *, name="image", sparse=False):
        """Add a picture to the project, and look at it."""
        picture = ProjectPicture.of(name, image, labels and Pair(image, labels, sparse=sparse))
        self.session.data.add([picture])
        self.session.data.show(picture)
        return picture

    def segment(self):
        """Segment the current picture, and return its corrected objects."""
        self.wait(lambda: self.session.model.can_segment)
        self.session.results.segment(self.session.data.image)
        self.settle(lambda: not self.session.results.is_replacing)
        return self.objects.result

    def start_painting(self):
        """Give the current picture labels of its own."""
        self.gestures.start_labelling()
        return self.finish(self.objects.job)

    def edit_result(self, make_edit):
        self.gestures.do("edit", make_edit=lambda corrected, _: make_edit(corrected))

    def finish(self, job):
        """Wait for a job, and return the sentence that it failed with, if it did."""
        heard = len(self.log.of(Ended, job)) - (not job.is_running)
        self.wait(lambda: not job.is_running)
        return next(filter(None, (event.error for event in self.log.of(Ended, job)[heard:])), None)
