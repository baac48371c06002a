"""A small shop in MySQL, and customers who keep changing it."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator

from wakeline._demo.servers import Server

DATABASE = "shop"
CUSTOMERS, ORDERS = 20_000, 400_000
_LONGEST_RUSH = 500_000  # transactions


def open_shop(server: Server) -> None:
    server.sql(f"CREATE DATABASE {DATABASE}")
    counting = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
    server.sql(
        f"""
        SET cte_max_recursion_depth = {ORDERS};
        CREATE TABLE customers (email varchar(60) PRIMARY KEY, tier enum('basic', 'gold'), spent decimal(12, 2));
        CREATE TABLE orders (id bigint AUTO_INCREMENT PRIMARY KEY, email varchar(60), status varchar(10),
            total decimal(10, 2), placed_at datetime(3));
        INSERT INTO customers {counting.format(CUSTOMERS)}
            SELECT concat('customer', n, '@example.com'), 1 + (n % 10 = 0), 0 FROM numbers;
        INSERT INTO orders {counting.format(ORDERS)}
            SELECT n, concat('customer', 1 + n % {CUSTOMERS}, '@example.com'), 'paid', n % 9973 / 100,
                now() - INTERVAL n MINUTE FROM numbers;
        ANALYZE TABLE customers, orders
        """,
        DATABASE,
    )


@contextlib.contextmanager
def rush_hour(server: Server) -> Iterator[None]:
    """Places, ships and cancels orders for the length of the block."""
    closing_time = threading.Event()

    def trade() -> None:
        dice = random.Random(1)
        with contextlib.closing(server.connect(DATABASE)) as connection, connection.cursor() as cursor:
            for _ in range(_LONGEST_RUSH):
                if closing_time.wait(0.01):
                    return
                email, total = f"customer{dice.randint(1, CUSTOMERS)}@example.com", dice.randint(100, 9999) / 100
                connection.begin()
                cursor.execute("INSERT INTO orders VALUES (NULL, %s, 'paid', %s, now(3))", (email, total))
                cursor.execute("UPDATE customers SET spent = spent + %s WHERE email = %s", (total, email))
                cursor.execute("UPDATE orders SET status = 'shipped' WHERE id = %s", (dice.randint(1, ORDERS),))
                cursor.execute("DELETE FROM orders WHERE id = %s", (dice.randint(1, 4 * ORDERS),))
                connection.commit()

    customers = threading.Thread(target=trade, daemon=True)
    customers.start()
    try:
        yield
    finally:
        closing_time.set()
        customers.join()
