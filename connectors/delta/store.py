"""The files of a lake, in a folder or on S3, by their path below its root."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from deltalake.exceptions import DeltaError
from obstore.exceptions import BaseError
from obstore.store import S3Store

from wakeline.connectors.address import Address
from wakeline.connectors.errors import SetupError, TransientError
from wakeline.connectors.files import disk
from wakeline.connectors.findings import Finding

_S3_PARAMETERS = ("endpoint", "region", "allow_http")
_REFUSED = re.compile("AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|NoSuchBucket|403 Forbidden|BadScheme")


class Store(Protocol):
    uri: str  # the root, for deltalake
    options: dict[str, str]

    def check(self) -> list[Finding]: ...

    def open(self, path: str) -> pa.NativeFile:
        """Raises FileNotFoundError if there is no such file."""

    def put(self, path: str, data: bytes) -> None:
        """Whole or not at all, and durable."""

    def sync(self, path: str) -> None:
        """Makes a file that deltalake wrote durable."""

    def list(self, folder: str) -> list[str]:
        """The names of the files directly in it."""

    def delete(self, path: str) -> None: ...

    def delete_tree(self, folder: str) -> None: ...


def make_store(address: Address) -> Store:
    known = _S3_PARAMETERS if address.scheme == "delta+s3" else ()
    if unknown := sorted(set(address.parameters) - set(known)):
        remedy = f"It takes {', '.join(known)}; keys come from the AWS_ variables." if known else "Remove it."
        raise SetupError(f"A {address.scheme}:// URL has no parameter {unknown[0]}", remedy)
    if address.user or address.password or address.port:
        raise SetupError("A delta+s3:// URL takes no login or port", "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if not address.location or re.search(r"\\|%[0-9A-Fa-f]{2}", address.location):
        remedy = "Write delta://PATH or delta+s3://bucket/prefix, with no backslash or percent sign in the path."
        raise SetupError(f"{address} is not a place where Delta tables can be", remedy)
    return Bucket(address) if known else Folder(Path(address.location).absolute())


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turns the failures of storage into Wakeline's errors."""
    try:
        yield
    except (OSError, BaseError, DeltaError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:
            raise disk.explain(error, subject) from None
        text = str(error).split("Debug source:")[0]
        if codes := _REFUSED.findall(text):  # the rest of the server's answer repeats the key's id and the signature
            remedy = "Check the bucket, the endpoint and the AWS_ variables, and that the key may list, read and write."
            raise SetupError(f"S3 refused the use of {subject}: {codes[-1]}", remedy) from None
        cause = f"Cannot use {subject}: {' '.join(text.split())[:400]}"
        raise TransientError(cause, "Check that the storage can be reached and has room.") from None


class Folder:
    def __init__(self, root: Path) -> None:
        self.uri, self._root = str(root), root
        self.options: dict[str, str] = {}

    def check(self) -> list[Finding]:
        return disk.check_folder(self._root)

    def open(self, path: str) -> pa.NativeFile:
        return pa.OSFile(str(self._root / path))

    def put(self, path: str, data: bytes) -> None:
        target = self._root / path
        disk.make_folder(target.parent)
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        disk.write(partial, [data])
        partial.rename(target)
        disk.sync(target.parent)

    def sync(self, path: str) -> None:
        for part in (Path(path), *Path(path).parents):
            disk.sync(self._root / part)

    def list(self, folder: str) -> list[str]:
        return [name for name in disk.names(self._root / folder) if not name.startswith(".")]

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def delete_tree(self, folder: str) -> None:
        for parent, _, files in os.walk(self._root / folder, topdown=False):
            for name in files:
                Path(parent, name).unlink()
            os.rmdir(parent)
        with suppress(OSError):  # another pipeline uses it
            (self._root / folder).parent.rmdir()


class Bucket:
    def __init__(self, address: Address) -> None:
        bucket, _, prefix = address.location.strip("/").partition("/")
        self.uri = f"s3://{bucket}/{prefix}".rstrip("/")
        allow_http = address.parameters.get("allow_http", os.environ.get("AWS_ALLOW_HTTP", "false"))
        client: Any = {"allow_http": allow_http, "connect_timeout": "10s", "timeout": "120s"}
        place: Any = {name: value for name, value in address.parameters.items() if name != "allow_http"}
        self.options = {**client, **{f"aws_{name}": value for name, value in place.items()}, "max_retries": "3"}
        if "endpoint" in place:
            self.options["aws_endpoint_url"] = self.options.pop("aws_endpoint")
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
        with explained(self.uri):
            self._client = S3Store(bucket, prefix=prefix or None, client_options=client, retry_config=retries, **place)

    def check(self) -> list[Finding]:
        self.list("_wakeline")
        return []

    def open(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(pa.py_buffer(self._client.get(path).bytes()))

    def put(self, path: str, data: bytes) -> None:
        self._client.put(path, data, use_multipart=False)

    def sync(self, path: str) -> None:
        """S3 answers only once a write is durable."""

    def list(self, folder: str) -> list[str]:
        return [found["path"].rpartition("/")[2] for found in self._client.list_with_delimiter(folder)["objects"]]

    def delete(self, path: str) -> None:
        self._client.delete(path)

    def delete_tree(self, folder: str) -> None:
        for page in self._client.list(folder):
            self._client.delete([found["path"] for found in page])
