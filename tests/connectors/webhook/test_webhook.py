"""The webhook sink, against an HTTP server of the test's own."""

import base64
import contextlib
import datetime
import hashlib
import hmac
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.certificates import self_signed
from tests.conformance.dead_letters import with_dead_letters
from tests.conformance.receiver import Receiver
from wakeline.connectors.core.errors import FencedError, RowError, SetupError, TransientError
from wakeline.connectors.toolkit.event_sink.progress_store import ProgressStore
from wakeline.testing import Driver, RouteSuite, SinkSuite, Target
from wakeline.testing.samples import TWO_ROWS, T, delete, insert, update

KEY, OLD_KEY = b"k" * 32, b"o" * 24


def secret(key):
    return f"whsec_{base64.b64encode(key).decode()}"


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture
def target(receiver):
    return Target(receiver.url, {"secret": secret(KEY)}, events=lambda table: receiver.events(table.landing))


@pytest.fixture
def driver(target):
    with contextlib.closing(Driver(target, exactly_once=False)) as driver:
        driver.start()
        yield driver


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the sink would have slept."""
    asked = []
    monkeypatch.setattr(
        ProgressStore,
        "pause",
        lambda progress_store, seconds: (asked.append(seconds), progress_store.check_generation()),
    )
    return asked


def answers(receiver, *script):
    left = list(script)
    receiver.answer = lambda request: left.pop(0) if left else 204


class TestWebhook(SinkSuite, RouteSuite):
    exactly_once = atomic_commits = sees_rows = False


def test_a_request_is_signed_with_every_secret(driver, receiver):
    driver.start(options={"secret": f"{secret(KEY)} {secret(OLD_KEY)}", "authorization": "Bearer abc"})
    driver.apply(T, update(1, 11, "é", before=(1, 10, "a")))
    [request] = receiver.requests
    signed = b".".join([*(request.headers[f"webhook-{name}"].encode() for name in ("id", "timestamp")), request.body])
    expected = [base64.b64encode(hmac.new(key, signed, hashlib.sha256).digest()).decode() for key in (KEY, OLD_KEY)]
    assert request.headers["webhook-signature"].split() == [f"v1,{digest}" for digest in expected]
    assert (request.target, request.headers["authorization"]) == ("/hook", "Bearer abc")
    [event] = request.json["events"]
    assert (request.json["table"], request.json["key"], event["op"]) == ("public.t", ["id"], "u")
    assert (event["before"], event["after"]) == ({"id": 1, "v": 10, "s": "a"}, {"id": 1, "v": 11, "s": "é"})


def test_a_batch_is_repeated_with_back_off_until_it_is_taken(driver, receiver, pauses):
    later = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=30)).strftime("%a, %d %b %Y %T GMT")
    told = [(429, {"retry-after": value}, b"") for value in ("7", later, "1e99", "soon")]
    answers(receiver, 500, None, 408, *told)
    driver.start(options={"batch_rows": "1"})
    driver.apply(T, insert(1, 10, "a"), delete(1))
    *attempts, second = receiver.requests
    assert len(attempts) == 8 and len({(attempt.headers["webhook-id"], attempt.body) for attempt in attempts}) == 1
    assert second.headers["webhook-id"] != attempts[0].headers["webhook-id"]
    assert [event["op"] for event in receiver.events("public.t")] == ["c", "d"]
    assert pauses[0] <= pauses[1] <= pauses[2] < 1 and pauses[3] == 7
    assert 60 < pauses[4] <= 1800 and pauses[5] == 3600 and pauses[6] <= 10


@pytest.mark.parametrize(
    ("answer", "error"),
    [(503, TransientError), (None, TransientError), (401, SetupError), (422, RowError), (307, SetupError)],
)
def test_progress_waits_for_a_success(driver, receiver, pauses, answer, error):
    driver.load(T)
    receiver.answer = lambda request: answer and (answer, {"location": f"{receiver.url}/elsewhere"}, b"")
    driver.start(options={"retry_seconds": "0"})
    with pytest.raises(error, match=f"127.0.0.1:{receiver.port}"):
        driver.apply(T, insert(1, 10, "a"), progress=b"lost")
    assert driver.sink.stored()[T.id].progress == b"progress"
    assert [request.target for request in receiver.requests] == ["/hook"]


def test_a_later_start_ends_the_retries(driver, receiver):
    receiver.answer = lambda request: (driver.build(generation=2).open(), 503)[1]
    with pytest.raises(FencedError):
        driver.apply(T, insert(1, 10, "a"))
    assert len(receiver.requests) == 1


def test_refused_and_oversized_rows_become_dead_letters(driver, receiver):
    receiver.answer = lambda request: (400, {}, b"no thanks") if b'"bad"' in request.body else 200
    dead_letters = with_dead_letters(driver)
    driver.load(T, [*TWO_ROWS, (3, 30, "bad")])
    driver.apply(T, update(1, 11, "bad"), insert(4, 40, "x" * 1_000_000), insert(5, 50, "e"), delete(2))
    driver.assert_holds(T, [(1, 10, "a"), (5, 50, "e")])
    assert [letter.key for letter in dead_letters()] == [("1",), ("3",), ("4",)]
    assert "no thanks" in dead_letters()[0].reason and "batch_bytes" in dead_letters()[2].reason
    assert max(len(request.body) for request in receiver.requests) < 10_000


def test_the_path_and_the_query_are_sent_as_they_were_written(receiver):
    written = "/in/group%2Fproject/é?tag=a&tag=b&empty=&flag&sig=first%2Btoken&sig=second+token&share=100%"
    receiver.answer = lambda request: (403, {}, f"{request.target} first+token".encode())
    url = f"http://127.0.0.1:{receiver.port}{written}"
    with contextlib.closing(Driver(Target(url))) as driver, pytest.raises(SetupError, match="403") as raised:
        driver.apply(T, insert(1, 10, "a"))
    assert [request.target for request in receiver.requests] == [written.replace("é", "%C3%A9") + "25"]
    assert "token" not in str(raised.value)


def test_no_error_shows_a_secret(receiver):
    url = f"http://user:pass-word@127.0.0.1:{receiver.port}/in/path-token?key=query-token"
    receiver.answer = lambda request: (403, {}, f"{request.target} {request.headers['authorization']}".encode())
    with contextlib.closing(Driver(Target(url))) as driver, pytest.raises(SetupError, match="403") as raised:
        driver.apply(T, insert(1, 10, "a"))
    [request] = receiver.requests
    assert request.target == "/in/path-token?key=query-token"
    assert base64.b64decode(request.headers["authorization"].removeprefix("Basic ")) == b"user:pass-word"
    assert "token" not in str(raised.value) and request.headers["authorization"][6:] not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("secret", "hunter2"), ("batch_rows", "0"), ("timeout", "nan"), ("authorization", "hunter2\r\nhost: x")],
)
def test_a_wrong_option_is_named_and_not_shown(driver, name, value):
    try:
        problem = driver.build(options={name: value}).check([T])[-1].problem
    except SetupError as error:
        problem = str(error)
    assert f"sink.options.{name}" in problem and "hunter2" not in problem


def test_check_sends_nothing_and_finds_a_server_that_is_down(driver, receiver):
    assert driver.sink.check([T]) == receiver.requests == []
    receiver.close()
    assert "Cannot reach" in driver.sink.check([T])[0].problem


def test_a_certificate_must_be_trusted(tmp_path):
    file = self_signed(tmp_path / "server.pem")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    with contextlib.closing(Receiver(tls)) as receiver, contextlib.closing(Driver(Target(receiver.url))) as driver:
        assert "not trusted" in driver.sink.check([T])[-1].problem
        with pytest.raises(SetupError, match="ca_file"):
            driver.apply(T, insert(1, 10, "a"))
        driver.start(options={"ca_file": str(file)})
        driver.apply(T, insert(1, 10, "a"))
        assert len(receiver.requests) == 1


def test_the_documented_check_takes_a_request_and_no_other_body(driver, receiver):
    page = (Path(__file__).parents[3] / "docs" / "connectors" / "webhook.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names := {})
    driver.apply(T, insert(1, 10, "a"))
    [request] = receiver.requests
    assert names["is_genuine"](secret(KEY), request.headers, request.body)
    assert not names["is_genuine"](secret(KEY), request.headers, request.body + b" ")


def test_the_sdk_imports_without_urllib3_and_its_client_says_what_to_install():
    code = "import sys; sys.modules['urllib3'] = None; from wakeline.sdk import *; "
    code += "HttpClient(Address.parse('http://127.0.0.1'), HttpOptions())"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "SetupError: http:// needs urllib3. Run `" in stderr and stderr.endswith(" 'urllib3>=2'`.\n")
