"""The ledger of finished blocks, from which an interrupted job resumes, and the lock on its folder.

Neither blocks nor entries wait for the disk, which would stall every thread. Each entry has checksums instead, so the
next run finds what a power cut has lost.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from zlib import crc32

import numpy as np
import safetensors
import safetensors.numpy

from affseg.blockwise.plan import Block
from affseg.blockwise.runner import Runner
from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store import unfinished
from affseg.store.atomic import remove, write_part
from affseg.store.block_image import BlockImage
from affseg.store.limits import check_tensor_file
from affseg.store.locking import locked
from affseg.text import counted

Entry = Mapping[str, np.ndarray]

_SUFFIX = ".block"
#: In an entry, the checksums of the block's files and of the entry's other arrays.
_FILES_CHECKSUM, _ARRAYS_CHECKSUM = "checksum of files", "checksum of arrays"
#: Confirming the input takes at most about this share of the time.
_CONFIRMING_SHARE = 0.03
LOCK = ".lock"


class Ledger:
    """For each finished block a few arrays, in one file of `folder`; or in memory if there is none."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.absolute()
        self._entries: dict[int, Entry] = {}
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)

    def finished(self) -> set[int]:
        if self._folder is None:
            return set(self._entries)
        return {int(file.stem) for file in self._folder.glob(f"[0-9]*{_SUFFIX}")}

    def enter(self, number: int, entry: Entry) -> None:
        if path := self._path(number):
            write_part(path, pack_arrays({**entry, _ARRAYS_CHECKSUM: np.array([_checksum(entry)])}))
        else:
            self._entries[number] = entry

    def read(self, number: int, *names: str) -> Entry:
        """Read the named arrays of a block's entry, as far as it has them. A skipped block has none."""
        if path := self._path(number):
            return read_arrays(path, names) if path.exists() else {}
        return {name: array for name, array in self._entries.get(number, {}).items() if name in names}

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._entries.pop(number, None)
            if path := self._path(number):
                path.unlink(missing_ok=True)

    def forget_damaged(
        self, blocks: Sequence[Block], images: Sequence[BlockImage], runner: Runner, monitor: Monitor
    ) -> None:
        """Forget the blocks whose entry, or whose part of the `images`, fails its checksum, so that they are redone."""
        finished = self.finished()
        if not (entered := [block for block in blocks if block.number in finished]):
            return
        verify = functools.partial(self.is_whole, images=images)
        with contextlib.closing(runner.map(verify, entered, monitor, "Checking blocks")) as checks:
            damaged = [block.number for block, is_whole in checks if not is_whole]
        self.forget(damaged)
        if damaged:
            subject = counted(len(damaged), "block was", "blocks were")
            monitor.notice(f"{subject} damaged, as by a power cut, and will be done again.")

    def is_whole(self, block: Block, images: Sequence[BlockImage]) -> bool:
        self.check_visible()
        if (path := self._path(block.number)) is None:
            return True
        try:
            entry = safetensors.numpy.load(path.read_bytes())
            of_arrays, of_files = entry.pop(_ARRAYS_CHECKSUM)[0], entry.get(_FILES_CHECKSUM, [0])[0]
        except (safetensors.SafetensorError, KeyError):
            return False
        found = sum(image.checksum(block.sample, block.box) for image in images)
        return bool(of_arrays == _checksum(entry) and of_files == found)

    def check_visible(self) -> None:
        if self._folder and not self._folder.is_dir():
            raise InputError(f"A worker cannot see {self._folder}. Write to a disk that all workers have at one path.")

    def complete(
        self,
        task: Callable[[Block], Entry],
        blocks: Sequence[Block],
        runner: Runner,
        monitor: Monitor,
        title: str,
        then: Callable[[Block], None] = lambda block: None,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `task` on each block without an entry, and enter the result. `then` is called for every finished block.

        `confirm` raises if the input has gone or changed. The entries since it last passed are then taken back.
        """
        finished = self.finished()
        for block in blocks:
            if block.number in finished:
                monitor.check()
                then(block)
        left = _spread_first([block for block in blocks if block.number not in finished], runner.width)
        work = runner.map(functools.partial(self._run, task), left, monitor, title, done=len(blocks) - len(left))
        with contextlib.closing(_InputCheck(self, finished, confirm)) as input_check, contextlib.closing(work):
            for block, _ in work:
                input_check.add(block.number)
                then(block)

    def _run(self, task: Callable[[Block], Entry], block: Block) -> None:
        """The worker writes the entry itself, so that a block counts even if the client has died."""
        self.check_visible()
        self.enter(block.number, task(block))

    def _path(self, number: int) -> Path | None:
        return self._folder and self._folder / f"{number}{_SUFFIX}"


class _InputCheck:
    """Drops the entries after which the input was not confirmed, since zarr reads chunks that have gone as zeros."""

    def __init__(self, ledger: Ledger, confirmed: set[int], confirm: Callable[[], None]) -> None:
        self._ledger, self._confirmed, self._confirm = ledger, set(confirmed), confirm
        self._waiting: list[int] = []
        self._due, self._has_failed = time.monotonic(), False

    def add(self, number: int) -> None:
        self._waiting.append(number)
        if time.monotonic() >= self._due:
            self._check()

    def close(self) -> None:
        """Call this once no more entries are being made, however the work has ended."""
        try:
            if not self._has_failed:
                self._check()
        finally:
            if self._has_failed:
                self._ledger.forget(self._ledger.finished() - self._confirmed)

    def _check(self) -> None:
        began = time.monotonic()
        self._has_failed = True
        self._confirm()
        self._confirmed.update(self._waiting)
        self._waiting.clear()
        self._has_failed = False
        self._due = began + (time.monotonic() - began) / _CONFIRMING_SHARE


def checksum_entry(checksum: int) -> Entry:
    """The part of an entry for a task that writes to images: the sum of the checksums from their `write`."""
    return {_FILES_CHECKSUM: np.array([checksum], np.int64)}


def has_entries(folder: Path) -> bool:
    """Whether any ledger below `folder` has an entry."""
    return any(folder.rglob(f"*{_SUFFIX}"))


def _spread_first(blocks: list[Block], count: int) -> list[Block]:
    """The first blocks are timed, so `count` of them come from all over the image and not from one empty corner."""
    stride = max(len(blocks) // count, 1)
    return blocks[stride // 2 :: stride] + [block for n, block in enumerate(blocks) if n % stride != stride // 2]


def _checksum(entry: Entry) -> int:
    return sum(crc32(array.tobytes(), crc32(name.encode())) for name, array in entry.items())


def pack_arrays(arrays: Entry) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    check_tensor_file(path, "Delete it, and start the job again.")
    try:
        with safetensors.safe_open(path, "np") as file:
            return {name: file.get_tensor(name) for name in set(names).intersection(file.keys())}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and start the job again.") from error


@contextlib.contextmanager
def locked_job(folder: Path, job: str, name: str, *, overwrite: bool = False) -> Iterator[bool]:
    """Lock `folder` for the job with that key, and mark it as unfinished. Yields whether the job can be resumed.

    The mark stays unless the caller takes it off. `name` is what the user calls the result.
    """
    with locked(folder / LOCK, lambda holder: f"{name} is being made by {holder}. Wait for it, or stop it."):
        earlier = unfinished.marked_job(folder)
        was_empty = {part.name for part in folder.iterdir()} == {LOCK}
        if earlier not in (None, job) and not overwrite:
            raise InputError(
                f"{name} was begun with another model, input or settings, and is unfinished. Give the same ones to "
                f"finish it, or start afresh (--overwrite, or delete {folder})."
            )
        if earlier != job:
            unfinished.mark(folder, job)
        try:
            yield earlier == job
        except BaseException:
            if was_empty and not has_entries(folder):
                discard(folder)
            raise


def discard(folder: Path) -> None:
    """Empty a locked folder. If the lock created the folder, releasing it removes the folder too."""
    unfinished.unmark(folder)
    for part in list(folder.iterdir()):
        if part.name != LOCK:
            remove(part)
