"""Download or convert a model, and publish it in a repository."""

import shutil
from dataclasses import replace
from pathlib import Path

from ovswap.config import home
from ovswap.config.spec import Conversion, ModelSpec
from ovswap.errors import ModelUnavailable, StoreError
from ovswap.model_files.adapter_files import CONFIG_FILE as ADAPTER_CONFIG
from ovswap.store import hub
from ovswap.store.adapters import inspect_adapter
from ovswap.store.conversion import (
    check_exporter,
    convert,
    convert_gguf,
    converter_environment,
    plan_export,
)
from ovswap.store.environments import Environment
from ovswap.store.failed_pulls import Attempt
from ovswap.store.files import file_identity
from ovswap.store.fit import check_fit
from ovswap.store.gguf_files import is_gguf
from ovswap.store.inspection import ModelFacts
from ovswap.store.originals import fetch_embedder_files, keep_card
from ovswap.store.outline import fetch_outline
from ovswap.store.preflight import check_original, check_ready_made, naming, will_serve
from ovswap.store.progress import print_status
from ovswap.store.records import (
    RECORD_FILE,
    Record,
    amend_record,
    followed_ref,
    read_record,
    write_record,
)
from ovswap.store.repository import (
    Repository,
    converts_on_demand,
    hub_id_of,
    inspect_default_version,
)
from ovswap.store.tasks import detect_task
from ovswap.store.voice_files import HubVoice, download_voice, voice_in

ALREADY_STORED = "is already stored"

_GGUF_TASKS = ("text", "rerank", "tensors")
"""Those that can be served from a language model's logits."""


def pull(
    spec: ModelSpec,
    repository: Repository,
    *,
    again: bool = False,
    beside: bool = False,
    if_stored: str = ALREADY_STORED,
) -> Path:
    """Download or convert the model unless it is there, and give the folder to serve.

    A copy of another format or revision is replaced, unless the new one is to go `beside` it.
    `if_stored` is what is said of a copy that is taken without asking the hub.
    """
    repository, wanted = repository.store_for(spec), spec.conversion
    if spec.path and converts_on_demand(spec):
        file_identity(spec.path)  # Samples it, which a listing does not.
    is_in_cache = repository.root == home.library_conversions_folder()
    if (model_id := repository.stored_id(spec)) is None:
        return repository.locate(spec)

    def is_stored() -> bool:
        is_first = repository.locate(spec) == repository.folder(model_id)
        return not again and (beside or is_first) and not repository.needs_pull(spec)

    if is_stored() and (beside or not wanted.revision):
        _fetch_missing_pooling(spec, repository)
        return _use_stored(spec, repository.locate(spec), if_stored, beside=beside)
    remote = None if spec.path else hub.look_up(model_id, wanted.revision)
    with repository.working_on(model_id) as work_folder:
        if remote and wanted.revision and not again:
            # The branch or tag may be of a commit that is stored, or may have moved on from one.
            spec = replace(spec, conversion=replace(wanted, revision=remote.revision))
        if is_stored():
            shutil.rmtree(work_folder, ignore_errors=True)
            _record_ref(repository.locate(spec), wanted.revision, follows=not beside)
            verdict = up_to_date_with(wanted.revision) if remote else if_stored
            return _use_stored(spec, repository.locate(spec), verdict, beside=beside)
        old = read_record(repository.folder(model_id))
        if not (beside or old.get("is_extra")):
            spec = _with_previous_options(spec, old)
        finished, source = work_folder / "model", str(spec.path or model_id)
        attempt = Attempt(repository, model_id, work_folder)
        with attempt.cleaning_up():
            record = {"source": source, **_fetch(spec, remote, attempt, finished)}
            record |= {"refs": [wanted.revision]} if wanted.revision else {}
            if beside and (wanted.revision or (wanted.weight_format and "weight_format" in record)):
                record["is_extra"] = True
            if beside and "weight_format" not in record and _shows_its_task(finished, source):
                record.pop("task", None)  # One name's choice must not bind others with this source.
            _check_fetched(spec, finished, record)
            folder = repository.publish(model_id, finished, record)
    if spec.path and (is_gguf(spec.path) or is_in_cache):
        for store in {repository, Repository(home.gguf_folder())}:
            for other, place in store.folders().items():  # Made of the file before it changed.
                if hub_id_of(other) != model_id and read_record(place).get("source") == source:
                    store.remove(other)
    print_status(f"{spec.path or model_id} is ready")
    return folder


