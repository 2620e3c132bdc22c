"""Read-only zarr over HTTP and S3, from servers that the user trusts."""

import contextlib
import hashlib
import http.client
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

import numpy as np
from zarr.storage import ObjectStore

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store import limits, recent
from affseg.store.atomic import write_bytes
from affseg.store.formats.read_errors import reason, require
from affseg.store.formats.tree import Key, Node
from affseg.store.formats.zarr_codecs import ChecksChunks
from affseg.store.formats.zarr_tree import ZarrTree
from affseg.store.lazy import LazyArray
from affseg.store.paths import is_url, stem_of

RETRIES = 6
#: Each further wait is about twice as long.
FIRST_WAIT = timedelta(seconds=0.2)
_TIMEOUT = timedelta(seconds=60)
_REGION_TIMEOUT_SECONDS = 5
_AMAZON = "https://s3.amazonaws.com"


def remote_tree(url: str) -> tuple["RemoteTree", Key]:
    """The server or bucket of an address, and the key that the address names in it.

    The user has named the address, and so trusts its server. One that comes from a file passes `check_trusted` first.
    """
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"{url} is not an address ({error}). Check it.") from None
    key = tuple(unquote(name) for name in parts.path.split("/") if name)
    is_other_format = any(stem_of(name) != name and not name.lower().endswith((".zarr", ".ome")) for name in key)
    if parts.scheme not in ("http", "https", "s3") or parts.query or "@" in parts.netloc or is_other_format:
        raise InputError(
            "Only a zarr folder at a plain http://, https:// or s3:// address can be read over the network, "
            "without a password or a ? in the address. Download the data, and open it from the disk."
        )
    # A data directory that cannot be written to must not stop the reading.
    with contextlib.suppress(OSError):
        if not _trust_marker(url).is_file():
            write_bytes(_trust_marker(url), f"{parts.scheme}://{parts.netloc}".encode(errors="replace"))
    return RemoteTree(parts.scheme, parts.netloc), key


