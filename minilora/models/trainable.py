"""What can train beside LoRA: whole modules, and the rows of single tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.device import on_device
from minilora.lora import LoRALinear, linears, matching
from minilora.messages import InputError
from minilora.models.decoder import Decoder, bare


class TrainedRows(nn.Module):
    """A frozen embedding or head in which the rows of a few tokens are replaced by trained ones."""

    def __init__(self, base: nn.Module, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base, self.token_ids, self.rows = base, ids, rows  # `ids` is sorted

    def forward(self, x: Tensor) -> Tensor:
        y, ids = self.base(x), on_device(self.token_ids, x.device)
        if x.is_floating_point():  # as a head: [tokens, width] -> [tokens, vocab]
            return y.index_copy_(1, ids, F.linear(x, self.rows.to(x.dtype)))
        place = torch.searchsorted(ids, x).clamp(max=len(ids) - 1)
        return torch.where((ids[place] == x)[:, None], F.embedding(place, self.rows).to(y.dtype), y)

    def dense(self) -> Tensor:
        ids = on_device(self.token_ids, self.rows.device)
        return bare(self).dense().index_copy(0, ids, self.rows.float())


def train_rows(model: Decoder, ids: Sequence[int], master: torch.dtype) -> None:
    """Train the embedding and head rows of these tokens too, starting from what they are now."""
    for path in (model.EMBEDDING, "lm_head") if ids else ():
        module = model.get_submodule(path)
        weight = bare(module).weight
        if weight.requires_grad:
            continue
        if isinstance(module, LoRALinear):
            raise InputError("This adapter has LoRA on the head. Merge it before adding tokens.")
        if path == "lm_head" and model.tied and isinstance(model.embedding, TrainedRows):
            shared = model.embedding
            model.lm_head = TrainedRows(bare(module), shared.token_ids, shared.rows)
            continue
        old = {}
        if isinstance(module, TrainedRows):
            old = dict(zip(module.token_ids, module.rows, strict=True))
        every = sorted({*old, *ids})
        rows = [old.get(i, weight[i]).detach().to(weight.device, master) for i in every]
        model.set_submodule(path, TrainedRows(bare(module), every, nn.Parameter(torch.stack(rows))))


def untrained_tokens(model: Decoder, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose head row is near zero, or nearly another token's.

    A base model has such rows for the chat tokens that it never saw. LoRA leaves them frozen, so
    it could never learn to say one, and its answers would never end.
    """
    weight = bare(model.lm_head).weight.detach()
    if not ids or bare(model.lm_head).weight.requires_grad:
        return []
    rows, norms, distances = weight[list(ids)].float(), [], []
    for chunk in weight.split(4096):  # never a whole fp32 copy
        norms.append(chunk.float().norm(dim=1))
        distances.append(torch.cdist(rows, chunk.float()))
    closest = torch.cat(distances, 1).topk(2, largest=False).values[:, 1]  # the first is itself
    suspect = torch.minimum(rows.norm(dim=1), closest) < 0.1 * torch.cat(norms).median()
    return [token for token, bad in zip(ids, suspect.tolist(), strict=True) if bad]


def unfreeze(model: Decoder, names: Sequence[str], quant: str = "none") -> None:
    """Train whole the modules whose paths end in one of `names`. A tied pair trains as one."""
    paths = [path for path, m in model.named_modules() if list(m.parameters()) and path]
    paths = [path for path in paths if not path.endswith(".base")]
    chosen = matching([*paths, "all"], names, "--unfreeze")
    within = tuple(f"{path}." for path in chosen)
    packed = set(linears(model)) if quant != "none" else set()
    for path in paths:
        module = model.get_submodule(path)
        if "all" not in chosen and not f"{path}.".startswith(within):
            continue
        if isinstance(module, LoRALinear | TrainedRows):
            raise InputError(
                f"{path} has an adapter and is in --unfreeze too. Take it out of one of them; "
                "a full fine-tune is --targets none --unfreeze all."
            )
        if path in packed:
            raise InputError(f"{path} is quantised, so it cannot be unfrozen. Use --quant none.")
        for param in module.parameters(recurse=False):
            param.requires_grad_(True)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}
