"""python -m ovswap.programs.tokenizer_ir FOLDER TARGET: make the IR of a folder's tokenizer."""

import sys
from pathlib import Path

from ovswap.system import host


def main() -> None:
    host.die_with_parent()
    sys.modules["torch"] = None  # type: ignore[assignment]  # Not needed, and slow to import.
    import openvino as ov
    from openvino_tokenizers import convert_tokenizer
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    from ovswap.model_files.tokenizer_definition import read_tokenizer_definition

    folder, target = sys.argv[1], Path(sys.argv[2])
    if Path(folder, "tokenizer.json").exists():
        source = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    else:  # Its class may be the model's own code, so it is read as the front reads it.
        backend = Tokenizer.from_str(read_tokenizer_definition(Path(folder)))
        source = PreTrainedTokenizerFast(tokenizer_object=backend)  # type: ignore[no-untyped-call]
    models = convert_tokenizer(source, with_detokenizer=True)
    for name, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        ov.save_model(model, target / f"openvino_{name}.xml")


main()
