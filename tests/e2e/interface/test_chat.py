"""`ovswap chat` and `ovswap run`, at a terminal and in pipes."""

import os
import re
import subprocess
import sys

import psutil
import pytest
from PIL import Image
from support import models, templates, tiny
from support.hub import local_hub
from support.precision import EXACT
from support.server import ONLY_ON_REQUEST, Server, ask, eventually, is_gone

from ovswap.bench.ports import free_port

if sys.platform != "win32":
    from support.terminal import CTRL_C, CTRL_D, CTRL_J, ENTER, TAB, UP, Terminal

needs_pty = pytest.mark.skipif(sys.platform == "win32", reason="uses a pseudo-terminal")

BRIEF = "--max-tokens", "8", "--temperature", "0"
SPEED = r"\d+ tokens?, [\d.]+ tokens/s, first token [\d.]+ s"
WORDS = [f"word{number}" for number in range(70)]
CODE = [f"x = {number}" for number in range(16)]
ESSAY = "\n\n".join(["# Title", " ".join(WORDS), "\n".join(["```python", *CODE, "```"]), "**End**"])
HOSTILE = "a\x1b[2Jb \x1b]0;title\x07 [red]c[/red] :smile: List<String> &#27;[2J d\u2028e"


def saying(model, text):
    """A model that has no choice about its reply."""
    return {"path": model, "defaults": {"structured_outputs": {"choice": [text]}}}


def without_template(model, folder):
    (models.linked_copy(model, folder) / "chat_template.jinja").unlink()
    (folder / "ovswap.json").unlink()
    return folder


@pytest.fixture(scope="module")
def server(tiny_chat, other_tiny_chat):
    with models.scratch_folder() as home:
        exact = {"path": tiny_chat, "properties": EXACT}
        entries = {
            "Example/chat": exact,
            "Example/twin": exact,
            "Rival/twin": exact,
            "endless": exact | {"defaults": {"ignore_eos": True}},
            "essay": exact | saying(tiny_chat, ESSAY),
            "hostile": exact | saying(tiny_chat, HOSTILE),
            "short": exact | {"contextLength": 160},
            "other": {"path": other_tiny_chat},
            "base": {"path": without_template(tiny_chat, home / "base")},
            "thinker": {
                "path": templates.with_template(tiny_chat, home / "thinker", templates.THINKING),
                "defaults": {"thinking_budget": 4},
            },
            "vision": {"path": tiny.idefics()},
            "embed": {"path": tiny.last_token_embedder(), "task": "embeddings", "pooling": "last"},
        }
        config = {"models": entries, "recordPrompts": True, **ONLY_ON_REQUEST}
        with Server(home, config=config | {"apiKeys": ["unused"]}) as server:
            server.http.headers["x-api-key"] = "unused"
            server.environment = {
                "OVSWAP_LISTEN": str(server.port),
                "OVSWAP_API_KEY": "unused",
                "OVSWAP_HOME": str(home / "client"),
            }
            yield server


def piped(server, *arguments, typed=""):
    return subprocess.run(
        [*models.OVSWAP, *map(str, arguments)],
        input=typed,
        env=os.environ | server.environment | {"PYTHONUTF8": "1", "FORCE_COLOR": ""},
        capture_output=True,
        encoding="utf-8" if isinstance(typed, str) else None,
    )


def chatting(server, model, *options, **terminal):
    opened = Terminal("chat", model, *options, environment=server.environment, **terminal)
    opened.until_prompt()
    return opened


def generations(server):
    """Newest first."""
    return [each for each in server.activity() if each["route"].endswith("completions")]


def last_prompt(server):
    return generations(server)[0]["prompt"]


def questions(server):
    return re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", last_prompt(server), re.DOTALL)


