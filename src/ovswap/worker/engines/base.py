"""What the worker's loop needs from an engine."""

from abc import ABC, abstractmethod

from ovswap.protocol import Generate, JobFailed, Report, Sampling


class Engine(ABC):
    """An exception from any method ends the worker: a device that failed once is not trusted."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether `step` has work. While false, no thread of the engine may touch memory."""

    @abstractmethod
    def submit(self, job: Generate) -> list[Report]:
        """Accept a job, or report why not."""

    @abstractmethod
    def cancel(self, job: int) -> None:
        """Stop a job without a report. It may have finished already."""

    @abstractmethod
    def step(self) -> list[Report]:
        """Do a short piece of work. An empty result means that nothing moved."""

    def warm_up(self, *, thorough: bool) -> None:
        """The first inference repacks the weights, which is most of a load on a CPU."""
        # A longer prompt also builds the kernels that the first real one would wait for.
        prompt, tokens = (list(range(1, 41)), 2) if thorough else ([1], 1)
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        reports = self.submit(Generate(job=-1, prompt=prompt, sampling=sampling))
        while self.busy:
            reports += self.step()
        for report in reports:
            if isinstance(report, JobFailed):
                raise RuntimeError(report.cause)
