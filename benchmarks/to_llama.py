"""Converts a slice with llama.cpp's own converter, which would otherwise ask for a tokenizer.

python -m benchmarks.to_llama LLAMA_CPP SLICE
"""

import subprocess
import sys
from pathlib import Path
from unittest import mock


def gguf_of(llama_cpp: Path, checkpoint: Path) -> Path:
    """Beside the checkpoint, unless it is there."""
    if not (target := checkpoint.with_suffix(".gguf")).exists():
        subprocess.run([sys.executable, "-m", __name__, llama_cpp, checkpoint], check=True, stdout=sys.stderr)
    return target


def main() -> None:
    llama_cpp, checkpoint = map(Path, sys.argv[1:])
    sys.path = [str(llama_cpp / "gguf-py"), str(llama_cpp), *sys.path]
    import convert_hf_to_gguf

    def only_a_size(model) -> None:
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
        model.gguf_writer.add_tokenizer_model("none")

    flags = [str(checkpoint), "--outtype=q8_0", f"--outfile={checkpoint.with_suffix('.gguf')}"]
    with (
        mock.patch("conversion.deepseek.DeepseekV4Model.set_vocab", only_a_size),
        mock.patch("conversion.glm.GlmMoeDsaModel.set_vocab", only_a_size),
        mock.patch("sys.argv", ["convert_hf_to_gguf", *flags]),
    ):
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main()
