"""The object store under a prefix of S3, Google Cloud Storage or Azure Storage, through obstore."""

from __future__ import annotations

import copy
import errno
import io
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.toolkit.object_store.clients import LONG, USUAL, Timeouts, client_for
from wakeline.connectors.toolkit.object_store.clouds import cloud_of

if TYPE_CHECKING:
    import pyarrow as pa

_REFUSALS = re.compile(
    "AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|NoSuchBucket|403 Forbidden|401 Unauthorized|BadScheme"
    "|AuthenticationFailed|AuthorizationFailure|AuthorizationPermissionMismatch|ContainerNotFound"
)
_PROVEN: set[tuple[str | None, str]] = set()  # the endpoints and URIs at which conditional writes have worked


def refusal_code(error: Exception) -> str:
    """Returns the code with which a store refused a request for good, such as `AccessDenied`, or an empty string."""
    codes = _REFUSALS.findall(describe(error))
    return codes[-1] if codes else ""


def describe(error: Exception) -> str:
    """Returns the text of a store's error, without the signature that a request's URL has under Azure's SAS."""
    return re.sub(r"\bsig=[^&\s]+", "sig=***", str(error).split("Debug source:")[0].strip())


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Raises obstore's errors as OSError, and refusals as PermissionError."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(describe(error)) from None
    except (BaseError, ValueError, OSError) as error:
        text, code = describe(error), refusal_code(error)
        if not (code or isinstance(error, PermissionDeniedError | UnauthenticatedError)):
            raise OSError(text) from None
        # The rest of the server's answer repeats the key's id and the signature.
        summary = text.partition("\n")[0].partition("<")[0].rstrip(": ")
        raise PermissionError(summary if summary.endswith(code) else f"{summary}: {code}") from None