class RemoteTree(ZarrTree):
    def __init__(self, scheme: str, host: str) -> None:
        super().__init__()
        self._origin, self._is_s3 = f"{scheme}://{host}", scheme == "s3"
        self._errors = require("obstore.exceptions", "from a server")
        self._was_denied = False
        self._files: dict[Key, bytes | None] = {}
        with self.requesting(()):
            self._store = _connect(scheme, host)

    def path(self, key: Key) -> str:
        return "/".join([self._origin, *(quote(name) for name in key)])

    def children(self, key: Key) -> list[str]:
        if self._is_s3:
            with self.requesting(key), contextlib.suppress(self._errors.PermissionDeniedError):
                found = self._store.list_with_delimiter("/".join(key))["common_prefixes"]
                return [prefix.rpartition("/")[2] for prefix in found]
        return self._named_children(key)

    def array(self, key: Key) -> Any:
        return _RemoteArray(super().array(key), self, key)

    def explain_absence(self, key: Key) -> InputError:
        if self._was_denied:
            return InputError(
                f"The server denies access to {self.path(key)}, or has no zarr there. Check the address; "
                "for a private S3 bucket, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return InputError(f"No zarr image was found at {self.path(key)}. Check the address, and name the array in it.")

    @contextlib.contextmanager
    def requesting(self, key: Key) -> Iterator[None]:
        try:
            yield
        except self._errors.BaseError as error:
            suspects = "the address, AWS_REGION" if self._is_s3 else "the address"
            raise InputError(
                f"The server of {self.path(key)} does not answer, or refuses, even after {RETRIES} retries "
                f"({reason(error)}). Check {suspects} and the connection."
            ) from error

    def _named_children(self, key: Key) -> list[str]:
        """The children that consolidated and OME metadata name, since a web server lists no folders."""
        paths: list[str] = []
        for depth in range(len(key) + 1):
            prefix = "".join(f"{name}/" for name in key[depth:])
            paths += [path.removeprefix(prefix) for path in self._paths_below(key[:depth]) if path.startswith(prefix)]
        return list({path.partition("/")[0] for path in paths})

    def _paths_below(self, key: Key) -> list[str]:
        group = self.document((*key, "zarr.json")) or {}
        consolidated = group.get("consolidated_metadata") or self.document((*key, ".zmetadata")) or {}
        attributes = group.get("attributes") or self.document((*key, ".zattrs")) or {}
        ome = attributes.get("ome", attributes)
        parts = [*ome.get("plate", {}).get("wells", ()), *ome.get("well", {}).get("images", ())]
        paths = [*consolidated.get("metadata", ()), *ome.get("labels", ()), *(part["path"] for part in parts)]
        while "bioformats2raw.layout" in ome and len(paths) < limits.MAX_ENTRIES:
            series = next(str(n) for n in range(len(paths) + 1) if str(n) not in paths)
            if not any(self._read_file((*key, series, name)) for name in ("zarr.json", ".zattrs")):
                break
            paths.append(series)
        return paths

    def _other_node(self, key: Key) -> Node | None:
        return Node() if self.children(key) or self._read_file((*key, ".zgroup")) else None

    def _read_file(self, key: Key) -> bytes | None:
        if key not in self._files:
            self._files[key] = self._fetch(key)
        return self._files[key]

    def _fetch(self, key: Key) -> bytes | None:
        with self.requesting(key[:-1]):
            try:
                content = b""
                for piece in self._store.get("/".join(key)):
                    content += piece
                    if len(content) > limits.MAX_METADATA_BYTES:
                        break
            except FileNotFoundError:
                return None
            except (self._errors.PermissionDeniedError, self._errors.UnauthenticatedError):
                # This is also how a bucket that may not be listed says that a file is not there.
                self._was_denied = True
                return None
        # Some servers answer every address with a web page.
        return None if content.lstrip().startswith(b"<") else content

    def _store_of(self, key: Key) -> tuple[Any, Key]:
        return _Store(self._store, read_only=True), key


class _Store(ChecksChunks, ObjectStore):
    pass


class _RemoteArray(LazyArray):
    """A zarr array on a server. A chunk that the server lacks is empty; any other failure is an error."""

    def __init__(self, array: Any, tree: RemoteTree, key: Key) -> None:
        super().__init__(array.shape, array.dtype, array.chunks)
        self._array, self._tree, self._key = array, tree, key

    def read_box(self, box: Box) -> np.ndarray:
        with self._tree.requesting(self._key):
            return self._array[box.slices]


def _connect(scheme: str, host: str) -> Any:
    stores = require("obstore.store", "from a server")
    backoff = {"init_backoff": FIRST_WAIT, "max_backoff": 25 * FIRST_WAIT, "base": 2}
    options = {
        "retry_config": {"max_retries": RETRIES, "backoff": backoff, "retry_timeout": _TIMEOUT},
        "client_options": {"allow_http": True, "timeout": _TIMEOUT},
    }
    if scheme != "s3":
        return stores.HTTPStore.from_url(f"{scheme}://{host}", **options)
    # Without a key, public buckets are read unsigned, and no service is asked for credentials.
    has_key = all(map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")))
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or _region_of(host, endpoint or _AMAZON)
    place = {key: value for key, value in {"endpoint": endpoint, "region": region}.items() if value}
    return stores.S3Store(host, skip_signature=not has_key, **place, **options)


def _region_of(bucket: str, endpoint: str) -> str | None:
    """A bucket's region, which S3 names even in a refusal or a redirection. obstore does not read that header."""
    # Unlike `urlopen`, this follows no redirection, and raises no error for a status.
    opener = OpenerDirector()
    for handler in (ProxyHandler(), HTTPHandler(), HTTPSHandler(), UnknownHandler()):
        opener.add_handler(handler)
    try:
        request = Request(f"{endpoint.rstrip('/')}/{quote(bucket)}", method="HEAD")
        with opener.open(request, timeout=_REGION_TIMEOUT_SECONDS) as answer:
            region = answer.headers.get("x-amz-bucket-region", "")
    except (OSError, ValueError, http.client.HTTPException):
        return None  # The first read says what is wrong.
    # It becomes part of a host's name.
    return region if re.fullmatch(r"[a-z0-9-]+", region) else None


def check_trusted(path: Path | str | None) -> None:
    """Refuse a `path` from a project if it is on a server that the user has never named on this computer.

    Otherwise whoever made the project could choose whom this computer contacts.
    """
    if isinstance(path, str) and is_url(path) and not _trust_marker(path).is_file():
        raise InputError(
            f"The project reads an image from {path}, and you have not used that server on this computer. If you "
            "trust it, open that address once, in the panel or with 'affseg inspect', and then the project again."
        )


def _trust_marker(url: str) -> Path:
    """The file that marks a server as trusted. With one for each, processes that work at once need no lock."""
    origin = "/".join(url.split("/")[:3])
    digest = hashlib.sha256(origin.encode(errors="surrogatepass")).hexdigest()
    return recent.data_directory() / "servers" / f"{digest[:32]}.txt"
