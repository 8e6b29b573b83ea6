"""A random-weight model for grammars."""

from support.models import transformers
from support.tiny import DECODER, chat_tokenizer, tiny


@tiny
def terse_decoder(folder):
    """Writes white space only where nothing else is allowed. xgrammar allows any amount of it in
    JSON, which other random weights would never leave."""
    library, tokenizer = transformers(), chat_tokenizer(folder)
    model = library.LlamaForCausalLM(library.LlamaConfig(vocab_size=len(tokenizer), **DECODER))
    # No layer writes to the first hidden value, so it stays positive and serves as a bias.
    model.model.embed_tokens.weight.data[:, 0] = 1
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[0] = layer.mlp.down_proj.weight.data[0] = 0
    blank = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).isspace()]
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[blank, 0] = -100
    model.save_pretrained(folder)
    return ["pull", folder, "--weight-format", "int8"]