def test_piped_lines_are_remembered_until_they_are_cleared(server):
    first = server.say("chat", "My name is Ada.")
    history = [*ask("My name is Ada."), {"role": "assistant", "content": first}, *ask("Who am I?")]
    reply = server.openai.chat.completions.create(
        model="chat", messages=history, max_tokens=8, temperature=0
    )
    second = reply.choices[0].message.content
    assert second != server.say("chat", "Who am I?")
    typed = "My name is Ada.\nWho am I?\n/clear\n\nMy name is Ada.\n/bye\nUnread"
    assert piped(server, "chat", "chat", *BRIEF, typed=typed).stdout == (
        f"{first}\n{second}\n{first}\n"
    )
    once = piped(server, "chat", "chat", *BRIEF, "My name is Ada.")
    assert once.stdout == f"{first}\n"
    assert once.stderr == "The reply was cut at max_tokens, which is 8.\n"


def test_piped_lines_may_be_quoted_together_and_saved_by_windows(server):
    typed = '/set system Be kind.\r\n"""Zoë\r\n\r\n/bakes"""\r\n'.encode("utf-16")
    assert piped(server, "chat", "chat", *BRIEF, typed=typed).returncode == 0
    assert questions(server) == ["Zoë\n\n/bakes"] and "Be kind." in last_prompt(server)


@pytest.mark.parametrize(
    ("command", "encoding", "prompt"),
    [
        ("run", "utf-8", ["Who is that?"]),
        ("run", "utf-16", ["Who is that?"]),
        ("chat", "cp1252", ["Who is that?"]),
        ("run", "utf-8-sig", []),
    ],
)
def test_a_piped_file_comes_before_the_prompt_in_one_message(server, command, encoding, prompt):
    text = "Zoë Müller bakes bread.\nShe lives in Málaga.\n"
    saved = text.replace("\n", "\r\n").encode(encoding)
    assert piped(server, command, "chat", *prompt, *BRIEF, typed=saved).returncode == 0
    assert questions(server) == [" ".join([text, *prompt])]


def test_a_pipe_gets_the_text_as_it_was_written_and_reasoning_goes_aside(server):
    essay = piped(server, "run", "essay", "Write.", "--verbose")
    assert essay.stdout == f"{ESSAY}\n" and re.match(SPEED, essay.stderr)
    assert piped(server, "run", "hostile", "Write.").stdout == (
        "a\\x1b[2Jb \\x1b]0;title\\x07 [red]c[/red] :smile: List<String> &#27;[2J d\\u2028e\n"
    )
    message = server.chat("thinker", max_tokens=20).choices[0].message
    assert message.content
    thought = piped(server, "run", "thinker", "Say hello.", *BRIEF, "--max-tokens", "20")
    assert thought.stdout == f"{message.content}\n"
    assert thought.stderr.startswith(f"{message.reasoning_content}\n")
    piped(server, "run", "thinker", "Say hello.", *BRIEF, "--no-think")
    assert "<think>" not in last_prompt(server)


def test_json_can_be_demanded(server):
    result = piped(server, "run", "chat", "Hi", "--format", "json", *BRIEF)
    assert result.stdout.lstrip().startswith("{")


def test_a_model_with_no_template_continues_the_text(server):
    expected = server.openai.completions.create(
        model="base", prompt="Once upon", max_tokens=8, temperature=0
    )
    assert piped(server, "run", "base", "Once upon", *BRIEF).stdout == (
        f"{expected.choices[0].text}\n"
    )


def test_files_are_attached_by_an_option_or_by_naming_a_picture(server, tmp_path):
    (notes := tmp_path / "my notes.txt").write_text("Zoë's code is 7391.\r\n", "utf-16")
    Image.new("RGB", (64, 64), "red").save(picture := tmp_path / "red.png")
    assert piped(server, "run", "chat", "Which code?", "-a", notes, *BRIEF).returncode == 0
    assert questions(server) == ["my notes.txt:\n```\nZoë's code is 7391.\n```\n\nWhich code?"]

    def prompt_tokens(*arguments, typed=""):
        assert piped(server, "run", "vision", *arguments, *BRIEF, typed=typed).returncode == 0
        return generations(server)[0]["prompt_tokens"]

    question = f"Describe {picture}"
    unseen = prompt_tokens(typed=question)  # Piped text may be anyone's.
    assert prompt_tokens(question) == prompt_tokens(question, "--attach", picture) > unseen


