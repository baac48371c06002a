import pytest

from tests.messages import Mirror, canal, debezium, encoded, framed, hlc, tso, watermark
from tests.peers.schema_registry import schema_registry
from wakeline.connectors.core.errors import PipelineError, SetupError
from wakeline.connectors.core.positions import Cursor, Point
from wakeline.connectors.toolkit.changefeed.merged import resumes_of, token_of
from wakeline.testing.samples import T, delete, insert


def send_row(kafka, topic, number, partition=0, table="t"):
    kafka.send(topic, encoded(debezium("c", {"id": number}, table=table)), encoded({"id": number}), partition)


def test_partitions_and_new_topics_are_read_once_whatever_the_sink_has(kafka):
    first, second = f"{kafka.unique}.s.t", f"{kafka.unique}.s.u"
    kafka.create(first, 3)
    send_row(kafka, first, 1, 2)
    kafka.send(first, None, encoded({"id": 9}))
    mirror = Mirror(kafka.address(f"{kafka.unique}.*"), keys={})
    assert not mirror.source.check() and [table.key for table in mirror.source.tables()] == [("id",)]
    checkpoint = mirror.catch_up().cursor
    kafka.create(second)
    send_row(kafka, second, 1, table="u")
    send_row(kafka, first, 2, 2)
    assert mirror.catch_up().rows("s.u") == [("1",)]
    for number in 3, 4, 5:
        send_row(kafka, first, number, number % 3)
    mirror.cursor = checkpoint
    assert (mirror.restart().finish(), len(mirror.applied)) == ([(str(n),) for n in range(1, 6)], 6)


@pytest.mark.parametrize("format", ["cockroach-json", "canal-json", "ticdc-open"])
def test_rows_wait_for_the_marks_of_all_partitions(kafka, format):
    def send(partition, ms, number=None):
        if format == "ticdc-open":
            row = {"u": {"id": {"t": 3, "h": True, "f": 0, "v": number}}}
            head = {"ts": tso(ms), "scm": "s", "tbl": "t", "t": 1}
            key, value = framed((head, row) if number else ({"ts": tso(ms) + 1, "t": 3}, None))
        elif format == "canal-json":
            key, value = None, encoded(canal("INSERT", {"id": str(number)}, ms=ms) if number else watermark(ms))
        else:
            row = {"after": {"id": number}, "updated": hlc(ms)}
            key, value = encoded([number]), encoded(row if number else {"resolved": hlc(ms)})
        kafka.send(topic, value, key, partition)

    kafka.create(topic := f"{kafka.unique}.s.t", 2)
    for step in (0, 1, 1), (0, 2, 3), (1, 1, 2), (0, 1):
        send(*step)
    mirror = Mirror(kafka.address(topic, format=format))
    assert mirror.catch_up().rows() == []
    send(1, 3)
    assert mirror.catch_up().rows() == [("1",), ("2",)]
    for step in (0, 1, 1), (0, 3, 4), (0, 3):
        send(*step)
    assert mirror.run_until(2).rows() == [("1",), ("2",), ("3",)]
    assert (len(mirror.restart().finish()), len(mirror.applied)) == (4, 4)


def test_a_bad_record_is_named_and_can_be_skipped(kafka):
    kafka.create(topic := kafka.unique)
    send_row(kafka, topic, 1)
    mirror = Mirror(kafka.address(topic), start=Point("latest"))
    kafka.send(topic, b"\0\0\0\0\1avro")
    send_row(kafka, topic, 2)
    with pytest.raises(PipelineError, match=f"Partition {topic}/0, offset 1 cannot .* skip={topic}/0/1"):
        mirror.catch_up()
    assert mirror.restart(address=kafka.address(topic, skip=f"{topic}/0/1")).finish() == [("2",)]


def test_a_truncation_among_unordered_partitions_is_refused(kafka):
    kafka.create(topic := kafka.unique, 2)
    send_row(kafka, topic, 1, 1)
    mirror = Mirror(kafka.address(topic)).catch_up()
    kafka.send(topic, encoded(debezium("t", None)))
    with pytest.raises(PipelineError, match="cannot be placed among the rows of other partitions"):
        mirror.finish()


def test_records_that_retention_took_are_missed_loudly(kafka):
    kafka.create("t")
    send_row(kafka, "t", 1)
    mirror = Mirror(kafka.address("t"))
    mirror.finish()
    trim(kafka, "t")
    with pytest.raises(PipelineError, match="t/0 no longer has offset 1"):
        mirror.finish()
    assert "There is no topic other" in Mirror(kafka.address("other*")).source.check()[0].problem


def trim(cluster, topic, partition=0):
    cluster.send(topic, None, b"unread", partition)
    cluster.trim(topic, partition)


def test_a_topic_that_has_lost_its_beginning_is_read_only_on_request(kafka):
    kafka.create("t")
    trim(kafka, "t")
    send_row(kafka, "t", 1)
    with pytest.raises(SetupError, match=r"first records of t/0 have been deleted.* source\.start"):
        Mirror(kafka.address("t*"))
    mirror = Mirror(kafka.address("t*"), start=Point("earliest"))
    assert mirror.finish() == [("1",)]
    kafka.create("t2")
    trim(kafka, "t2")
    send_row(kafka, "t2", 2)
    with pytest.raises(PipelineError, match="first records of t2/0 were deleted before they were read"):
        mirror.finish()
    assert mirror.restart(address=kafka.address("t*", gaps="accept")).finish() == [("1",), ("2",)]
    assert mirror.restart(address=kafka.address("t*")).finish() == [("1",), ("2",)]


