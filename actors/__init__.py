"""The Ray actors that run a pipeline, one file each. Internal."""
