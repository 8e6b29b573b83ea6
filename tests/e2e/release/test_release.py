"""What worked with a release, and what it stored, still works. `record.py` made the answers."""

import json

import pytest
from e2e.release.replay import Release, continue_prompt, differences, start

RELEASE = Release("0.1.0")
CORRECTIONS = {
    # The reply is cut short, and OpenAI then marks its message as well as the response.
    "POST /v1/responses.body.output[0].status is 'incomplete', not 'completed'",
}


@pytest.fixture
def recorded(home):
    RELEASE.unpack(home)
    return json.loads(RELEASE.answers_file.read_bytes())


def assert_alike(expected, actual):
    pairs = zip(expected, actual, strict=True)
    changes = {each for old, new in pairs for each in differences(old, new, old["case"])}
    assert not changes - CORRECTIONS


@pytest.mark.long
def test_commands_give_what_they_gave(home, recorded):
    assert_alike(recorded["commands"], RELEASE.command_answers(home))


@pytest.mark.long
def test_commands_take_the_flags_that_they_took(home, recorded):
    assert_alike(recorded["flags"], RELEASE.flag_answers(home))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "native" else pytest.mark.long)
        for name in RELEASE.cases["servers"]
    ],
)
def test_config_files_and_requests_give_what_they_gave(home, recorded, name):
    assert_alike(recorded[name], RELEASE.server_answers(home, name))


def test_stored_conversations_are_restored(home, recorded):
    stored = RELEASE.cases["stored"]
    with start(home, stored) as server:
        replies = [continue_prompt(server, name, stored["prompt"]) for name in ("exact", "usual")]
    assert replies[0]["choices"][0]["text"] == recorded["restored"]
    for usage in (reply["usage"] for reply in replies):
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
