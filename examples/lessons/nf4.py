"""What does NF4 store, and how much does it lose?

QLoRA (Dettmers et al., 2023) keeps each frozen weight as a 4-bit code: the number of one of 16
levels. Each block of 64 weights also has a scale. We write that out, and try it on a real matrix.

Look for what the blocks gain, and what the spacing of the levels gains. The last column is the
control: NF4 is made for bell-shaped weights, so it should lose on evenly spread ones.
"""

import drawing
import torch
from torch import Tensor

import minilora
from minilora.core import quant

MODEL = "smollm2-135m"
MATRIX = "model.layers.15.mlp.up_proj.weight"
BLOCK = 64  # how many weights share a scale
EVEN_LEVELS = torch.linspace(-1, 1, 16)


def nf4_levels() -> Tensor:
    """Quantiles of a normal distribution: 7 below zero, zero itself, and 8 above it."""
    quantile = torch.distributions.Normal(0.0, 1.0).icdf
    last = 1 - (1 / 30 + 1 / 32) / 2  # The quantile of 1 is infinite, so QLoRA stops short of it.
    below = quantile(torch.linspace(1 - last, 0.5, 8))[:-1]
    from_zero = quantile(torch.linspace(0.5, last, 9))
    levels = torch.cat([below, from_zero])
    return levels / levels.max()  # [16], from -1 to 1


def quantise(weight: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """All that is stored: a code for each weight, and the largest magnitude of each block."""
    blocks = weight.reshape(-1, block)  # [blocks, block]
    absmax = blocks.abs().amax(dim=1, keepdim=True)  # [blocks, 1]
    scaled = blocks / absmax  # Now every weight lies between -1 and 1, as the levels do.
    distances = (scaled[:, :, None] - levels).abs()  # [blocks, block, 16]
    codes = distances.argmin(dim=2)  # [blocks, block]
    return codes, absmax


def written_out(weight: Tensor, levels: Tensor, block: int) -> tuple[Tensor, int]:
    """The matrix as it is rebuilt, and the bits that were stored for it."""
    codes, absmax = quantise(weight, levels, block)
    rebuilt = (levels[codes] * absmax).view_as(weight)  # [out, in]
    return rebuilt, 4 * codes.numel() + 32 * absmax.numel()


def in_minilora(weight: Tensor, kind: str) -> tuple[Tensor, int]:
    """The same from minilora. Its NF4 packs two codes in a byte, and rounds the scales too."""
    layer = quant.quantize(weight, kind)
    stored = [*layer.parameters(), *layer.buffers()]
    return layer.dense(), 8 * sum(tensor.nbytes for tensor in stored)


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)
    model = minilora.load(model_name, dtype="fp32", device="cpu").model
    weight = model.get_parameter(MATRIX)
    levels = nf4_levels()

    codes, absmax = quantise(weight, levels, BLOCK)
    print(f"The first weights of {MATRIX}. Their block's scale is {absmax[0, 0]:.3f}.\n")
    print("weight   code    level   level * scale")
    for value, code in zip(weight[0, :4], codes[0, :4], strict=True):
        print(f"{value:6.3f} {code:6} {levels[code]:8.3f} {levels[code] * absmax[0, 0]:15.3f}")

    formats = {
        "NF4, one scale for all": lambda w: written_out(w, levels, w.numel()),
        f"even grid, blocks of {BLOCK}": lambda w: written_out(w, EVEN_LEVELS, BLOCK),
        f"NF4, blocks of {BLOCK}": lambda w: written_out(w, levels, BLOCK),
        "minilora's nf4": lambda w: in_minilora(w, "nf4"),
        "minilora's int8": lambda w: in_minilora(w, "int8"),
    }
    bell_shaped = torch.randn_like(weight)
    evenly_spread = torch.empty_like(weight).uniform_(-1, 1)
    print("\nThe error is |rebuilt - W| / |W|, for that matrix and for two random ones.\n")
    print(f"{'':24}  bits a weight      real    normal   uniform")
    for name, round_trip in formats.items():
        errors = ""
        for matrix in (weight, bell_shaped, evenly_spread):
            rebuilt, bits = round_trip(matrix)
            errors += f"{(rebuilt - matrix).norm() / matrix.norm():10.2%}"
        print(f"{name:24} {bits / weight.numel():14.2f}{errors}")

    used = torch.bincount(codes.flatten(), minlength=16) / codes.numel()
    print(f"\nEach of NF4's levels stands for {used.min():.1%} to {used.max():.1%} of the weights.")
    draw(weight.reshape(-1, BLOCK) / absmax, levels)


def draw(scaled: Tensor, levels: Tensor) -> None:
    bins = 81
    percents = 100 * scaled.histc(bins, min=-1, max=1) / scaled.numel()
    centres = (torch.arange(bins) + 0.5) * 2 / bins - 1
    histogram = {"the weights": list(zip(centres.tolist(), percents.tolist(), strict=True))}
    x = drawing.Axis("weight / largest magnitude in its block", [-1, -0.5, 0, 0.5, 1])
    y = drawing.from_zero("% of the weights in a bin", percents.max().item())
    panels = []
    for title, marks in (("NF4", levels), ("An even grid", EVEN_LEVELS)):
        lines = {"the 16 levels": marks.tolist()}
        panels.append(drawing.chart(title, x, y, histogram, lines, filled=True))
    drawing.save("nf4", *panels)


if __name__ == "__main__":
    main()