class Bucket:
    """Implements `ObjectStore`. Whatever is not given here comes from the service's usual variables."""

    def __init__(self, url: str, timeouts: Timeouts = USUAL, **settings: str) -> None:
        """`url` is `SCHEME://bucket/prefix`, and `settings` are as for `client_for`.

        With `LONG` timeouts, a file of any size is uploaded in one request.
        """
        cloud, (scheme, _, location) = cloud_of(url), url.partition("://")
        assert cloud
        bucket, _, prefix = location.strip("/").partition("/")
        self.uri, self._folder = f"{scheme}://{bucket}/{prefix}".rstrip("/"), prefix and f"{prefix}/"
        self._cloud, self._use_multipart = cloud, False if timeouts == LONG else None
        with _as_os_errors():
            client = client_for(cloud, f"{scheme}://{bucket}", timeouts, settings)
        self._client, self._settings, self.options = client.store, client.settings, client.options

    def below(self, folder: str) -> Bucket:
        part = copy.copy(self)
        part.uri, part._folder = f"{self.uri}/{folder}", f"{self._folder}{folder}/"
        return part

    def _key(self, name: str) -> str:
        return (self._folder + name).rstrip("/")

    def get(self, name: str) -> bytes | None:
        with _as_os_errors(), suppress(FileNotFoundError):
            return bytes(self._client.get(self._key(name)).bytes())
        return None

    def open(self, name: str, size: int | None = None) -> pa.NativeFile:
        import pyarrow as pa  # `wakeline status` uses this module, and starts sooner without Arrow

        if size is not None:
            return pa.PythonFile(_Ranges(self._client, self._key(name), size), "r")
        with _as_os_errors():
            return pa.BufferReader(pa.py_buffer(self._client.get(self._key(name)).bytes()))

    def stream(self, name: str) -> BinaryIO:
        with _as_os_errors():
            return cast(BinaryIO, io.BufferedReader(_Download(obstore.open_reader(self._client, self._key(name)))))

    def put(self, name: str, data: bytes, durable: bool = True) -> None:
        with _as_os_errors():
            self._client.put(self._key(name), data, use_multipart=self._use_multipart)

    def create(self, name: str, data: bytes) -> bool:
        with _as_os_errors(), suppress(AlreadyExistsError):
            self._client.put(self._key(name), data, mode="create", use_multipart=False)
            return True
        return False

    def sync(self, name: str) -> None:
        """Does nothing, because the service answers only once a write is durable."""

    def list(self, folder: str) -> Sequence[str]:
        with _as_os_errors():
            listing = self._client.list_with_delimiter(self._key(folder))
        return sorted(found["path"].rpartition("/")[2] for found in listing["objects"])

    def folders(self, folder: str) -> Sequence[str]:
        with _as_os_errors():
            listing = self._client.list_with_delimiter(self._key(folder))
        return [path.rstrip("/").rpartition("/")[2] for path in listing["common_prefixes"]]

    def sizes(self, is_wanted: Callable[[str], bool]) -> dict[str, int]:
        root = self._key("")
        with _as_os_errors():
            found = (entry for page in self._client.list(root or None) for entry in page)
            sizes = {entry["path"].removeprefix(root).lstrip("/"): entry["size"] for entry in found}
            if root and not any(sizes):
                with suppress(FileNotFoundError):
                    return {"": self._client.head(root)["size"]}
        # Some tools store an empty object for each folder.
        return {name: size for name, size in sizes.items() if size and all(map(is_wanted, name.split("/")))}

    def delete(self, name: str) -> None:
        with _as_os_errors(), suppress(FileNotFoundError):
            self._delete_keys(self._key(name))

    def delete_all(self, names: Sequence[str]) -> None:
        try:
            with _as_os_errors():
                self._delete_keys([self._key(name) for name in names])
        except FileNotFoundError:  # which some services answer, and which ends the batch
            for name in names:
                self.delete(name)

    def delete_tree(self, folder: str, with_empty_parent: bool = False) -> None:
        with _as_os_errors():
            for page in self._client.list(self._key(folder)):
                self._delete_keys([found["path"] for found in page])

    def _delete_keys(self, keys: str | Sequence[str]) -> None:
        """Asks again if the connection was reset, as MinIO does after a refused `create`.

        S3 deletes with POST, which obstore does not repeat then.
        """
        try:
            self._client.delete(keys)
        except BaseError as error:
            if "kind: Interrupted" not in str(error):
                raise
            self._client.delete(keys)

    def remove_if_empty(self, folder: str) -> None:
        """Does nothing, because a bucket has no folders."""

    def require_conditional_writes(self, subject: str = "") -> None:
        """Creates one small object twice and removes it. The store must refuse the second time."""
        if (
            place := (self._settings.get("endpoint") or self._settings.get("base_url"), self.uri)
        ) in _PROVEN:  # a run checks its sink every few seconds
            return
        name = f".wakeline-probe-{secrets.token_hex(8)}"
        try:
            flaw = "ignores" if self.create(name, b"probe") and self.create(name, b"probe") else ""
        except OSError as error:
            if "501 Not Implemented" not in str(error):
                raise
            flaw = "does not implement"
        with suppress(OSError):  # the object does no harm, and the key may lack the right to delete
            self.delete(name)
        if flaw:
            raise SetupError(
                f"The object store at {subject or self.uri} {flaw} {self._cloud.condition}, "
                "so two writers could overwrite each other's commits",
                "Use a store or a version of it that has conditional writes, with no proxy that drops the header.",
            )
        _PROVEN.add(place)

    def transport_warnings(self) -> Sequence[Finding]:
        from wakeline.connectors.toolkit.http.transport import cloud_warnings

        return cloud_warnings(self._cloud, self._settings.get("endpoint") or self._settings.get("base_url"))


class _Ranges(io.RawIOBase):
    """A file of a known size, of which each read is one request for just those bytes."""

    def __init__(self, client: Any, key: str, size: int) -> None:
        self._client, self._key, self._size, self._at = client, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._size if size < 0 else min(self._at + size, self._size)
        with _as_os_errors():
            return bytes(self._client.get_range(self._key, start=start, end=self._at)) if start < self._at else b""


class _Download(io.RawIOBase):
    """Adapts obstore's reader to Python's interface for files."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        try:
            data = bytes(self._file.read(min(len(buffer), max(self._file.size - self._file.tell(), 0))))
        except (BaseError, OSError) as error:  # the errno tells it from the error of a decompressor that reads this
            raise OSError(errno.EIO, describe(error)) from None
        buffer[: len(data)] = data
        return len(data)
