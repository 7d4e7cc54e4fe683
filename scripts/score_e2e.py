"""BLEU on the E2E NLG test set. It is `evaluate --metric bleu`, for a model of any format.

usage: score_e2e.py testset_w_refs.csv [FILE.toml] [flags of evaluate]
"""

import csv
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

    try:
        with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
            pairs = [(row["mr"], row["ref"]) for row in csv.DictReader(file)]
    except (OSError, KeyError, UnicodeError) as error:
        need = "a CSV file with mr and ref columns"
        print(f"Cannot score {sys.argv[1]} ({error!r}). It needs {need}.", file=sys.stderr)
        return 2
    # An adapter's templates read `mr` and `ref`. A whole model's chat template takes the others.
    rows = [{"mr": mr, "ref": ref, "prompt": mr, "response": ref} for mr, ref in pairs]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as out:
        data = Path(folder, "rows.json")
        data.write_text(json.dumps(rows))
        flags = ["--data", str(data), "--ignore-columns", "others", "--metric", "bleu", "--json"]
        status = minilora(["evaluate", *sys.argv[2:], *flags])
    if status == 0:
        print(f"BLEU {json.loads(out.getvalue())['bleu']:.1f} on {len(dict(pairs))} inputs")
    return status


if __name__ == "__main__":
    sys.exit(main())
