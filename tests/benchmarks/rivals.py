"""Other ways to move `orders`. Each returns its seconds, once its copy has been checked."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder

from tests.benchmarks.measuring import HOUR, SCALE, timed
from tests.benchmarks.orders import Orders
from tests.databases import Database, eventually
from tests.jars.repository import class_path
from tests.peers.debezium import classpath
from wakeline._demo.servers import ADMIN, HOST


def pipe(producer, consumer, environments=({}, {})):
    first, second = (os.environ | environment for environment in environments)
    with subprocess.Popen(producer, stdout=subprocess.PIPE, env=first) as producing:
        subprocess.run(consumer, stdin=producing.stdout, stdout=subprocess.DEVNULL, env=second, check=True)


class Subscription:
    """Its first copy is COPY piped into COPY."""

    load_name, follow_name = "COPY | COPY", "a subscription"

    def __init__(self, orders, server):
        self._orders, self._copy = orders, Database.create(server)

    def load(self):
        source, psql = self._orders.database, [self._copy.server.programs / "psql", "--no-psqlrc", "--command"]
        Orders(self._copy, 0)
        ends = [*psql, "COPY orders TO STDOUT", source.url], [*psql, "COPY orders FROM STDIN", self._copy.url]
        seconds = timed(pipe, *ends)
        source.sql("CREATE PUBLICATION native FOR TABLE orders")
        options = "copy_data = false, enabled = false"
        self._copy.sql(f"CREATE SUBSCRIPTION native CONNECTION '{source.url}' PUBLICATION native WITH ({options})")
        return _checked(self._orders, self._copy, seconds)

    def follow(self):
        seconds = timed(_follow, self._orders, self._copy, "ALTER SUBSCRIPTION native ENABLE")
        self._copy.sql("DROP SUBSCRIPTION native")
        return _checked(self._orders, self._copy, seconds)

    @contextlib.contextmanager
    def following(self):
        """Gives the copy, which follows the source meanwhile."""
        _follow(self._orders, self._copy, "ALTER SUBSCRIPTION native ENABLE")
        yield self._copy
        self._copy.sql("DROP SUBSCRIPTION native")


class Replica:
    load_name, follow_name = "mysqldump | mysql", "a replica"

    def __init__(self, orders, server):
        self._orders, self._copy = orders, Database(server, orders.database.name)
        server.sql(f"CREATE DATABASE {self._copy.name}")

    def load(self):
        def client(program, end, *options):
            login = f"--host={HOST}", f"--port={end.server.port}", f"--user={ADMIN}", "--ssl-mode=DISABLED"
            return [end.server.programs / program, "--no-defaults", *login, *options, end.name]

        source = self._orders.database
        dump = [*client("mysqldump", source, "--single-transaction"), "orders"]
        passwords = [{"MYSQL_PWD": end.server.password} for end in (source, self._copy)]
        seconds = timed(pipe, dump, client("mysql", self._copy), passwords)
        self._copy.sql(
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{HOST}', SOURCE_PORT = {source.server.port},"
            f" SOURCE_USER = '{ADMIN}', SOURCE_PASSWORD = '{source.server.password}', GET_SOURCE_PUBLIC_KEY = 1,"
            " SOURCE_AUTO_POSITION = 1"
        )
        return _checked(self._orders, self._copy, seconds)

    def follow(self):
        seconds = timed(_follow, self._orders, self._copy, "START REPLICA")
        self._copy.sql("STOP REPLICA")
        return _checked(self._orders, self._copy, seconds)


def _follow(orders, copy, statement):
    copy.sql(statement)
    with copy.connect() as connection, connection.cursor() as cursor:

        def has_the_last_insert():
            cursor.execute("SELECT max(id) FROM orders")
            connection.commit()
            return cursor.fetchone()[0] == orders.last

        eventually(has_the_last_insert, "the rival to catch up", HOUR)


def _checked(orders, copy, seconds):
    assert orders.summary(copy) == orders.summary()
    return seconds


_JDBC = """
import os, sys, time
from pyspark.sql import SparkSession
jar, url, user, password, rows, folder = sys.argv[1:]
settings = {"spark.master": "local[*]", "spark.ui.enabled": "false", "spark.driver.extraClassPath": jar}
spark = SparkSession.builder.config(map=settings).getOrCreate()
login = {"user": user, "password": password, "driver": "org.postgresql.Driver", "fetchsize": "10000"}
for table in "warm_up", "orders":
    began = time.monotonic()
    spark.read.jdbc(url, table, "id", 1, int(rows), os.cpu_count(), properties=login).write.parquet(f"{folder}/{table}")