def repair(spec: ModelSpec, repository: Repository) -> Path:
    """Make the stored copy again in its place, of the same commit and in the same format."""
    repository, model_id = repository.store_for(spec), repository.stored_id(spec)
    if model_id is None or not (folder := repository.locate(spec)).joinpath(RECORD_FILE).exists():
        raise StoreError(f"ovswap did not pull {spec.path or spec.source}, so it cannot repair it")
    old, copy_id = read_record(folder), repository.id_at(folder)
    remote = None if spec.path else hub.look_up(model_id, old.get("revision"))
    spec, source = _with_previous_options(spec, old), str(spec.path or model_id)
    with repository.working_on(copy_id) as work_folder:
        finished, attempt = work_folder / "model", Attempt(repository, copy_id, work_folder)
        with attempt.cleaning_up():
            record = {"source": source, **_fetch(spec, remote, attempt, finished)}
            record |= {"refs": old["refs"]} if "refs" in old else {}
            _check_fetched(spec, finished, record)
            repository.publish(copy_id, finished, record)
            if old.get("is_extra"):  # Any sooner, and it would be published beside itself.
                amend_record(folder, {"is_extra": True})
    return folder


def up_to_date_with(ref: str | None) -> str:
    return "is up to date" if ref in (None, "main") else f"is up to date with {ref}"


def _fetch(
    spec: ModelSpec, remote: hub.HubModel | None, attempt: Attempt, finished: Path
) -> Record:
    """Make the model in `finished`, and give the fields for its record."""
    record: Record = {"revision": remote and remote.revision}
    record |= {"task": spec.task} if spec.task else {}
    if remote and spec.is_adapter and not remote.is_adapter:
        raise StoreError(f"{remote.id} is not a LoRA adapter; a whole model goes in 'source'")
    if remote and (voice := voice_in(remote)):
        _fetch_voice(spec, voice, attempt, finished)
    elif remote.is_gguf if remote else spec.path and is_gguf(spec.path):
        _fetch_gguf(spec, remote, attempt, finished)
    elif remote and remote.is_ready_made:
        _fetch_ready_made(spec, remote, attempt, finished)
    else:
        record |= _fetch_and_convert(spec, remote, attempt, finished)
    return record


def _check_fetched(spec: ModelSpec, finished: Path, record: Record) -> None:
    write_record(finished, record)  # Its task may depend on this.
    with naming(finished, record["source"]):
        check_usable(spec, finished)


def _shows_its_task(folder: Path, name: str) -> bool:
    try:
        return bool(detect_task(folder, name))
    except ModelUnavailable:
        return False


def check_usable(spec: ModelSpec, folder: Path) -> ModelFacts | None:
    """Raises ModelUnavailable if files are missing or damaged. An adapter has no facts."""
    if (folder / ADAPTER_CONFIG).exists():
        inspect_adapter(folder)
        return None
    return inspect_default_version(spec, folder)


def _fetch_missing_pooling(spec: ModelSpec, repository: Repository) -> None:
    if spec.source and repository.lacks_pooling(spec):
        with repository.working_on(spec.source) as work_folder:
            if fetched := fetch_embedder_files(folder := repository.locate(spec), spec.source):
                amend_record(folder, {}, also_written=fetched)
            shutil.rmtree(work_folder, ignore_errors=True)


def _record_ref(folder: Path, ref: str | None, *, follows: bool) -> None:
    """Record a branch or tag, so that a server that is given it need not ask the hub again."""
    record = read_record(folder)
    if ref and ref != (followed := followed_ref(record) or "main"):
        refs = [ref if follows else followed, *record.get("refs", ()), ref]
        amend_record(folder, {"refs": list(dict.fromkeys(refs))})


def _use_stored(spec: ModelSpec, folder: Path, verdict: str, *, beside: bool) -> Path:
    record = read_record(folder)
    if record.get("is_extra") and not beside:
        amend_record(folder, {"is_extra": False})
    is_fixed = spec.conversion.weight_format and not record.get("weight_format")
    why = ", and was not converted here, so it keeps its weight format" if is_fixed else ""
    print_status(f"{spec.path or spec.source} {verdict}{why}")
    return folder


