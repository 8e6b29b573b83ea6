"""python -m ovswap.tools.tokenizer_ir FOLDER TARGET INPUTS: make the IR of a folder's tokenizer."""

import sys
from pathlib import Path

from ovswap.system import host


def main() -> None:
    host.die_with_parent()
    sys.modules["torch"] = None  # type: ignore[assignment]  # Not needed, and slow to import.
    import openvino as ov
    from openvino_tokenizers import convert_tokenizer
    from transformers import AutoTokenizer

    folder, target, inputs = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    models = convert_tokenizer(source, with_detokenizer=True, number_of_inputs=inputs)
    for name, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        ov.save_model(model, target / f"openvino_{name}.xml")


main()
