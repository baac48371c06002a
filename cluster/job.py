"""Runs a pipeline as a Ray job, on the cluster that it is submitted to.

    ray job submit --working-dir . -- python cluster/job.py shop.yaml [caught-up]

Every node needs Wakeline and Java, and `pipeline.state` must be on S3. `ray job stop` ends it with a checkpoint.
"""

import logging
import os
import sys

from wakeline import Pipeline, WakelineError

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["caught-up"]):
        sys.exit(__doc__)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    os.environ.setdefault("RAY_ADDRESS", "auto")
    try:
        Pipeline.from_yaml(sys.argv[1]).run(until="caught-up" if sys.argv[2:] else None)
    except WakelineError as error:
        sys.exit(f"Error: {error}")