@pytest.mark.parametrize(
    ("arguments", "typed", "problem"),
    [
        (["chat", "absent"], b"", "there is no model 'absent'"),
        (["run", "twin", "Hi"], b"", "Rival/twin"),
        (["run", "embed", "Hi"], b"", "embed cannot chat, since it is an embedding model"),
        (["run", "chat", "What?"], b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "standard input is not text"),
        (["run", "chat", "What?", "-a", "{picture}"], b"", "Example/chat sees no pictures"),
        (["chat", "chat"], b"/sett top_k 1\nHi\n", "there is no command /sett; did you mean /set?"),
    ],
)
def test_a_mistake_is_one_line_and_reaches_no_model(server, tmp_path, arguments, typed, problem):
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "a.png")
    before = len(generations(server))
    result = piped(server, *(each.format(picture=picture) for each in arguments), typed=typed)
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 1 and problem in line and not result.stdout
    assert len(generations(server)) == before


def test_the_oldest_turns_go_when_the_context_is_full(server):
    typed = "".join(f"Question {number}\n" for number in range(9))
    result = piped(server, "chat", "short", *BRIEF, "--system", "Be kind.", typed=typed)
    assert result.returncode == 0 and "The context was full" in result.stderr
    kept = questions(server)
    assert 1 < len(kept) < 9 and kept == typed.splitlines()[-len(kept) :]
    assert "Be kind." in last_prompt(server)
    assert "prompt is too long" in piped(server, "run", "short", "many words " * 200).stderr


@needs_pty
def test_several_lines_make_one_message_however_they_are_entered(server):
    with chatting(server, "chat", *BRIEF) as chat:
        chat.paste("one\r\n/two\r\n\tthree\r\n")
        chat.enter()
        chat.enter("unmarked\rpaste")
        chat.enter(f"by{CTRL_J}two\x1b{ENTER}keys")
        chat.type(f'"""in{ENTER}')
        chat.until(lambda: chat.text.endswith("..."))
        chat.enter('quotes"""')
        expected = ["one\n/two\n\tthree", "unmarked\npaste", "by\ntwo\nkeys", "in\nquotes"]
        assert questions(server) == expected
        chat.enter(UP)
        assert questions(server) == [*expected, "in\nquotes"]
        chat.type(CTRL_D)
        assert chat.exit_status() == 0
    assert not os.path.exists(server.environment["OVSWAP_HOME"]), "nothing is written to disk"


@needs_pty
def test_ctrl_c_clears_a_line_or_stops_a_reply_and_the_chat_goes_on(server):
    with chatting(server, "endless", "--temperature", "0") as chat:
        chat.type("half typed")
        chat.until_shown("half typed")
        chat.type(CTRL_C)
        chat.until_prompt()
        chat.type(f"Count.{ENTER}")
        chat.until(lambda: len(chat.text.partition("Count.")[2]) > 100)
        chat.type(CTRL_C)
        chat.until_prompt()
        assert re.search(f"{SPEED}\nStopped.", chat.text) and "^C" not in chat.text
        eventually(lambda: generations(server)[0]["status"] == 499)
        chat.enter("/set num_predict 2")
        assert "cut at max_tokens, which is 2" in chat.enter("Again.")
        assert questions(server) == ["Count.", "Again."]
        chat.type(f"/bye{ENTER}")
        assert chat.exit_status() == 0 and not chat.screen.cursor.hidden


