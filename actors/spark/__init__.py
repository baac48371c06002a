"""The Spark driver actor, and the tasks that it runs. Without Spark the actors call the same functions."""
