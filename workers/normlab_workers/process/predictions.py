"""The process that a worker reserves for small predictions. It loads neither training nor the compiler."""

import importlib
from functools import partial

from PIL import Image

from normlab_workers.jobs.predict import predict
from normlab_workers.process.serving import serve

# What the readers would otherwise load for their first file. DuckDB reads the rows that come as JSON.
WARM_UPS = (partial(importlib.import_module, "duckdb"), Image.init)

if __name__ == "__main__":
    serve({"predict": predict}, devices=[], warm_ups=WARM_UPS)
