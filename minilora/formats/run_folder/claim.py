# SHIM
# ruff: noqa
from typing import Any
from types import SimpleNamespace as Request

from minilora.files import folder
from minilora.files.names import MODEL_NEEDS, weight_names

check_run_names = folder.Folder.check_names


def claim(r: Any) -> Any:
    return folder.claim_run(r.output, (r.model, r.adapter, r.tokenizer), r.overwrite, r.resume)


def replacing_result(r: Any, writer: str, needs: Any) -> Any:
    reads = (r.model, r.adapter, r.tokenizer)
    return folder.replacing_result(r.output, reads, r.overwrite, needs, writer == "merge")
