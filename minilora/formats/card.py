"""The model card. It is meant for the Hub, so it names files and folders but holds no path."""

from pathlib import Path
from typing import Literal

from minilora.system.hub import Repo

CARD = """---
pipeline_tag: text-generation
library_name: {library}
{base_line}---

# {title} {base}

Trained with minilora. Try it with `minilora generate {option} FOLDER`.

| | |
|---|---|
{table}
"""
Kind = Literal["adapter", "custom adapter", "model"]
LIBRARIES = {"adapter": "peft", "custom adapter": "minilora", "model": "transformers"}


def model_card(kind: Kind, repo: Repo, facts: dict[str, str]) -> str:
    base = Path(repo.name).name if repo.local else repo.name
    facts = {"Base model": base} | facts
    return CARD.format(
        library=LIBRARIES[kind],
        base_line="" if repo.local else f"base_model: {base}\n",
        title="A fine-tune of" if kind == "model" else "A LoRA adapter for",
        base=base,
        option="--model" if kind == "model" else "--adapter",
        table="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
    )
