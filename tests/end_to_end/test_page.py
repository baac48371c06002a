"""Progress and health of real pipelines: on the page in Chromium, in `status` and in the metrics."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser import chromium, needs_chromium, press
from tests.databases import Database, eventually, new_server
from tests.end_to_end.harness import PATIENCE, assert_mirrored, fill, rows
from tests.stand_in import ask
from wakeline._demo.servers import HOST, free_port

pytestmark = [needs_chromium, pytest.mark.usefixtures("shared_ray")]
PHONE = {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def shows(page, selector, pattern):
    expect(page.locator(selector)).to_contain_text(re.compile(pattern))


def fact(page, term):
    return page.locator(f"dt:text-is('{term}') + dd")


def metric(port, name, labels=""):
    found = re.search(rf'^wakeline_{name}{{pipeline="\w+"{re.escape(labels)}}} (.*)', ask(port, "/metrics")[1], re.M)
    return float(found[1]) if found else None


def snapshot(page, button):
    press(page, button)
    with page.expect_response("**/api/command?*", timeout=PATIENCE * 1000) as answer:
        press(page, "Start snapshot")
    assert answer.value.ok, answer.value.text()


def test_the_page_pauses_resumes_and_snapshots(database, setup, page, port):
    source, sink = database("postgres"), database("postgres")
    fill(source, "t", 4)
    job = setup(source, sink, pipeline={"http": port}).start()
    job.wait(PATIENCE)
    page.goto(f"http://{HOST}:{port}/")
    press(page, "Pause")
    expect(page.locator("#state")).to_have_text("paused")
    source.sql("INSERT INTO t VALUES (5, 5); CREATE TABLE other AS SELECT generate_series(1, 100000)")
    source.sql("DROP TABLE other")
    sink.sql("UPDATE t SET v = 0 WHERE id < 3; INSERT INTO t VALUES (0, 0)")
    expect(fact(page, "Log kept")).to_contain_text("MB")
    assert metric(port, "log_retained_bytes") > 10**6
    press(page, "Resume")
    expect(page.locator("#state")).to_have_text("running")
    job.wait(PATIENCE)
    assert rows(sink, "t") == [(0, 0), (1, 0), (2, 0), (3, 3), (4, 4), (5, 5)]
    snapshot(page, "Snapshot public.t")
    shows(page, "#tables", "The last snapshot read 5 rows, rewrote 2 and deleted 1")
    assert_mirrored(source, sink, "t")
    assert metric(port, "table_snapshot_rows", ',table="public.t",rows="written"') == 2


@pytest.mark.soak
def test_progress_counts_all_tables_though_none_was_analysed_and_survives_a_pause(database, setup, page, port):
    source, sink, names, size = database("postgres"), database("postgres"), "abcd", 30_000
    for name in names:
        source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, v bigint) WITH (autovacuum_enabled = off)")
        source.sql(f"INSERT INTO {name} SELECT n, n FROM generate_series(1, {size}) n")
    made = setup(source, sink, pipeline={"http": port})
    made.edit(source={"max_rows_per_second": 2000, "split_rows": 2000})
    job = made.start()
    page.set_viewport_size(PHONE)
    page.goto(f"http://{HOST}:{port}/")
    shows(page, "#flow", r"\d\d% loaded, .* left")
    assert page.locator("#tables tr").first.bounding_box()["y"] < PHONE["height"] - 100

    press(page, "Pause")
    expect(page.locator("#state")).to_have_text("paused")
    loaded = sum(table.rows_loaded for table in job.status().tables.values())
    shown = int(re.search(r"(\d+)% loaded", page.locator("#flow").inner_text())[1])
    assert shown == pytest.approx(100 * loaded / size / len(names), abs=2)
    assert metric(port, "load_rows_left") == pytest.approx(size * len(names) - loaded, rel=0.05)
    assert f"{shown}% loaded" in made.cli("status").stdout

    made.edit(source={"max_rows_per_second": 10_000})
    job.reload()
    press(page, "Resume")
    job.wait(PATIENCE)
    expect(page.locator("td.plain")).to_have_text(["30,000"] * 4)
    label = page.locator("td.plain").first.evaluate("cell => getComputedStyle(cell, '::after').content")
    assert "rows loaded" in label

    made.edit(source={"max_rows_per_second": 2000})
    job.reload()
    snapshot(page, "Snapshot public.d")
    expect(page.get_by_label("Snapshot of public.d")).to_have_attribute("value", re.compile(r"0\.\d"))
    shows(page, "#tables", "of 30K")
    shows(page, "#tables", "The last snapshot read 30,000 rows, rewrote 0 and deleted 0")


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_an_outage_names_its_end_though_the_source_is_quiet(setup, page, port, kind):
    with new_server(kind) as upstream, new_server("postgres") as downstream:
        source, sink = Database.create(upstream), Database.create(downstream)
        fill(source, "t", 2)
        made = setup(source, sink, pipeline={"http": port})
        job = made.start()
        job.wait(PATIENCE)
        page.goto(f"http://{HOST}:{port}/")
        for end, server in ("sink", downstream), ("source", upstream):
            server.stop()
            shows(page, "#state", f"^{end} down$")
            assert page.title().startswith(f"{made.name}: {end} down")
            down = {each: metric(port, "end_down", f',end="{each}"') for each in ("source", "sink")}
            assert down == {"source": end == "source", "sink": end == "sink"}
            told = made.cli("status", "--exit-code")
            assert told.returncode == 1 and f"The {end} is down" in told.stdout
            before = eventually(lambda: metric(port, "lag_seconds"))
            press(page, "Pause")
            shows(page, "#state", f"paused{end} down")
            press(page, "Resume")
            shows(page, "#notices", f"The {end} is down. Trying again")
            assert metric(port, "lag_seconds") > before
            server.start()
            expect(page.locator("#state")).to_have_text("running")
            shows(page, "#events", f"The {end} is up again")

        job.stop()
        source.sql("CREATE TABLE wide (id int PRIMARY KEY, v text)")
        source.sql("INSERT INTO wide VALUES " + ", ".join(f"({n}, '{'x' * 1000}')" for n in range(500)))
        assert json.loads(made.cli("status", "--json").stdout)["log_retained_bytes"] > 500_000
        upstream.stop()
        assert json.loads(made.cli("status", "--json").stdout)["log_retained_bytes"] is None


@pytest.mark.soak
def test_a_failed_table_and_its_retries_show_and_hold_up_no_snapshot(database, setup, page, port):
    source, sink = database("postgres"), database("postgres")
    for name in "good", "bad":
        fill(source, name, 2)
    made = setup(source, sink, pipeline={"http": port})
    job = made.start()
    job.wait(PATIENCE)
    page.goto(f"http://{HOST}:{port}/")
    sink.sql("ALTER TABLE bad ADD CHECK (v < 10); UPDATE good SET v = 0")
    source.sql("INSERT INTO bad VALUES (10, 10)")
    shows(page, "#state", "^1 table failed$")
    assert page.title().startswith(f"{made.name}: 1 table failed")
    snapshot(page, "Snapshot all")
    shows(page, "#tables", "rewrote 2")

    press(page, "Retry public.bad")
    troubles = []
    eventually(lambda: troubles.append((now := job.status()).trouble) or now.tables["public.bad"].failed_attempts > 1)
    assert all(troubles)
    shows(page, "#events", "public.bad has failed again")
    assert metric(port, "table_failed_attempts", ',table="public.bad"') == 2

    sink.sql("ALTER TABLE bad DROP CONSTRAINT bad_v_check")
    press(page, "Retry public.bad")
    expect(page.locator("#state")).to_have_text("running")
    assert_mirrored(source, sink, "good", "bad")


@pytest.mark.soak
def test_one_page_shows_all_pipelines_and_what_an_operator_looks_for(database, setup, page, port):
    ends = [(database("postgres"), database("postgres")) for _ in range(2)]
    for source, _ in ends:
        fill(source, "t", 2)
    made = [setup(*pair, pipeline={"http": port, "on_bad_row": "dead_letter"}) for pair in ends]
    jobs = [each.start() for each in made]
    for job in jobs:
        job.wait(PATIENCE)
    (source, sink), job = ends[1], jobs[1]
    page.goto(f"http://{HOST}:{port}/")
    expect(page.locator("#pipelines a")).to_have_count(2)
    page.get_by_role("link", name=made[1].name).click()
    expect(page.locator("#name")).to_have_text(made[1].name)
    assert ask(port, "/metrics")[1].count('state="running"} 1') == 2

    assert job.verify().equal
    expect(fact(page, "Last verify")).to_contain_text("equal")
    source.sql("ALTER TABLE t ADD note text; UPDATE t SET note = 'x'")
    shows(page, "#tables", "note")
    sink.sql("ALTER TABLE t ADD CHECK (v < 10)")
    source.sql("INSERT INTO t VALUES (10, 10)")
    shows(page, "#pipelines", "1 dead letter")
    expect(page).to_have_title(f"{made[1].name}: rows refused · Wakeline")
    assert not job.verify().equal
    shows(page, "#notices", "The last verify found differences in public.t")

    job.stop()
    shows(page, "#pipelines", "stopped")


@pytest.mark.soak
def test_a_lock_in_the_sink_is_named_and_the_header_is_not_green(database, setup, page, port, caplog):
    source, sink = database("postgres"), database("postgres")
    fill(source, "t", 2)
    made = setup(source, sink, pipeline={"http": port})
    job = made.start()
    job.wait(PATIENCE)
    page.goto(f"http://{HOST}:{port}/")
    with contextlib.closing(sink.connect()) as holder:
        holder.cursor().execute("BEGIN; LOCK t IN SHARE MODE")
        source.sql("INSERT INTO t VALUES (3, 3)")
        shows(page, "#notices", "It waits for the sink to commit public.t. Look for a lock there")
        expect(page.locator("#state .warning")).to_have_text("held up")
        expect(page).to_have_title(f"{made.name}: held up · Wakeline")
        told = made.cli("status", "--exit-code")
        assert told.returncode == 0 and "for the sink to commit public.t" in told.stdout
        assert "for the sink to commit public.t" in caplog.text
    eventually(lambda: not job.status().waiting)
    expect(page.locator("#state")).to_have_text("running")
