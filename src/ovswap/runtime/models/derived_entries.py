"""Entries that use another's worker: adapters, and other names with their own defaults."""

from dataclasses import replace

from ovswap.chat.template_profile import TemplateProfile
from ovswap.config.spec import ServedName
from ovswap.errors import ModelUnavailable, OvswapError
from ovswap.protocol.text import Adapter
from ovswap.runtime.models.catalog import Entry
from ovswap.runtime.models.model import Model
from ovswap.runtime.models.scan import Scan
from ovswap.runtime.planning.planner import WorkerPlan
from ovswap.store.adapters import check_fits, with_adapter
from ovswap.store.files import marks_in
from ovswap.store.retrieval import check_retrieval


def plan_for(served: ServedName, plan: WorkerPlan) -> WorkerPlan:
    """A worker's plan as one of its names uses it. A parser's wrong name fails here, early."""
    check_retrieval(served.worker.options, plan.facts)
    TemplateProfile().overridden(served.options.tool_parser, served.options.reasoning_parser)
    return replace(plan, context_cap=served.context_length)


def derived_entry(scan: Scan, host: Entry) -> Entry:
    """It follows its host through every reload, new version and failure."""
    models = {each: _guest(scan, each) for each in host.models}
    return Entry(
        models[host.newest],
        models[host.served],
        host.last_good and models[host.last_good],
        {number: models[each] for number, each in host.versions.items()},
    )


def _guest(scan: Scan, host: Model) -> Model:
    spec, own, plan = replace(scan.spec, worker=host.spec.worker), scan.default, host.worker_plan
    try:
        if own.problem or plan is None:
            raise ModelUnavailable(own.problem or host.problem)
        plan = plan_for(spec, plan)
        if own.adapter and not plan.load.capabilities.takes_adapters:
            why = plan.engine_reason if plan.facts.task == "text" else "it is no text model"
            raise ModelUnavailable(
                f"an adapter needs the paged engine, which {host.name} does not use because {why}"
            )
        if own.adapter:
            check_fits(own.adapter, host.name, plan.facts)
            plan = replace(plan, facts=with_adapter(plan.facts, own.adapter))
    except OvswapError as error:
        return Model(spec, host.files, problem=str(error))
    adapter = own.adapter and Adapter(str(own.folder), own.adapter.stamp + marks_in(own.identity))
    return replace(host, spec=spec, plan=plan, adapter=adapter)
