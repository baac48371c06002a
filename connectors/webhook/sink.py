"""The webhook sink. It posts one batch at a time, and continues only after a 2xx response."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar
from urllib.parse import quote, unquote_plus

from msgspec import Meta, structs

from wakeline.connectors.core.errors import RowError, SetupError, WakelineError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.sink import SinkSettings
from wakeline.connectors.formats.debezium import encoder as debezium
from wakeline.connectors.formats.json_text import literal
from wakeline.connectors.toolkit.event_sink.batch import Batch
from wakeline.connectors.toolkit.event_sink.events import EventSink
from wakeline.connectors.toolkit.http.client import HttpClient, HttpOptions, HttpResponse
from wakeline.connectors.webhook import signing

_BAD_PAYLOAD_STATUSES = (400, 413, 422)
_MAX_RESPONSE_BYTES = 1 << 16
_BARE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")  # for one of these, urllib3 would escape every other % too


class _Options(HttpOptions, frozen=True):
    secret: str | None = None
    batch_rows: Annotated[int, Meta(ge=1, le=100_000)] = 500
    batch_bytes: Annotated[int, Meta(ge=1000, le=100_000_000)] = 1_000_000


class WebhookSink(EventSink):
    folder: ClassVar[str] = "webhook"
    option_names: ClassVar[tuple[str, ...]] = _Options.names()

    def __init__(self, settings: SinkSettings) -> None:
        super().__init__(settings)
        self._options = options = _Options.parse(options=settings.options, strict=False)  # `check` reports the rest
        self.batch_rows, self._batch_bytes = options.batch_rows, options.batch_bytes
        self._keys = [] if options.secret is None else signing.read_keys(options.secret)
        self._target = quote(_BARE_PERCENT.sub("%25", settings.address.target), safe="%/?!$&'()*+,;=:@")

    @cached_property
    def _client(self) -> HttpClient:
        address = self.settings.address
        # Many services put their token in the path or the query, so errors show neither.
        path, _, query = self._target.partition("?")
        sent = [*path.split("/"), *(parameter.split("=", 1)[-1] for parameter in query.split("&"))]
        secrets = [address.path, *address.path.split("/"), *sent, *map(unquote_plus, sent)]
        return HttpClient(address, self._options, secrets=secrets)

    def check(self, tables: Sequence[Table]) -> list[Finding]:
        findings = super().check(tables)
        if not self._keys:
            findings.append(Finding("The webhook's requests are not signed", "Set sink.options.secret.", fatal=False))
        try:
            findings += self._client.transport_warnings("the webhook", "Use https://.")
            self._client.probe()
        except WakelineError as error:
            findings.append(Finding(error.cause, error.remedy))
        return findings

    def send(self, batch: Batch) -> None:
        if len(body := self._body(batch)) > self._batch_bytes:
            cause = f"An event of {batch.schema.id} takes {len(body)} bytes, and the limit is {self._batch_bytes}"
            raise RowError(cause, "Raise sink.options.batch_bytes.")
        response = self._client.retry(lambda: self._post(batch, body), self.progress_store.pause)
        if response.status in _BAD_PAYLOAD_STATUSES:
            cause = f"An event of {batch.schema.id} was refused: {self._client.describe(response)}"
            raise RowError(cause, "Have the receiver take it, or set pipeline.on_bad_row: dead_letter.")
        if not response.is_success:
            remedy = (
                "Redirects are not followed: give the final URL." if response.status < 400 else "Check URL and secrets."
            )
            raise SetupError(self._client.describe(response), remedy)

    def _post(self, batch: Batch, body: bytes) -> HttpResponse:
        headers = signing.headers(self._keys, f"msg_{batch.id}", int(time.time()), body)
        headers["content-type"] = "application/json"
        return self._client.request("POST", self._target, body, headers, _MAX_RESPONSE_BYTES)

    def _body(self, batch: Batch) -> bytes:
        table, changes = batch.schema, batch.changes
        names = self.settings.pipeline, self.settings.source_database
        if batch.is_truncation:
            lines = debezium.encode_truncate(table, Cursor(changes["position"][0].as_py(), ""), *names)
        else:
            lines = debezium.encode(table, changes.drop_columns("id"), *names, snapshot="true")
        pairs = zip(changes["id"].to_pylist(), lines.splitlines(), strict=True)
        events = b",".join(b'{"id":"%s",%s' % (event_id.encode(), line[1:]) for event_id, line in pairs)
        head = {"type": "wakeline.changes", "pipeline": names[0], "table": batch.table, "key": table.key}
        shard = {"shard": structs.asdict(batch.shard)} if batch.shard else {}
        return b'%s,"events":[%s]}' % (literal(head | shard)[:-1].encode(), events)

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()
            del self._client
