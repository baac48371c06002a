"""The file source alone, from a file of Debezium's JSON to Arrow."""

import contextlib
import tempfile
import time
from pathlib import Path

import pyarrow as pa

from tests.messages import Mirror, debezium, lines

MESSAGES = 200_000


def file_source_speed():
    rows = ({"id": n, "customer": n % 991, "status": "paid", "total": n * 0.37, "gift": True} for n in range(MESSAGES))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "changes.jsonl")
        file.write_bytes(lines(*(debezium("c", row) for row in rows)))
        decoded, began = 0, time.process_time()
        with contextlib.closing(Mirror(f"file://{file}").restart()) as mirror:
            while decoded < MESSAGES:
                if batch := mirror.log.read(0.1):
                    decoded += sum(len(item) for _, item in batch.items if isinstance(item, pa.Table))
        assert decoded == MESSAGES
        yield f"Debezium's JSON, five columns: {decoded / (time.process_time() - began):,.0f} rows per CPU-second"
