"""What grows, and must not: with the table, the transaction, the number of tables and the width of a row."""

from tests.benchmarks.measuring import CHANGES, ROWS, Running, catch_up, command, pipeline, servers
from tests.benchmarks.orders import Orders
from tests.benchmarks.races import WARM_UP_ROWS, stocked


def large_table():
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        sizes = {"warm_up": WARM_UP_ROWS, "small": ROWS, "large": 10 * ROWS}
        for name, rows in sizes.items():
            Orders(source, rows, name)
        running = Running(setup)
        for name in "small", "large":
            cost = running.load(name)
            yield f"load of {sizes[name]:,} rows: {cost.of(sizes[name])}"
            cost = running.until_caught_up(lambda name=name: running.job.snapshot(f"public.{name}"))
            yield f"snapshot of them: {cost.of(sizes[name])}"
            yield f"verify of them, as a command: {command(setup, 'verify').of(sizes[name])}"


def partitions():
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        Orders(source, WARM_UP_ROWS, "warm_up")
        Orders(source, ROWS, "whole")
        size = ROWS // 20
        source.sql("CREATE TABLE orders (LIKE whole INCLUDING ALL) PARTITION BY RANGE (id)")
        bounds = [f"FOR VALUES FROM ({number * size + 1}) TO ({(number + 1) * size + 1})" for number in range(20)]
        for number, bound in enumerate(bounds):
            source.sql(f"CREATE TABLE part_{number} PARTITION OF orders {bound}")
        source.sql("INSERT INTO orders TABLE whole; ANALYZE orders")
        running = Running(setup)
        load = running.load("orders")
        yield f"load of 20 partitions: {load.of(ROWS)}"
        changes = {
            "dropping one": "DROP TABLE part_0",
            "detaching one": "ALTER TABLE orders DETACH PARTITION part_1",
            "attaching one": f"ALTER TABLE orders ATTACH PARTITION part_1 {bounds[1]}",
            "a rewrite that changes no value": "ALTER TABLE orders ALTER customer TYPE bigint",
            "a volatile default": "ALTER TABLE orders ADD token float8 DEFAULT random()",
        }
        for name, statement in changes.items():
            source.sql(statement)
            seconds = running.until_caught_up(lambda: None).seconds
            yield f"{name}: {seconds:.2f} s, {seconds / load.seconds:.2f} times the load"
        running.require_equal()


