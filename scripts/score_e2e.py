"""BLEU on the E2E NLG test set: greedy answers, lower-cased, against all references.

usage: score_e2e.py testset_w_refs.csv [FILE.toml] [flags of generate]
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path


def references(path: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    with open(path, encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            found[row["mr"]].append(row["ref"])
    return found


def answers(inputs: list[str], flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        # An adapter's template reads `mr`; a whole model's chat template takes `prompt`.
        rows = [{"mr": text, "prompt": text} for text in inputs]
        (data := Path(folder, "inputs.json")).write_text(json.dumps(rows))
        command = [sys.executable, str(Path(__file__).with_name("generate.py")), *flags]
        result = subprocess.run([*command, "--data", data, "--json"], stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(result.returncode)
    return [" ".join(json.loads(line)["response"].split()) for line in result.stdout.splitlines()]


def main() -> int:
    if len(sys.argv) < 3:
        print(__doc__)
        return 0 if "--help" in sys.argv else 2
    try:
        import sacrebleu

        wanted = references(sys.argv[1])
    except (ImportError, OSError, KeyError) as error:
        need = "`pip install sacrebleu`, and a CSV file with mr and ref columns"
        print(f"Cannot score {sys.argv[1]} ({error!r}). It needs {need}.", file=sys.stderr)
        return 2
    streams = list(zip_longest(*wanted.values()))  # None where an input has fewer references
    score = sacrebleu.corpus_bleu(
        answers(list(wanted), sys.argv[2:]), streams, lowercase=True
    ).score
    print(f"BLEU {score:.1f} on {len(wanted)} inputs")
    return 0


if __name__ == "__main__":
    sys.exit(main())
