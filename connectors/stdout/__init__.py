"""`stdout://`: Debezium JSON on the standard output of `wakeline run`."""
