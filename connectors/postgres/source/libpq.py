"""Speaks COPY BOTH on a psycopg2 connection through the driver's own libpq, which also does TLS.

psycopg2's replication cursor would make Python objects of each message, and acknowledges keepalives by itself.
"""

from __future__ import annotations

import ctypes
import select
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite.binding import add_symbol  # type: ignore[import-untyped]
from numba import njit, types
from psycopg2 import _psycopg
from psycopg2.extensions import connection as Connection

_COPY_BOTH = 8
_SQLSTATE, _PRIMARY_MESSAGE = b"CM"
_library = ctypes.CDLL(_psycopg.__file__)  # a symbol is also looked for in the libraries that it links to


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, c_void_p, *arguments)((name, _library))


def _for_kernels(function: Any, name: str, signature: Any) -> Any:
    """A kernel that calls a function by name can be cached, unlike one that holds its address."""
    add_symbol(name, ctypes.cast(function, c_void_p).value)
    return types.ExternalFunction(name, signature)


_send_query, _set_nonblocking = _function("PQsendQuery", c_int, c_char_p), _function("PQsetnonblocking", c_int, c_int)
_consume_input, _is_busy = _function("PQconsumeInput", c_int), _function("PQisBusy", c_int)
_get_result, _result_status = _function("PQgetResult", c_void_p), _function("PQresultStatus", c_int)
_error_field, _clear = _function("PQresultErrorField", c_char_p, c_int), _function("PQclear", None)
_put_data, _flush = _function("PQputCopyData", c_int, c_char_p, c_int), _function("PQflush", c_int)
_free_message = _function("PQfreemem", None)

_pointer = types.uintp
_get_data = _for_kernels(_library.PQgetCopyData, "wakeline_get_data", types.intc(_pointer, _pointer, types.intc))
_consume = _for_kernels(_consume_input, "wakeline_consume", types.intc(_pointer))
_free = _for_kernels(_free_message, "wakeline_free", types.void(_pointer))
move = _for_kernels(ctypes.memmove, "wakeline_move", _pointer(_pointer, _pointer, _pointer))


class StreamEndedError(Exception):
    def __init__(self, state: str = "", said: str = "the connection was lost") -> None:
        super().__init__(said)
        self.state, self.said = state, said


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _pump(handle: int, held: Any, data: Any, used: int, ends: Any) -> tuple[int, bool]:
    """Appends the messages that have arrived. One that does not fit stays in `held`, as its address and size."""
    count, dry = 0, 0
    while count < len(ends) and dry < 3:
        if held[1] == 0:
            size = _get_data(handle, held.ctypes.data, 1)
            if size < 0 or (size == 0 and _consume(handle) == 0):
                return count, True
            if size == 0:
                dry += 1
                continue
            held[1], dry = size, 0
        if used + held[1] > len(data):
            break
        move(data.ctypes.data + np.uint64(used), held[0], held[1])
        _free(held[0])
        used += held[1]
        held[1], ends[count] = 0, used
        count += 1
    return count, False


class CopyBoth:
    def __init__(self, connection: Connection, command: str, patience: float) -> None:
        self._connection, self._handle = connection, connection.pgconn_ptr
        self._held = np.zeros(2, np.int64)
        self._poll = select.poll()
        self._poll.register(connection.fileno(), select.POLLIN)
        if not _send_query(self._handle, command.encode()):
            raise StreamEndedError
        while _is_busy(self._handle):
            if not self.wait(patience) or not _consume_input(self._handle):
                raise StreamEndedError
        if ending := self._ending():
            raise ending
        _set_nonblocking(self._handle, 1)

    @property
    def held_bytes(self) -> int:
        """The size of the next message, if `receive` had no room for it."""
        return int(self._held[1])

    def wait(self, seconds: float) -> bool:
        return bool(self._poll.poll(max(seconds, 0) * 1000))

    def receive(self, data: npt.NDArray[np.uint8], used: int, ends: npt.NDArray[np.int32]) -> int:
        """Appends whole messages to `data`, and notes where each ends. Returns how many. Never waits."""
        count, ended = _pump(self._open_handle(), self._held, data, used, ends)
        if ended:
            raise (not _is_busy(self._handle) and self._ending()) or StreamEndedError
        return int(count)

    def send(self, message: bytes) -> None:
        if _put_data(self._open_handle(), message, len(message)) < 0 or _flush(self._handle) < 0:
            raise StreamEndedError

    def close(self) -> None:
        if self.held_bytes:
            _free_message(int(self._held[0]))
            self._held[1] = 0
        self._connection.close()

    def _open_handle(self) -> int | None:
        if self._connection.closed:  # and its memory freed
            raise StreamEndedError
        return self._handle

    def _ending(self) -> StreamEndedError | None:
        result = _get_result(self._handle)
        try:
            if _result_status(result) == _COPY_BOTH:
                return None
            state, said = _error_field(result, _SQLSTATE), _error_field(result, _PRIMARY_MESSAGE)
            return StreamEndedError(state.decode(), said.decode(errors="replace")) if state else StreamEndedError()
        finally:
            _clear(result)