def test_a_trimmed_partition_whose_mark_is_ahead_is_read_again_after_a_restart(kafka):
    kafka.create("t", 2)
    trim(kafka, "t", 1)
    for partition, message in (0, watermark(1)), (1, canal("INSERT", {"id": "1"}, ms=2)), (1, watermark(3)):
        kafka.send("t", encoded(message), None, partition)
    mirror = Mirror(kafka.address("t", format="canal-json", order="commit"), start=Point("earliest"))
    assert mirror.finish() == []
    kafka.send("t", encoded(watermark(3)))
    assert mirror.finish() == [("1",)]


@pytest.mark.parametrize("when", ["running", "stopped", "stopped with a cursor that has only offsets"])
def test_a_topic_that_was_made_anew_and_filled_stops_the_pipeline(kafka, when):
    kafka.create(topic := kafka.unique)
    send_row(kafka, topic, 1)
    mirror = Mirror(kafka.address(topic)).catch_up()
    if "offsets" in when:
        old = resumes_of(mirror.cursor) | {f"{topic}/0": [1]}
        mirror.copies["s.t"].cursor = mirror.cursor = Cursor(mirror.cursor.position, "", token_of(old))
        mirror.restart()._read_until(lambda: len(resumes_of(mirror.cursor)[f"{topic}/0"]) > 1)
    if when != "running":
        mirror.close()
    kafka.delete(topic)
    kafka.create(topic)
    for number in 7, 8, 9:
        send_row(kafka, topic, number)
    with pytest.raises(PipelineError, match=f"Topic {topic} was made anew|no longer has offset 1"):
        mirror.finish()
    assert mirror.rows() == [("1",)]


def test_a_timestamp_without_a_zone_waits_for_the_url_to_name_one(kafka):
    kafka.create(topic := kafka.unique)
    row, types = {"id": "1", "at": "2024-02-29 12:00:00"}, {"id": "int", "at": "timestamp"}
    kafka.send(topic, encoded(canal("INSERT", row, types=types)))
    with pytest.raises(SetupError, match=r"does not say its time zone.*zone=UTC"):
        Mirror(kafka.address(topic, format="canal-json")).finish()
    mirror = Mirror(kafka.address(topic, format="canal-json", zone="Asia/Tokyo"))
    assert mirror.finish() == [("1", "2024-02-29 03:00:00+00")]


def test_a_timestamp_in_the_hour_that_repeats_is_not_guessed(kafka):
    kafka.create(topic := kafka.unique)
    row, types = {"id": "1", "at": "2024-10-27 02:30:00"}, {"id": "int", "at": "timestamp"}
    kafka.send(topic, encoded(canal("INSERT", row, types=types)))
    paris = {"format": "canal-json", "zone": "Europe/Paris"}
    with pytest.raises(SetupError, match=r"two instants.*repeated_hour=earlier"):
        Mirror(kafka.address(topic, **paris)).finish()
    assert Mirror(kafka.address(topic, repeated_hour="earlier", **paris)).finish() == [("1", "2024-10-27 00:30:00+00")]


def test_avro_is_read_by_the_registry_and_a_record_that_is_none_is_named(kafka, start):
    topic = f"{kafka.unique}.public.t"
    with schema_registry() as registry:
        avro = {"format": "debezium-avro", "schema_registry": registry.url}
        start(kafka, **avro).apply(T, insert(1, 10, "é"), insert(2, None, ""), delete(1), insert(1, 11, "\\"))
        mirror = Mirror(kafka.address(topic, **avro), keys={})
        assert not mirror.source.check()
        assert mirror.catch_up().rows("public.t") == [("1", "11", "\\"), ("2", None, "")]
        offset = kafka.end(topic)
        kafka.send(topic, b"\0\0\0\0\x63", b"key")
        with pytest.raises(PipelineError, match=f"offset {offset} cannot be read as debezium-avro: .* no schema 99"):
            mirror.catch_up()
        skipping = Mirror(kafka.address(topic, skip=f"{topic}/0/{offset}", readers=2, **avro), keys={})
        assert len(skipping.catch_up().rows("public.t")) == 2
    with pytest.raises(SetupError, match="go together"):
        Mirror(kafka.address(topic, format="debezium-avro"))


def test_the_access_that_the_manual_names_is_enough(kafka):
    kafka.create(topic := f"{kafka.unique}.s.t")
    send_row(kafka, topic, 1)
    kafka.allow(user := kafka.add_user(kafka.unique), "topic", topic, ["READ", "DESCRIBE"])
    kafka.allow(user, "group", "wakeline", ["DESCRIBE"])
    mirror = Mirror(kafka.address(f"{kafka.unique}.*", user=user), keys={})
    assert not mirror.source.check() and mirror.catch_up().rows("s.t") == [("1",)]
