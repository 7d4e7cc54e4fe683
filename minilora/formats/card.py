"""The model card. It is meant for the Hub, so it names files and folders but holds no path."""

import re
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

# All that Markdown, a table or HTML could take for markup. Inside a word, `_` is none.
MARKUP = re.compile(r"[^\w .,:;%()/=+'-]|(?<![^\W_])_|_(?![^\W_])")


def without_markup(text: str) -> str:
    return MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)


def model_card(kind: Kind, repo: Repo, facts: dict[str, str]) -> str:
    base = Path(repo.name).name if repo.local else repo.name
    facts = {"Base model": base} | facts
    return CARD.format(
        library=LIBRARIES[kind],
        base_line="" if repo.local else f"base_model: {base}\n",
        title="A fine-tune of" if kind == "model" else "A LoRA adapter for",
        base=without_markup(base),
        option="--model" if kind == "model" else "--adapter",
        table="\n".join(f"| {name} | {without_markup(value)} |" for name, value in facts.items()),
    )
