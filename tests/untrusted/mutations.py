"""Seeded changes to stored files. For a long trial, set AFFSEG_MUTATIONS to the number that each test is to make."""

import contextlib
import json
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from affseg.errors import InputError

EXAMPLE = Path(__file__).parents[1] / "release" / "format-1.zip"

_NUMBERS = [0, -1, 1, 2, 3, 9, 255, 10**5, 2**31, 2**62, 10**400, -(10**9), 0.5, 1e-300, 1e300, float("nan")]
_OTHERS = [None, True, "", "x", "..", "../x", "a\0b", "\ud800", [], [[]], [1] * 7, {}, {"x": 1}]


def seeds(usual):
    return range(int(os.environ.get("AFFSEG_MUTATIONS", usual)))


def unpack_example(folder):
    with zipfile.ZipFile(EXAMPLE) as archive:
        archive.extractall(folder)
    return folder


def read_plainly(path):
    """The arrays and the facts of a safetensors file, without the code under test, and without their checksum."""
    with safetensors.safe_open(path, "np") as file:
        facts = json.loads((file.metadata() or {}).get("affseg", "{}"))
    facts.pop("crc32", None)
    return {name: array.copy() for name, array in safetensors.numpy.load(path.read_bytes()).items()}, facts


def write_plainly(path, arrays, facts):
    path.write_bytes(safetensors.numpy.save(arrays, {"affseg": json.dumps(facts)}))


def put(content, place, value):
    """Set the entry of nested JSON at a `place` such as "settings.network.width"."""
    *parents, last = (int(key) if key.isdecimal() else key for key in place.split("."))
    for key in parents:
        content = content[key]
    content[last] = value


def restate(path, changes):
    """Change entries of a JSON file, or of the facts in a safetensors file."""
    arrays, content = read_plainly(path) if path.suffix == ".safetensors" else (None, json.loads(path.read_bytes()))
    for place, value in changes.items():
        put(content, place, value)
    write_plainly(path, arrays, content) if arrays else path.write_text(json.dumps(content))


def mutate_values(content, rng):
    """Change or delete one entry of nested JSON, and say which."""
    place, parent, key = [], None, None
    while isinstance(content, dict | list) and content and (parent is None or rng.random() < 0.9):
        parent, key = content, rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
        place.append(key)
        content = parent[key]
    if parent is None:
        return "nothing"
    if rng.random() < 0.1:
        del parent[key]
        return f"{place} deleted"
    parent[key] = rng.choice(_NUMBERS if isinstance(content, int | float) and rng.random() < 0.8 else _OTHERS)
    return f"{place} = {parent[key]!r:.30}"


def mutate_file(path, rng: random.Random):
    """Mostly in a way that leaves it well formed, since that gets furthest. Says what was done."""
    is_json = path.suffix == ".json" or path.name.startswith(".z")
    if is_json and rng.random() < 0.85:
        done = mutate_values(content := json.loads(path.read_bytes()), rng)
        path.write_text(json.dumps(content))
    elif path.suffix == ".safetensors" and rng.random() < 0.8:
        arrays, facts = read_plainly(path)
        done = mutate_values(facts, rng) if facts and rng.random() < 0.7 else _mutate_arrays(arrays, rng)
        write_plainly(path, arrays, facts)
    else:
        done = mutate_bytes(path, rng)
    return f"{path}: {done}"


def mutate_bytes(path, rng):
    content = bytearray(path.read_bytes())
    # Headers are at the start, and in a zip at the end.
    near = rng.randrange(min(len(content), rng.choice([16, 400, len(content)])) or 1)
    place = max(len(content) - 1 - near, 0) if rng.random() < 0.2 else near
    if (kind := rng.choice(["flipped", "flipped", "cut", "deleted"])) == "deleted" or not content:
        path.unlink()
    elif kind == "cut":
        path.write_bytes(content[:place])
    else:
        content[place] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
    return f"{kind} at {place}"


@contextlib.contextmanager
def opens_or_is_refused(done):
    try:
        yield
    except InputError as error:
        assert str(error).endswith((".", "?")) or ". " in str(error), done  # noqa: PT017
    except Exception as error:
        error.add_note(done)
        raise


def _mutate_arrays(arrays, rng):
    array = arrays[name := rng.choice(sorted(arrays))]
    kind = rng.choice(["deleted", "retyped", "reshaped", "emptied", "changed", "changed"])
    if kind == "deleted":
        del arrays[name]
    elif kind == "retyped":
        arrays[name] = array.astype(rng.choice(["?", "u1", "i8", "u8", "f2", "f8"]))
    elif kind == "changed" and array.size:
        extremes = [np.nan, np.inf, 3e38, -3e38] if array.dtype.kind == "f" else [-1, 0, 2**31 - 1, 2**62]
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(extremes)).astype(array.dtype)
    else:
        arrays[name] = array.reshape(1, -1) if kind == "reshaped" else array.reshape(-1)[:0]
    return f"{name} {kind}"
