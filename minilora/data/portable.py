"""One chat template that does all that a Format does, for a merged model in other tools."""

import json
from typing import Any

from minilora.data.built_in import BOS
from minilora.data.chat import Format


def portable_template(form: Format) -> str:
    """The run's own template, after steps that add its prompt template, system turn and tools."""
    steps = []
    source = form.source
    bos = form.tokenizer.bos
    prompt_template = form.wording.templates.prompt
    if prompt_template:
        around = prompt_template.around_first_field()
        content = " ~ m.content ~ ".join(map(literal, around))
        turn = f"{{'role': 'user', 'content': {content}}}"  # llama.cpp's Jinja has no dict()
        if bos and around[0].startswith(bos):
            source = source.removeprefix(BOS)
        steps.append(
            "{%- set new = namespace(turns=[]) %}{%- for m in messages %}"
            f"{{%- set m = {turn} if m.role == 'user' else m %}}"
            "{%- set new.turns = new.turns + [m] %}{%- endfor %}{%- set messages = new.turns %}"
        )
    system = form.shared.system or form.wording.system
    if system:
        turn = literal({"role": "system", "content": system})
        steps.append(
            f"{{%- set messages = ([] if messages[0].role == 'system' else [{turn}]) + messages %}}"
        )
    if form.shared.tools:
        steps.append(
            f"{{%- set null = none %}}{{%- set tools = tools or {literal(form.shared.tools)} %}}"
        )
    for name in form.manner.switch if form.shared.thinking else ():
        steps.append(f"{{%- set {name} = {name} if {name} is defined else true %}}")
    return "".join(steps) + source


def literal(value: Any) -> str:
    """Jinja reads JSON, except that it has no null."""
    return json.dumps(value, ensure_ascii=False)
