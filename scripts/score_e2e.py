"""BLEU on the E2E NLG test set. It is short for `evaluate --metric bleu` with E2E's columns.

usage: score_e2e.py testset_w_refs.csv [FILE.toml] [flags of evaluate]
"""

import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path


def main() -> int:
    if len(sys.argv) < 3:
        print(__doc__)
        return 0 if "--help" in sys.argv else 2
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from minilora.cli import main as minilora

    flags = [*sys.argv[2:], "--data", sys.argv[1], "--response-template", "{ref}"]
    if not any(
        flag.startswith(("--adapter", "--prompt-template")) or flag.endswith(".toml")
        for flag in flags
    ):
        # A whole model has its prompt's format in its chat template.
        flags += ["--prompt-template", "{mr}", "--chat-template", "model"]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as out:
        predictions = Path(folder, "predictions.jsonl")
        flags += ["--metric", "bleu", "--predictions", str(predictions), "--json"]
        status = minilora(["evaluate", *flags])
        if status:
            return status
        inputs = {json.loads(line)["prompt"] for line in predictions.read_text().splitlines()}
    print(f"BLEU {json.loads(out.getvalue())['bleu']:.1f} on {len(inputs)} inputs")
    return 0


if __name__ == "__main__":
    sys.exit(main())
