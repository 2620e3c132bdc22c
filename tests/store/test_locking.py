import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
import time

import pytest
from faults.disk import intercepted

from affseg.errors import InputError
from affseg.store import locking
from affseg.store.locking import holder_of, locked

HOLD = """
import pathlib, sys
from affseg.store.locking import locked
with locked(pathlib.Path(sys.argv[1]), str):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(locking, "_PAUSE_SECONDS", 0.001)


def refusal(holder):
    return f"Taken by {holder}."


def leave_note(path, *, age, host="node7"):
    path.write_text(json.dumps({"host": host, "process": 123, "time": time.time() - age, "has_system_lock": True}))


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    path = tmp_path / ".lock"
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match=r"Taken by process \d+ on"), locked(path, refusal):
            pass
        assert holder_of(path)
        other.kill()
    assert path.exists()
    assert holder_of(path) is None
    with locked(path, refusal):
        assert holder_of(path).startswith(f"process {os.getpid()} on")


def test_nothing_is_left_of_a_lock_nor_of_the_folders_made_for_it(tmp_path):
    with locked(tmp_path / "new" / "project" / ".lock", refusal):
        pass
    assert not list(tmp_path.iterdir())


def test_threads_that_race_for_it_never_hold_it_together(tmp_path):
    inside, seen = [], []

    def race():
        for _ in range(30):
            try:
                with locked(tmp_path / ".lock", refusal):
                    inside.append(1)
                    time.sleep(0.001)
                    seen.append(len(inside))
                    inside.pop()
            except InputError:
                holder_of(tmp_path / ".lock")

    threads = [threading.Thread(target=race) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(seen) == {1}


def test_another_computer_is_believed_while_its_note_is_recent(tmp_path):
    leave_note(path := tmp_path / ".lock", age=10)
    with pytest.raises(InputError, match="process 123 on node7"), locked(path, refusal):
        pass
    leave_note(path, age=locking._STALE_SECONDS + 1)
    assert holder_of(path) is None
    with locked(path, refusal):
        assert "node7" not in holder_of(path)


@pytest.mark.parametrize("age", [10, 100])
def test_the_file_of_another_user_is_believed_only_while_it_is_recent(tmp_path, age):
    def forbid(kind, paths, act):
        if kind == "write" and path.exists():
            raise PermissionError(errno.EACCES, "Permission denied")
        return act()

    leave_note(path := tmp_path / ".lock", age=age)
    refused = pytest.raises(InputError, match="node7") if age == 10 else contextlib.nullcontext()
    with intercepted(tmp_path, forbid), refused, locked(path, refusal):
        assert str(os.getpid()) in holder_of(path)


def test_without_system_locks_the_note_is_kept_recent_and_keeps_others_out(tmp_path, monkeypatch):
    def unsupported(file):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(locking, "_lock", unsupported)
    monkeypatch.setattr(locking, "_BEAT_SECONDS", 0.01)
    with locked(path := tmp_path / ".lock", refusal):
        first = path.read_bytes()
        while path.read_bytes() == first:
            time.sleep(0.01)
        with pytest.raises(InputError), locked(path, refusal):
            pass
    assert holder_of(path) is None


@pytest.mark.parametrize(
    "content", [b"\xff\xfe", b"[]", b'{"host": 1, "process": 1, "time": "x", "has_system_lock": 1}']
)
def test_a_damaged_note_holds_nothing(tmp_path, content):
    (path := tmp_path / ".lock").write_bytes(content)
    assert holder_of(path) is None
