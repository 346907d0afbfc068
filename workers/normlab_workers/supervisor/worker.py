"""A worker process: a Celery worker whose one task claims jobs."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from celery import signals
from celery.apps.worker import Worker
from celery.exceptions import SecurityWarning
from celery.worker import state

from normlab.errors import CannotStart
from normlab.records import DeviceReport
from normlab.service import tuning
from normlab.service.context import Service, starting
from normlab.service.logging_setup import configure_logging
from normlab.service.queue.broker import WAKE_UP_TASK, Broker
from normlab.service.scratch import scratch_folder
from normlab.service.store import schema, workers
from normlab.service.store.checkpoints import RUNS_FOLDER
from normlab.service.store.database import OUTAGES
from normlab.settings import DeviceChoice, Settings
from normlab_workers.supervisor.capacity import Capacity, Share
from normlab_workers.supervisor.dispatcher import Dispatcher
from normlab_workers.supervisor.inbox import Exited
from normlab_workers.supervisor.nodes.address import NodeAddress
from normlab_workers.supervisor.pool import ProcessPool
from normlab_workers.supervisor.process import PREDICTIONS_ONLY, JobProcess
from normlab_workers.supervisor.scripts.isolation import Sandbox

logger = logging.getLogger(__name__)

WHOLE_MACHINE = Share()


class NoGpu(CannotStart):
    """A worker that was asked to use a GPU has none, which starting it again would not change."""


def run_worker(
    settings: Settings,
    device: DeviceChoice = "auto",
    *,
    name: str | None = None,
    share: Share = WHOLE_MACHINE,
) -> None:
    """Do jobs until SIGTERM or SIGINT, and then save and hand back those in hand."""
    configure_logging(settings.log_level)
    name = name or workers.new_worker_name()
    with starting():
        service = Service.open(settings)
        schema.require_current(service.database)
        service.storage.require_writable(RUNS_FOLDER)
        address = NodeAddress.find(settings.node_address) if settings.node_address else None
        sandbox = Sandbox.arrange(service) if settings.run_code else None

    with (
        closing(ProcessPool()) as pool,
        closing(ProcessPool(PREDICTIONS_ONLY)) as reserved,
        scratch_folder(settings) as scratch,
    ):
        devices, gpus = _warm_up(pool, device, share)
        reserved.add(JobProcess(module=PREDICTIONS_ONLY))
        cores, memory = (
            settings.worker_cores or share.cores(),
            settings.worker_memory_bytes or share.memory_bytes(),
        )
        scripts_from = sandbox.scripts_from if sandbox else "nobody"
        capacity = Capacity(cores, gpus, settings.worker_max_cpu_runs, memory, scripts_from)
        dispatcher = Dispatcher(service, name, capacity, pool, reserved, scratch, sandbox, address)
        broker = Broker(settings)
        group = address.group if address else None
        broker.declare(queue := workers.queue_name(len(gpus), scripts_from, group))
        reconciling = service.reconciler.running(partial(tuning.advance, service))
        with _announced(service, name, capacity, devices, group, dispatcher.stopping), reconciling:
            _consume(broker, name, queue, dispatcher)


def _warm_up(pool: ProcessPool, device: DeviceChoice, share: Share) -> tuple[list[DeviceReport], list[int]]:
    """Start the first training process, which tells what devices there are: the supervisor has no torch."""
    process = JobProcess(find_gpus=device != "cpu")
    pool.add(process)
    ready = process.wait_until_ready()
    if isinstance(ready, Exited):
        raise CannotStart(f"The worker cannot train. {ready.explain()}")

    found = {
        int(report.device.removeprefix("cuda:")): report for report in ready.devices if report.device != "cpu"
    }
    gpus = share.gpus(list(found))
    if device == "cuda" and not found:
        raise NoGpu("PyTorch finds no GPU here that it can use. `normlab doctor` says why.")
    if device == "cuda" and not gpus:
        raise NoGpu(f"There are more workers ({share.count}) than GPUs ({len(found)}). Lower --workers.")
    if found:
        process.close()  # It holds memory on every GPU; from here on each has a process of its own.
        for gpu in gpus:
            pool.add(JobProcess((gpu,)))

    devices = [report for report in ready.devices if report.device == "cpu"] + [found[gpu] for gpu in gpus]
    for report in devices:
        if report.problem:
            logger.error(
                "THE KERNELS FAILED THEIR CHECK on %s (%s): %s", report.device, report.name, report.problem
            )
    return devices, gpus


@contextmanager
def _announced(
    service: Service,
    name: str,
    capacity: Capacity,
    devices: list[DeviceReport],
    node_group: str | None,
    stopping: threading.Event,
) -> Iterator[None]:
    """List this worker as alive until it begins to stop."""
    seconds = service.settings.lease_seconds

    def keep_announcing() -> None:
        while not stopping.is_set():
            with suppress(*OUTAGES), service.database.writing() as session:
                workers.announce(
                    session,
                    name,
                    cores=capacity.cores,
                    gpus=len(capacity.gpus),
                    memory_bytes=capacity.memory_bytes,
                    devices=devices,
                    seconds=seconds,
                    node_group=node_group,
                    scripts_from=capacity.scripts_from,
                )
            service.reconciler.nudge()
            stopping.wait(seconds / 4)
        with suppress(*OUTAGES), service.database.writing() as session:
            workers.withdraw(session, name)

    thread = threading.Thread(target=keep_announcing, name="heartbeat")
    thread.start()
    listed = ", ".join(f"{report.device} ({report.backend} kernels)" for report in devices)
    logger.info("Worker %s is ready, with %d cores: %s", name, capacity.cores, listed)
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _consume(broker: Broker, name: str, queue: str, dispatcher: Dispatcher) -> None:
    def claim_jobs() -> None:
        dispatcher.claim_jobs()

    def begin_to_stop(*_: object) -> None:
        dispatcher.stopping.set()
        state.should_stop = 0  # Celery lets its task end, and exits with this status.

    class QuietWorker(Worker):  # type: ignore[misc]
        def install_platform_tweaks(self, worker: object) -> None:
            """Celery's handlers print "Warm shutdown", raise on a second Ctrl-C, and restart on SIGHUP."""
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                    signal.signal(number, begin_to_stop)

    # Its warning about root is for brokers that may carry pickles. This one takes JSON alone.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    broker.celery.task(name=WAKE_UP_TASK)(claim_jobs)
    # Any receiver keeps Celery out of the logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Threads, because a prefork task never learns of a shutdown. One of them, because a busy worker
    # finds more work by itself, and must leave the next wake-up to an idle one.
    QuietWorker(
        app=broker.celery,
        hostname=name,
        queues=[queue],
        pool="threads",
        concurrency=1,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        redirect_stdouts=False,
        quiet=True,
    ).start()