print(time.monotonic() - began)
"""


def spark_jdbc_to_parquet(orders):
    """In a local session that is warm, with a partition per core."""
    source = orders.database
    jar = next(path for path in classpath().split(os.pathsep) if Path(path).name.startswith("postgresql-"))
    url = f"jdbc:postgresql://{HOST}:{source.server.port}/{source.name}"
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-c", _JDBC, jar, url, ADMIN, source.server.password, str(orders.last), folder]
        said = subprocess.check_output(words, env=os.environ | {"SPARK_LOCAL_IP": HOST}, stderr=subprocess.DEVNULL)
        assert pyarrow.dataset.dataset(f"{folder}/orders").count_rows() == orders.summary()[0][0]
    return float(said.split()[-1])


_MERGE = """
import os, sys, time
from pyspark.sql import SparkSession
jars, heap, warm_up, table, *batches = sys.argv[1:]
settings = {"spark.master": "local[*]", "spark.ui.enabled": "false", "spark.driver.extraClassPath": jars}
settings |= {"spark.driver.memory": heap, "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension"}
settings["spark.sql.catalog.spark_catalog"] = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
settings["spark.sql.shuffle.partitions"] = settings["spark.databricks.delta.snapshotPartitions"] = os.cpu_count()
spark = SparkSession.builder.config(map=settings).getOrCreate()
for target, some in (warm_up, batches[:1]), (table, batches):
    began = time.monotonic()
    for batch in some:
        spark.sql(
            f"MERGE INTO delta.`{target}` t USING parquet.`{batch}` s ON t.id = s.id WHEN MATCHED AND gone THEN DELETE"
            " WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )
print(time.monotonic() - began)
"""


def _ask(query, **tables):
    builder = QueryBuilder()
    for name, table in tables.items():
        builder.register(name, table)
    return pa.table(builder.execute(query).read_all())


def spark_merge(orders, loaded, ours):
    """Repeats in the Delta table `loaded` what each later commit did in `ours`. Also returns the number of batches.

    The session is local and warm, and writes deletion vectors as we do.
    """
    changes = (
        "SELECT *, false AS gone FROM (SELECT * FROM new EXCEPT SELECT * FROM old)"
        " UNION ALL SELECT old.*, true FROM old LEFT ANTI JOIN new ON old.id = new.id"
    )
    with tempfile.TemporaryDirectory() as folder:
        batches = []
        for version in range(DeltaTable(loaded).version(), DeltaTable(ours).version()):
            if len(rows := _ask(changes, old=DeltaTable(ours, version), new=DeltaTable(ours, version + 1))):
                batches.append(f"{folder}/{version}.parquet")
                pq.write_table(rows, batches[-1], store_schema=False)
        warm_up = shutil.copytree(loaded, f"{folder}/warm_up")
        heap = f"{max(1, int(4 * SCALE))}g"
        words = [sys.executable, "-c", _MERGE, class_path(Path(folder)), heap, warm_up, loaded, *batches]
        said = subprocess.check_output(
            words, env=os.environ | {"SPARK_LOCAL_IP": HOST}, stderr=subprocess.DEVNULL, cwd=folder
        )
    [summary] = _ask("SELECT count(*), sum(id), sum(price) FROM t", t=DeltaTable(loaded)).to_pylist()
    assert tuple(summary.values()) == tuple(orders.summary()[0])
    return float(said.split()[-1]), len(batches)
