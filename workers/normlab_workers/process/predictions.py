"""The process that a worker reserves for small predictions. It loads neither training nor the compiler."""

from normlab_workers.jobs.predict import predict
from normlab_workers.process.serving import serve

if __name__ == "__main__":
    serve({"predict": predict}, devices=[], warm_ups=[])