def _with_previous_options(spec: ModelSpec, record: Record) -> ModelSpec:
    """An update keeps the weight format, vocoder and task of the copy that it replaces."""
    weight_format = spec.conversion.weight_format or record.get("weight_format")
    conversion = replace(spec.conversion, weight_format=weight_format)
    if conversion.vocoder == Conversion.vocoder:
        conversion = replace(conversion, vocoder=record.get("vocoder", Conversion.vocoder))
    return replace(spec, conversion=conversion, task=spec.task or record.get("task"))


def _fetch_voice(spec: ModelSpec, voice: HubVoice, attempt: Attempt, finished: Path) -> None:
    if spec.task not in (None, "speech", "tensors"):
        raise StoreError(f"{spec.source} is a voice, so it cannot serve the {spec.task} task")
    downloads = attempt.downloads = attempt.work_folder / "voice"
    check_fit(voice, None, attempt.work_folder, will_serve(spec.task or "speech"))
    download_voice(voice, downloads, finished, speaks=spec.task != "tensors")


def _fetch_ready_made(
    spec: ModelSpec, remote: hub.HubModel, attempt: Attempt, finished: Path
) -> None:
    attempt.downloads = finished
    use = check_ready_made(spec, remote, fetch_outline(remote, finished))
    if spec.conversion.weight_format:
        print_status(f"{spec.source} is ready-made, so it keeps the weight format that it has")
    check_fit(remote, None, attempt.work_folder, use)
    attempt.has_begun = True
    hub.download(remote, finished)
    fetch_embedder_files(finished, remote.id)


def _fetch_and_convert(
    spec: ModelSpec, remote: hub.HubModel | None, attempt: Attempt, finished: Path
) -> Record:
    if remote:
        remote = replace(remote, with_code=spec.conversion.trust_remote_code)
        source, converter = _fetch_original(spec, remote, attempt)
    else:
        assert spec.path is not None
        source = spec.path
        print_status(f"{source}: {will_serve(plan_export(source, spec).task, source)}")
        converter = converter_environment()
    attempt.has_begun, name = True, str(spec.path or spec.source)
    print_status(f"Converting {name} to OpenVINO IR")
    with naming(source, name):
        plan = convert(source, finished, spec, converter)
    keep_card(finished, source, remote)
    record: Record = {"weight_format": plan.weight_format, "task": plan.task}
    vocoder = spec.conversion.vocoder
    return record if vocoder == Conversion.vocoder else record | {"vocoder": vocoder}


def _fetch_original(
    spec: ModelSpec, remote: hub.HubModel, attempt: Attempt
) -> tuple[Path, Environment]:
    """Gives the folder of its weights, and their converter. The cheapest checks come first."""
    downloads = attempt.downloads = attempt.work_folder / "original"
    outline, cached = fetch_outline(remote, downloads), hub.cached_original(remote)
    plan = check_original(spec, remote, outline)
    use = will_serve(plan.task, outline)
    check_fit(remote, plan.weight_format, attempt.work_folder, use, is_cached=cached is not None)
    converter = converter_environment()
    if cached:
        return cached, converter
    print_status("Asking the converter whether it can export this model")
    with naming(outline, remote.id):
        converter = check_exporter(outline, plan, converter)
    attempt.has_begun = True
    hub.download(remote, downloads)
    return downloads, converter


def _fetch_gguf(
    spec: ModelSpec, remote: hub.HubModel | None, attempt: Attempt, finished: Path
) -> None:
    if spec.conversion.weight_format:
        print_status(f"{spec.name} is a GGUF file, so it keeps the weight format that it has")
    downloads = attempt.work_folder / "gguf"
    if remote:
        attempt.downloads = downloads
        if spec.task not in (None, *_GGUF_TASKS):
            raise StoreError(
                f"{remote.id} is a GGUF language model, so it cannot serve the {spec.task} task; "
                "pull the original model instead"
            )
        hub.check_gguf(remote)
        check_fit(remote, None, attempt.work_folder, will_serve(spec.task or "text"))
    attempt.has_begun = True
    file = hub.download_gguf(remote, downloads) if remote else spec.path
    assert file is not None
    print_status(f"Converting {file.name} to OpenVINO IR")
    with naming(downloads, spec.name):
        convert_gguf(file, finished)
