"""Two rows at once, each on half of the cores.

A narrow model's products are small. Cores that share one wait for each other at its end, and then
for Python to start the next. With rows of their own they never wait.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from minilora.core.adapt import trainable
from minilora.core.batch import Batch, Example, make_batch
from minilora.training.objective import Objective


class TwoAtOnce(Objective):
    """The usual loss, for a model that draws no random numbers: threads would race for them."""

    def __init__(self) -> None:
        self.helper = ThreadPoolExecutor(1)  # It lasts, so that its memory need not be paged again.

    def loss(self, model: Any, batch: Batch) -> Tensor:
        usual_loss: Any = super().loss
        if len(batch.examples) != 2 or not torch.is_grad_enabled():
            return usual_loss(model, batch)
        params = list(trainable(model).values())
        threads = torch.get_num_threads()

        def of_row(example: Example) -> list[Tensor]:
            torch.set_num_threads(threads // 2)
            loss = usual_loss(model, make_batch([example]))
            # backward() would add to .grad in any order, and so round differently in each run.
            return [loss.detach(), *torch.autograd.grad(loss, params)]

        second = self.helper.submit(of_row, batch.examples[1])
        try:
            loss, *gradients = map(Tensor.add, of_row(batch.examples[0]), second.result())
        finally:
            second.exception()  # This waits. Even after an error, the helper must not work on.
            torch.set_num_threads(threads)

        def hand_over(scale: Tensor) -> None:
            torch.autograd.backward(params, [gradient.mul_(scale) for gradient in gradients])

        # The loop scales the loss and calls backward(), which only has to scale these too.
        loss.requires_grad_().register_hook(hand_over)
        return loss
