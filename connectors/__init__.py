"""The data model, the `Source` and `Sink` interfaces, and one folder per system. No Ray and no Spark.

Internal: nothing here is part of the public surface yet.
"""
