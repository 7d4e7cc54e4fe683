"""Is minilora right and fast on this machine? It needs no network, and writes a report.

It exits with 0 only if every check that ran has passed.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (auto)")
    parser.add_argument("--output", metavar="FILE.md", help="also write the report to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace what is at --output")
    parser.add_argument(
        "--only",
        nargs="+",
        type=str.lower,
        default=[""],
        metavar="TEXT",
        help="checks with any TEXT in their name",
    )
    parser.add_argument(
        "--minutes", type=float, default=8, help="after this long, skip the rest (8)"
    )
    return parser.parse_args(arguments)


def check(options: argparse.Namespace) -> int:
    from minilora.errors import InputError
    from minilora.files.folder import claim_file, write_file
    from minilora.run.processes import choose_device
    from minilora.system.terminal import note
    from scripts.checks import report
    from scripts.checks.common import Bench
    from scripts.checks.listing import all_checks

    path = None
    if options.output is not None:
        path = claim_file(options.output, "--output", options.overwrite)
    device = choose_device(options.device)
    checks = [one for one in all_checks(device) if any(text in one.name for text in options.only)]
    for text in options.only:
        if not any(text in one.name for one in checks):
            kinds = ", ".join(dict.fromkeys(one.name.split(":")[0] for one in all_checks(device)))
            raise InputError(
                f"No check has {text!r} in its name. Each starts with one of: {kinds}."
            )
    head = report.heading(device)
    results = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for result in report.run_checks(checks, Bench(device, Path(folder)), options.minutes):
            results.append(result)
            note(f"[{len(results)}/{len(checks)}] {result.status:<8}{result.name}: {result.detail}")
    text = report.page(head, results)
    if path:
        write_file(path, text)
    print(text, end="")
    return int(any(result.status == "FAILED" for result in results))


def main(arguments: Sequence[str] | None = None) -> int:
    from minilora.errors import InputError

    try:
        return check(parse(arguments))
    except InputError as error:
        print(f"check_device: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        remedy = "`python scripts/quickstart.py` sets up .venv; then use its Python"
        print(f"check_device: {error.name} is not installed. {remedy}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ncheck_device: interrupted, so there is no report.", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    sys.exit(main())