def large_transaction():
    for rows in ROWS // 4, 10 * ROWS // 4:
        with servers("postgres", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
            orders = Orders(source, 0)
            catch_up(setup)
            source.sql(orders.insert(1, rows))
            cost = catch_up(setup)
            assert setup.pipeline.attach().verify().equal
        yield f"one transaction of {rows:,} rows, with the start: {cost.of(rows)}"


def large_cascade(rows=CHANGES // 10):
    """One parent's change, which MySQL carries to `rows` of a child's rows without logging them."""
    with servers("mysql", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
        Orders(source, WARM_UP_ROWS, "warm_up")
        orders = Orders(source, 10 * rows)
        source.sql(
            "CREATE TABLE customers (id int PRIMARY KEY); UPDATE orders SET customer = id % 10;"
            "INSERT INTO customers SELECT DISTINCT customer FROM orders"
        )
        running = Running(setup)
        yield f"load of {10 * rows:,} rows: {running.load('orders', 'customers').of(10 * rows)}"
        yield f"backlog of their changes: {running.backlog(lambda: orders.write(2 * rows)).of(2 * rows)}"
        plain = "DELETE FROM orders WHERE customer = 0"
        yield f"a logged delete of a tenth: {running.backlog(lambda: source.sql(plain)).of(rows)}"
        key = "FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE ON UPDATE CASCADE"
        unchecked = "SET foreign_key_checks = 0"  # the backlogs' customers do not exist
        cost = running.backlog(lambda: source.sql(f"{unchecked}; ALTER TABLE orders ADD {key}"))
        size = sum(file.stat().st_size for file in (setup.state / "cache").iterdir())
        yield f"filling their index: {cost.of(10 * rows)}, {size / 1e6:.0f} MB on disk"
        for action in "DELETE FROM customers WHERE id = 1", "UPDATE customers SET id = -2 WHERE id = 2":
            cost = running.backlog(lambda action=action: source.sql(action))
            yield f"a cascade of {action.split()[0]} to a tenth: {cost.of(rows)}"
        cost = running.backlog(lambda: orders.run(f"{unchecked}; {orders.transaction()}" for _ in range(rows // 50)))
        yield f"backlog of their changes, with the index: {cost.of(2 * rows)}"
        running.require_equal()


def backlogs():
    """Of other shapes than the usual transactions of 100 changes."""
    count = CHANGES // 5
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
        orders = Orders(source, ROWS // 10, "warm_up")
        running = Running(setup)
        loop = "DO $$ BEGIN FOR k IN 1..{} LOOP {}; COMMIT; END LOOP; END $$"
        key = f"{10 * ROWS} + k"  # past those of the usual backlog
        hot = f"id BETWEEN {10 * ROWS + 1} AND {10 * ROWS + 10}"
        shapes = {
            "the usual": lambda: orders.write(count),
            "one-row transactions": lambda: source.sql(loop.format(count, orders.insert(key, key))),
            "ten hot keys": lambda: source.sql(
                loop.format(count // 10, f"UPDATE warm_up SET customer = k WHERE {hot}")
            ),
        }
        for name, write in shapes.items():
            yield f"backlog of {name}: {running.backlog(write).of(count)}"
            running.require_equal()


def many_tables(tables=2000):
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        orders = Orders(source, WARM_UP_ROWS, "warm_up")
        names, rounds = [f"small_{number}" for number in range(tables)], max(CHANGES // tables // 50, 1)
        copy = "CREATE TABLE {0} (LIKE warm_up INCLUDING ALL); INSERT INTO {0} SELECT * FROM warm_up WHERE id <= 100"
        orders.run(map(copy.format, names))
        running = Running(setup)
        yield f"load of {tables:,} tables of 100 rows: {running.load('small_*').of(100 * tables)}"

        def write(targets):
            for turn, name in enumerate(targets):
                yield orders.insert(10**6 + 50 * turn, 10**6 + 50 * turn + 49).replace("warm_up", name)

        for label, targets in {"one table": ["warm_up"] * tables, f"{tables:,} tables": names}.items():
            cost = running.backlog(lambda targets=targets: orders.run(write(targets * rounds)))
            yield f"backlog of inserts into {label}: {cost.of(50 * tables * rounds)}"
        running.require_equal()


def cost_of_a_batch():
    """The same scattered changes, and then inserts alone, into a small table and one ten times its size."""
    with servers("postgres", "mysql") as (source, mysql):
        warm_up = Orders(source, 1000, "warm_up")
        tables = [Orders(source, rows, f"of_{rows}") for rows in (ROWS, 10 * ROWS)]
        for name, sink in {"MySQL": mysql, "Delta": "delta://{}/lake"}.items():
            with pipeline(source, sink, spark=False) as setup:
                running = Running(setup)
                running.load("of_*")
                running.backlog(lambda: warm_up.write(100))  # the first update compiles or loads the code for it
                for orders in tables:
                    mixed = running.backlog(lambda orders=orders: orders.write(20_000))
                    appended = running.backlog(lambda orders=orders: orders.append(20_000))
                    times = f"{mixed.seconds:.1f} s if scattered, {appended.seconds:.1f} s if inserts"
                    yield f"20,000 changes into {name}, table {orders.name}: {times}"
                running.require_equal()


def _megabytes(database, table):
    return database.sql(f"SELECT sum(octet_length({table}::text)) FROM {table}")[0][0] / 1e6


def wide_rows():
    with stocked("postgres", "postgres") as (orders, sink), pipeline(orders.database, sink, spark=False) as setup:
        megabytes, running = _megabytes(orders.database, "orders"), Running(setup)
        usual = megabytes / running.load("orders").seconds
        running.require_equal()
    yield f"orders, {megabytes:.0f} MB: load {usual:.0f} MB/s"
    kinds = [("int", "n"), ("text", "md5(n::text)"), ("numeric(12, 2)", "n * 0.37"), ("date", "current_date")] * 50
    document = "(SELECT jsonb_object_agg(k, md5((n * 10000 + k)::text)) FROM generate_series(1, 2300) k)"
    shapes = {"200 mixed columns": (kinds, ROWS // 40), "100 kB JSON documents": ([("jsonb", document)], ROWS // 2000)}
    for name, (columns, rows) in shapes.items():
        with servers("postgres", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
            Orders(source, 1000, "warm_up")
            definition = ", ".join(f"c{at} {kind}" for at, (kind, _) in enumerate(columns))
            values = ", ".join(value for _, value in columns)
            fill = f"INSERT INTO wide SELECT n + {{}}, {values} FROM generate_series(1, {rows}) n"
            source.sql(f"CREATE TABLE wide (id int PRIMARY KEY, {definition}); {fill.format(0)}; ANALYZE wide")
            megabytes = _megabytes(source, "wide")
            running = Running(setup)
            load = running.load("wide")
            log = running.backlog(lambda source=source, fill=fill, rows=rows: source.sql(fill.format(rows)))
            running.require_equal()
        rate = megabytes / load.seconds
        rates = f"load {rate:.0f} MB/s, {rate / usual:.2f} times that of orders; log {megabytes / log.seconds:.0f} MB/s"
        yield f"{name}, {megabytes:.0f} MB: {rates}"