@needs_pty
def test_commands_change_the_chat_and_never_reach_the_model(server, tmp_path):
    expected = server.chat("chat", "Hi", max_tokens=5).usage
    with chatting(server, "chat") as chat:
        before = len(generations(server))
        assert "/load MODEL" in chat.enter("/?") and "Ctrl-J" in chat.enter("/help")
        assert "num_predict" in chat.enter("/set")
        assert "did you mean /help?" in chat.enter("/hlep")
        assert "from 0 to 2" in chat.enter("/set temperature 9")
        assert "temperature is 0." in chat.enter("/set parameter temperature 0")
        chat.enter("/set parameter num_predict 5")
        assert len(generations(server)) == before
        assert re.search(f"\n{SPEED}$", chat.enter("Hi"))
        assert generations(server)[0]["completion_tokens"] == expected.completion_tokens == 5
        chat.enter("/set system Answer in French.")
        chat.type(f"/sh{TAB}")
        chat.until_shown(">>> /show")
        shown = chat.enter()
        for fact in "model +Example/chat", "8,192 tokens", "Answer in French.", "max_tokens +5":
            assert re.search(fact, shown)
        chat.enter("/set quiet")
        assert "tokens/s" not in chat.enter(f"{tmp_path} is full")
        assert questions(server) == ["Hi", f"{tmp_path} is full"]
        chat.enter("/clear")
        chat.enter("/absent/program crashes")
        assert questions(server) == ["/absent/program crashes"]
        assert last_prompt(server).startswith("<|im_start|>system\nAnswer in French.")


@needs_pty
def test_another_model_takes_the_conversation_over_and_a_switch_is_shown(server):
    with chatting(server, "chat", *BRIEF) as chat:
        assert "switch" not in chat.enter("First.")
        assert "cannot chat" in chat.enter("/load embed")
        assert "there is no model" in chat.enter("/load absent")
        listed = chat.enter("/list")
        assert re.search("Example/chat +resident, in this chat", listed) and "embed" not in listed
        chat.type(f"/load ot{TAB}")
        chat.until_shown(">>> /load other")
        assert "other is ready" in chat.enter() and "Loading other" in chat.received
        assert "Loading" not in chat.text
        server.change("unload", "other")
        shown = chat.enter("Second.")
        record = generations(server)[0]
        assert shown.endswith(f"(switch {record['switch_seconds']:.2f} s)")
        assert record["model"] == "other" and questions(server) == ["First.", "Second."]


@needs_pty
def test_files_that_are_dragged_in_are_attached(server, tmp_path):
    (notes := tmp_path / "my notes.txt").write_text("The code is 7391.")
    (program := tmp_path / "program").write_bytes(b"\x7fELF\0\0")
    Image.new("RGB", (64, 48), "red").save(picture := tmp_path / "my red.png")
    with chatting(server, "chat", *BRIEF, columns=200) as chat:
        assert "only named" in chat.enter(f"What is '{notes}' for?")
        assert "7391" not in last_prompt(server)
        chat.type("Read ")
        chat.paste(f"'{notes}' ")
        assert "Attached my notes.txt (1 line)" in chat.enter("please")
        assert questions(server)[1].endswith("7391.\n```\n\nRead my notes.txt please")
        before, escaped = len(generations(server)), str(picture).replace(" ", "\\ ")
        assert "neither text nor a picture" in chat.enter(f"/attach {program}")
        assert "Example/chat sees no pictures" in chat.enter(f"{escaped} What is this?")
        chat.enter("/load vision")
        assert "Attached my red.png (64 by 48 pixels)" in chat.enter(escaped)
        assert len(generations(server)) == before
        chat.enter("What is this?")
        assert "<image>" in last_prompt(server)
        assert "earlier ones are left out" in chat.enter("/load chat")
        chat.enter("And now?")
        assert questions(server)[-2:] == ["What is this?", "And now?"]


@needs_pty
def test_a_reply_taller_than_the_screen_is_there_once_with_whole_words(server):
    with chatting(server, "essay", columns=37, rows=10) as chat:
        shown = chat.enter("Write.").splitlines()
        assert shown[1:3] == ["Title", ""]
        code = shown.index(CODE[0])
        assert " ".join(shown[3:code]).split() == WORDS
        assert shown[code : code + len(CODE) + 2] == [*CODE, "", "End"]
        assert re.fullmatch(f"{SPEED}.*", " ".join(shown[code + len(CODE) + 2 :]))
        assert "\x1b[1mEnd" in chat.received


