"""Reading a layer's window or ALiBi from its mask, at the sizes of real models."""

import openvino as ov
import pytest
from support import masked_decoder

from ovswap.protocol.loading import Load
from ovswap.worker.text.attention.check import PagedCheck, StatefulCheck
from ovswap.worker.text.attention.patterns import Pattern, read_attention


def order_for(home, kind, span, context=131072):
    folder = masked_decoder.write(home / kind, kind, span)
    return Load(path=str(folder), engine="paged", device="CPU", kv_tokens=1, max_length=context)


@pytest.mark.parametrize("kind", ["window", "prompt_window"])
@pytest.mark.parametrize("span", [8, 512, 2047, 4096, 100_000])
def test_a_window_is_found_to_the_token_and_only_in_its_layer(home, kind, span):
    order = order_for(home, kind, span)
    result = PagedCheck(order).run()
    assert list(result.mends.values()) == [Pattern(span)]
    assert result.loses_window == bool(StatefulCheck(order).run().mends) == (kind != "window")


@pytest.mark.parametrize(("kind", "span"), [("causal", 0), ("window", 4096), ("chunks", 8192)])
def test_what_never_shows_within_the_context_is_no_difference(home, kind, span):
    assert PagedCheck(order_for(home, kind, span, context=4096)).difference() is None


@pytest.mark.parametrize("span", [1000, 8192])
def test_chunks_are_not_taken_for_a_window(home, span):
    assert "neither causal" in PagedCheck(order_for(home, "chunks", span)).run().problem


def test_alibi_is_not_taken_for_a_window_where_it_hides_far_tokens(home):
    model = ov.Core().read_model(f"{order_for(home, 'alibi', 0).path}/openvino_model.xml")
    patterns = [layer.pattern() for layer in read_attention(model, 131072).layers.values()]
    assert set(patterns) == {Pattern(slopes=(0.25, 0.03125)), Pattern()}
