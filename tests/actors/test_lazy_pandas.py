import subprocess
import sys

SCRIPT = """
import sys
import pyarrow as pa
import wakeline.actors.coordinator  # an actor's process imports this before it can defer pandas
from wakeline.actors.host.lazy_pandas import defer_pandas

defer_pandas()
table = pa.table({"n": [1.5, None]})
assert "pandas" not in sys.modules
frame = table.to_pandas()
assert pa.table(frame)["n"].to_pylist() == [1.5, None]
"""


def test_arrow_imports_pandas_only_to_make_a_dataframe():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


_AT_ONCE = """
import sys, threading
import pyarrow as pa
from wakeline.actors.host.lazy_pandas import defer_pandas

array, second = pa.array, threading.Thread(target=defer_pandas)
has_come, is_done = threading.Event(), threading.Event()

def array_after_the_second_has_come(values):
    if threading.current_thread() is second:
        has_come.set()
        is_done.wait()
    elif not second.ident:
        second.start()
        has_come.wait(0.5)  # it cannot come if the threads take turns
    return array(values)

pa.array = array_after_the_second_has_come
defer_pandas()
is_done.set()
second.join()
print("pandas" in sys.modules)
"""


def test_pipelines_that_start_at_once_do_not_deadlock():
    done = subprocess.run([sys.executable, "-c", _AT_ONCE], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout == "False\n"