@needs_pty
def test_what_a_model_writes_stays_text_and_its_reasoning_is_dim(server):
    with chatting(server, "hostile", columns=120) as chat:
        assert chat.enter("Write.").splitlines()[1] == (
            "a\\x1b[2Jb \\x1b]0;title\\x07 [red]c[/red] :smile: List<String> &#27;[2J d\\u2028e"
        )
        assert not chat.screen.title
        reasoning = server.chat("thinker", "Hi").choices[0].message.reasoning_content
        for entry in "/clear", "/load thinker", "/set temperature 0", "/set max_tokens 8", "Hi":
            chat.enter(entry)
        assert f"\x1b[2m{reasoning.split()[0]}" in chat.received
        chat.enter("/set nothink")
        chat.enter("Hi")
        assert not last_prompt(server).endswith("<think>\n")


@needs_pty
def test_a_chat_outlives_its_server(tiny_chat, serve):
    config = {"models": {"chat": {"path": tiny_chat, "defaults": {"ignore_eos": True}}}}
    config |= {"recordPrompts": True}
    server = serve(config=config)
    with Terminal("chat", "chat", environment={"OVSWAP_LISTEN": str(server.port)}) as chat:
        chat.until_prompt()
        chat.type(f"Count.{ENTER}")
        chat.until(lambda: len(chat.text.partition("Count.")[2]) > 100)
        server.process.kill()
        chat.until_shown("the connection to the server broke during the reply")
        chat.until_prompt()
        assert "no ovswap answers" in chat.enter("Hello?")
        server = serve(config=config, port=server.port)
        chat.enter("/set max_tokens 2")
        chat.enter("Again.")
        assert questions(server) == ["Count.", "Again."]


@pytest.fixture
def hub(tiny_chat, home):
    folder = models.linked_copy(tiny_chat, home / "chat")
    with local_hub({"Example/chat": folder}, home / "hf") as hub:
        hub.folder = folder
        yield hub


@needs_pty
def test_a_pull_through_a_server_is_one_line_that_ctrl_c_cancels(hub, serve, home):
    with (hub.folder / "padding.data").open("wb") as file:
        file.truncate(60 << 20)  # The hub stops at 50 MiB, until it is let go on.
    hub.flowing.clear()
    server = serve("serve", environment=hub.environment)
    environment = {"OVSWAP_LISTEN": str(server.port), "OVSWAP_HOME": str(home)}
    with Terminal("run", "Example/chat", environment=environment) as run:
        run.until(lambda: re.search(r"\d+%", run.text))
        assert len(run.text.splitlines()) == 1
        run.type(CTRL_C)
        assert run.exit_status() == 130
    assert server.http.get("/api/pulls").json()["pulls"][0]["state"] == "cancelled"
    for name in "Example/absent", "llama3.2":
        failed = models.run_ovswap(home, "run", name, "Hi", "--server", server.port)
        errors = [line for line in failed.stderr.splitlines() if not line.startswith("  ")]
        assert failed.returncode == 1 and len(errors) == 1
        assert failed.stderr.count(errors[0].removeprefix("ovswap: ")) == 1


@needs_pty
def test_run_serves_a_short_name_without_the_hub_until_its_terminal_closes(hub, home):
    assert models.run_ovswap(home, "pull", "Example/chat", **hub.environment).returncode == 0
    hub.requests.clear()
    settings = {"OVSWAP_LISTEN": str(free_port()), "OVSWAP_HOME": str(home)}
    with Terminal("run", "chat", *BRIEF, environment=hub.environment | settings) as run:
        run.until_prompt()
        assert "Example/chat is ready" in run.text and "tokens/s" in run.enter("Hi")
        started = psutil.Process(run.process.pid).children(recursive=True)
    assert started and not hub.requests
    eventually(lambda: all(map(is_gone, started)))
