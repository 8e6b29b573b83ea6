import pytest

from ovswap.config.formats import read_config
from ovswap.config.names import parse_address, parse_model_argument
from ovswap.config.quantities import parse_size
from ovswap.config.values import merge_similar_warnings
from ovswap.errors import ConfigError

CONFIG = """\
memoryBudget: 8GiB
maxResident: 1
maxWait: 2.5
models:
  1.10: &usual
    source: OpenVINO/Qwen3-4B-int4-ov
    ttl: 5m
    aliases: [gpt-4o]
  café:
    path: my models\\modèle
    pin: yes
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    config = read(tmp_path, CONFIG.replace("\n", newline), encoding)
    first, second = config.models
    assert (config.policy.memory_budget, config.policy.max_wait) == (8 << 30, 2.5)
    assert (first.name, first.worker.ttl, first.aliases) == ("1.10", 300, ("gpt-4o",))
    assert (second.name, second.worker.path, second.worker.pin) == (
        "café",
        tmp_path / "my models/modèle",
        True,
    )
    assert not config.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("maxResident: many", "line 1, maxResident: expected a whole number"),
        ("\nmemoryBudget: 8", "line 2, memoryBudget: '8' needs a unit"),
        ("models:\n  a:\n    path: x\n    ttl: soon", "line 4, models.a.ttl"),
        ("models:\n  a:\n    pth: x", "line 2, models.a: needs"),
        ("models:\n  a:\n    source: ../../etc", "line 3, models.a.source: not a hub id"),
        ("models:\n\ta: 1", "line 2: YAML is indented with spaces"),
        ('models:\n  a:\n    path: "C:\\models"', "line 3: .* single quotes"),
        ("models:\n  a: {path: x}\n  a: {path: y}", "line 3, models.a: already set on line 2"),
        ("models: [a]", "line 1, models: expected a mapping"),
        ("version: 2", "upgrade"),
        ("a: &a [*a]", "more than"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}"):
        read(tmp_path, text)


def test_an_unknown_key_is_a_warning_with_the_nearest_known_one(tmp_path):
    (warning,) = read(tmp_path, "max_resident: 1").warnings
    assert "line 1, max_resident: unknown key; did you mean 'maxResident'?" in warning


def test_sizes():
    assert [parse_size(text) for text in ("1.5GiB", "512 mb", "4Gi", "0")] == [
        3 << 29,
        512_000_000,
        4 << 30,
        0,
    ]


def test_model_arguments(tmp_path):
    folder = tmp_path / "a=b"
    folder.mkdir()
    assert parse_model_argument(f"{folder}/").name == "a=b"
    assert parse_model_argument(f"chat={folder}").path == folder
    assert parse_model_argument("org/m:1=org/m").name == "org/m:1"
    with pytest.raises(ConfigError, match="neither a folder nor a hub id"):
        parse_model_argument("./missing")


def test_addresses():
    assert [parse_address(text) for text in (":80", "80", "[::1]:80", "localhost:80")] == [
        ("0.0.0.0", 80),
        ("127.0.0.1", 80),
        ("::1", 80),
        ("localhost", 80),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shape: (1,x)", "'x' is not a size"),
        ("batchSize: '5:2'", "'5:2' is not a size"),
        ("layout: N-C", "is not a layout"),
        ("versions: {newest: 1}", "expected one of 'latest'"),
        ("colorFormat: NV12:RGB", "'NV12' is not one of rgb, bgr"),
    ],
)
def test_a_mistake_in_a_tensor_key_is_located(tmp_path, line, message):
    (tmp_path / "config.yaml").write_text(f"models:\n  a:\n    path: x\n    {line}\n")
    with pytest.raises(ConfigError, match=f"line 4, models.a.*{message}"):
        read_config(tmp_path / "config.yaml")


def test_a_hint_is_a_near_spelling_or_nothing(tmp_path):
    config = read(tmp_path, "models:\n  a: {path: x, temperature: 1, sytemPrompt: Hi}")
    first, second = config.warnings
    assert first.endswith("unknown key") and second.endswith("did you mean 'systemPrompt'?")


@pytest.mark.parametrize(
    ("keys", "base"),
    [
        ("systemPrompt: Hi, aliases: [c], maxTokens: 5, contextLength: 99", "a"),
        ("defaults: {top_k: 1}", "a"),
        ("device: GPU", None),
        ("ttl: 5m", None),
        ("handler: h.py", None),
    ],
)
def test_entries_share_a_worker_only_if_it_would_be_the_same(tmp_path, keys, base):
    text = f"models:\n  a: {{path: x}}\n  b: {{path: x, {keys}}}"
    assert [each.base for each in read(tmp_path, text).models] == [None, base]
    assert not any(each.base for each in read(tmp_path, f"shareWorkers: no\n{text}").models)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{base: chta}", "did you mean 'chat'"),
        ("{base: b}", "expected the name of an entry"),
        ("{path: x, adapter: y}", "an adapter needs 'base'"),
    ],
)
def test_a_mistaken_base_is_named(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, f"models:\n  chat: {{path: x}}\n  b: {entry}")


def test_a_warning_that_every_entry_causes_is_given_once(tmp_path):
    entries = "".join(f"  m{at}.1: {{path: x{at}, compat: 1, odd{at}: 1}}\n" for at in range(3))
    first, *others = merge_similar_warnings(read(tmp_path, f"models:\n{entries}").warnings)
    assert first.endswith("m0.1.compat: has no effect (and 2 more like it)") and len(others) == 3


@pytest.mark.parametrize(
    ("address", "source", "revision"),
    [
        ("https://huggingface.co/org/name", "org/name", None),
        ("hf.co/org/name:Q8_0", "org/name:Q8_0", None),
        ("https://huggingface.co/org/name/tree/main?library=x", "org/name", None),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F1/onnx", "org/name", "refs/pr/1"),
        ("https://huggingface.co/org/name/discussions", "org/name", None),
        ("https://huggingface.co/o/n/resolve/v2/m.Q4_0.gguf?download=true", "o/n:m.Q4_0", "v2"),
        ("https://huggingface.co/o/n/blob/main/F16/m-F16-00001-of-00002.gguf", "o/n:m-F16", None),
    ],
)
def test_a_pasted_address_names_its_model(address, source, revision):
    spec = parse_model_argument(address)
    assert (spec.name, spec.source, spec.conversion.revision) == (source, source, revision)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apikeys: [k]", "line 1, apikeys: unknown key; did you mean 'apiKeys'"),
        ("api_key: k", "did you mean 'apiKeys'"),
        ("adminKey: k", "did you mean 'adminKeys'"),
        ("models:\n  a:\n    path: x\n    apiKeys: [k]", "line 4, .* at the top level"),
        ("models:\n  a:\n    path: x\n    defaults:\n      apiKeys: [k]", "at the top level"),
    ],
)
def test_keys_that_would_be_ignored_are_an_error(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, text)


def test_prompts_keep_their_spaces_and_an_entry_adds_to_its_bases(tmp_path):
    text = (
        'models:\n  a: {path: a, prompts: {query: "query: ", document: ""}}\n'
        '  b: {base: a, prompts: {document: "Résumé:\\n"}}\n'
    )
    first, second = read(tmp_path, text).models
    assert first.options.prompts == {"query": "query: ", "document": ""}
    assert second.options.prompts == {"query": "query: ", "document": "Résumé:\n"}


@pytest.mark.parametrize("prompts", ["{query: }", "{query: {query: }}", "{query: [a]}"])
def test_a_prompt_that_is_no_text_is_refused(tmp_path, prompts):
    with pytest.raises(ConfigError, match=r"line 2, models.a.prompts.query: expected a text in"):
        read(tmp_path, f"models:\n  a: {{path: a, prompts: {prompts}}}\n")
