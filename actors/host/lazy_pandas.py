"""Keeps pandas out of a run's processes until other code imports it.

PyArrow imports pandas when it builds its first array, only to learn its types. That costs 0.3 s and 40 MB a process.
"""

from __future__ import annotations

import functools
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import pyarrow as pa

_LOCK = threading.Lock()


def defer_pandas() -> None:
    """Makes PyArrow's search for pandas fail once. A later `import pandas` works, and PyArrow is then told of it."""
    # A second thread's finder would let the search succeed, and then call PyArrow while that holds its own lock.
    with _LOCK:
        _hide_pandas_once()


@functools.cache
def _hide_pandas_once() -> None:
    if "pandas" not in sys.modules:
        sys.meta_path.insert(0, finder := _PandasFinder())
        pa.array([0])  # PyArrow remembers that it found no pandas
        finder.hidden_from = None


class _PandasFinder:
    def __init__(self) -> None:
        self.hidden_from: int | None = threading.get_ident()  # another thread may be the user's

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "pandas":
            return None
        if self.hidden_from == threading.get_ident():
            raise ModuleNotFoundError(name)
        others = (finder.find_spec(name, None) for finder in sys.meta_path if not isinstance(finder, _PandasFinder))
        if spec := next(filter(None, others), None):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell_arrow(module: ModuleType) -> None:
                execute(module)
                pa.array([0]).to_pandas()  # makes it search again, or `pa.table` would not recognise a DataFrame

            loader.exec_module = execute_and_tell_arrow
        return spec
