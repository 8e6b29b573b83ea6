"""What a worker is told for a load, and what the log is told after it."""

import msgspec

from ovswap.config.quantities import show_size
from ovswap.protocol.loading import Load, Loaded
from ovswap.runtime.models.model import Model
from ovswap.runtime.planning.storage import storage_for


def load_order(
    model: Model, *, is_prewarm: bool, restore_latest_conversation: bool, job_follows: bool
) -> Load | None:
    """None for a command."""
    if (worker_plan := model.worker_plan) is None:
        return None
    return msgspec.structs.replace(
        worker_plan.load,
        storage=storage_for(worker_plan.storage, worker_plan.facts.weight_bytes),
        is_prewarm=is_prewarm,
        restore_latest_conversation=restore_latest_conversation,
        job_follows=job_follows,
    )


def account_of_load(model: Model, report: Loaded) -> str:
    phases, engine, worker_plan = report.phases, report.engine, model.worker_plan
    timings = ", ".join(f"{name.replace('_', ' ')} {each:.2f}" for name, each in phases.items())
    if report.mapped_bytes:
        timings += f"; {show_size(report.mapped_bytes)} of weights stay in their file"
    if not (worker_plan and worker_plan.facts.task == "text"):
        return f" ({timings})"
    reason = report.fallback_cause or worker_plan.engine_reason
    return f" ({timings}); it uses the {engine} engine, because {reason}"
