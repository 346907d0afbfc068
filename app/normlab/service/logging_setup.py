"""One log format for the API and the workers. A line about a run starts with `run=<id> attempt=<n>`."""

import logging

CHATTY_LIBRARIES = ("alembic", "botocore", "aiobotocore", "celery", "httpx", "kombu", "uvicorn")


def configure_logging(level: int | str = logging.INFO) -> None:
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)
