"""Tensor models: one, or many small ones that share the worker."""

import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from ovswap.protocol.base import JobFailed, Outcome, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.handlers import Handling
from ovswap.protocol.loading import Fatal, Load, Loaded, LoadShared, SharedLoaded, UnloadShared
from ovswap.protocol.tensors import OWN_MODEL, Infer, Signature
from ovswap.system import host
from ovswap.worker.cache_files.writing import with_linked_view
from ovswap.worker.engines.base import BadJob, Engine
from ovswap.worker.failures import plain_message
from ovswap.worker.handlers.script import HandlerFailed
from ovswap.worker.tensors.model import TensorModel
from ovswap.worker.weights.guard import WEIGHTS_CHANGED, WeightGuard

TensorJob = Infer | LoadShared | UnloadShared


class TensorEngine(Engine[TensorJob]):
    """Runs tensor jobs on a pool of threads for each model.

    The threads send their own reports, since polling for them would cost throughput.
    """

    def __init__(self, order: Load) -> None:
        self._models: dict[int, TensorModel] = {}
        self._guards: dict[int, WeightGuard] = {}
        self._loader = ThreadPoolExecutor(max_workers=1)
        self._unfinished: dict[int, TensorJob] = {}
        self._cancelled: set[int] = set()
        if order.path:
            self._models[OWN_MODEL] = TensorModel(order)

    @property
    def own_model(self) -> TensorModel:
        return self._models[OWN_MODEL]

    @property
    def needs_steps(self) -> bool:
        return False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def signature(self) -> Signature | None:
        own = self._models.get(OWN_MODEL)
        return own.graph.signature if own else None

    def warm_up_job(self, *, thorough: bool) -> None:
        return None

    def warm_up(self, *, thorough: bool) -> None:
        for model in self._models.values():
            model.warm_up()

    @property
    def can_probe(self) -> bool:
        return all(model.takes_made_up_inputs for model in self._models.values())

    def submit(self, job: TensorJob) -> list[Report]:
        threads = self._models[job.model_id].threads if isinstance(job, Infer) else self._loader
        self._unfinished[job.job] = job
        threads.submit(self._run_job, job.job)
        return []

    def cancel(self, job: int) -> None:
        # Forgets those that have finished. It copies, since the threads remove jobs meanwhile.
        self._cancelled &= self._unfinished.copy().keys()
        self._cancelled.add(job)

    def step(self) -> list[Report]:
        time.sleep(0.005)
        return []

    def _run_job(self, number: int) -> None:
        """Run a job, and free its memory before the engine counts as idle and may be parked.

        The pool holds on to a call's arguments, so this takes the job's number and not the job.
        """
        try:
            self.send([Progress() if number in self._cancelled else self._perform(number)])
        except Exception as error:
            traceback.print_exc()
            self.send([Fatal(cause=plain_message(error))])
        finally:
            if isinstance(job := self._unfinished[number], Infer):
                job.buffers.clear()
            del self._unfinished[number]

    def _perform(self, number: int) -> Outcome:
        job = self._unfinished[number]
        try:
            match job:
                case Infer():
                    return self._infer(job)
                case LoadShared():
                    return self._admit(job)
                case UnloadShared():
                    return self._evict(job)
        except BadJob as error:
            return JobFailed(job=number, cause=str(error), caller_at_fault=True)
        except HandlerFailed as failure:
            return failure.report(number)
        except MemoryError:
            return JobFailed(job=number, cause="the request needs more memory than there is")

    def _infer(self, job: Infer) -> Outcome:
        if self._models[job.model_id].handler:
            self.send([Handling(job=job.job)])
        guard = self._guards.get(job.model_id)  # The loop guards the worker's own model.
        if not guard or guard.is_intact():
            outcome = self._models[job.model_id].infer(job)
            if not guard or guard.is_intact():
                return outcome
        return JobFailed(job=job.job, cause=WEIGHTS_CHANGED)

    def _admit(self, job: LoadShared) -> Outcome:
        before, began = host.private_bytes(os.getpid()), time.perf_counter()
        try:
            with (guard := WeightGuard(job.load)).loading():
                model = TensorModel(with_linked_view(job.load))
                built = time.perf_counter()
                model.warm_up()
        except Exception as error:  # One model's failure must not end the shared worker.
            return JobFailed(job=job.job, cause=plain_message(error))
        self._models[job.model_id], self._guards[job.model_id] = model, guard
        loaded = Loaded(
            private_bytes=max(0, host.private_bytes(os.getpid()) - before),
            phases={"compile": built - began, "warm_up": time.perf_counter() - built},
            engine=job.load.engine,
            signature=model.graph.signature,
        )
        return SharedLoaded(job=job.job, loaded=loaded)

    def _evict(self, job: UnloadShared) -> Outcome:
        if job.model_id in self._models:
            self._models[job.model_id].threads.shutdown()  # Its queued jobs still look it up.
            with self._guards.pop(job.model_id).unloading():
                del self._models[job.model_id]
            host.return_free_memory()
        return Outcome(job=job.job)
