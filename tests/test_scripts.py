import shutil
import subprocess
import sys

import pytest
import tiny


def test_the_e2e_scorer_uses_every_reference(train, tmp_path):
    said = "The Oak is a pub"
    data = tiny.write_rows(tmp_path / "e2e.jsonl", [{"mr": mr, "ref": said} for mr in "ab"])
    run = train(data=data, prompt_template="{mr}\\n", response_template="{ref}", steps=80)
    (tmp_path / "test.csv").write_text(f"mr,ref\na,no\na,{said.upper()}\nb,{said}\n")
    command = [sys.executable, tiny.ROOT / "scripts/score_e2e.py", "test.csv", "--adapter", run]
    assert subprocess.check_output(command, text=True) == "BLEU 100.0 on 2 inputs\n"


@pytest.mark.slow
def test_the_benchmark_really_runs_the_other_checkout(model, data, tmp_path):
    shutil.copytree(tiny.ROOT / "minilora", tmp_path / "other/minilora")
    with open(tmp_path / "other/minilora/cli.py", "a") as file:
        file.write("open('other ran', 'w').close()\n")
    script = tiny.ROOT / "scripts/benchmark.py"
    command = [sys.executable, script, "--model", model(), "--data", data]
    command += ["--batch-size", "4", "--rounds", "1", "--checkout", "other", "--peers"]
    table = subprocess.check_output(command, text=True)
    assert "| minilora in other |" in table and table.count("| 0.00% |") == 2
    assert (tmp_path / "other ran").exists()
