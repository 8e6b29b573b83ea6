"""The GPU plugin's test in the quick tier: one chat, with the default settings."""

from e2e.gpu import models, rig


def test_a_chat_on_the_paged_engine_gives_the_cpus_text(home):
    folder, question = models.int4_decoder(), models.QUESTIONS[0]
    entries = {"gpu": {"path": folder}, "cpu": {"path": folder, **rig.EXACT_CPU}}
    with rig.GpuServer(home, {"models": entries}) as server:
        text = server.say("gpu", question, max_tokens=models.TOKENS)
        status = server.models()["gpu"]
        assert (status["device"], status["engine"]) == ("GPU", "paged") and server.programs("gpu")
        assert text == server.say("cpu", question, max_tokens=models.TOKENS)
        assert len(text) >= models.TOKENS
