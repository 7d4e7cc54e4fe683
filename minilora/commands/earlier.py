"""A run that goes on from another can unlearn its task, which the new rows would not show."""

import io
from contextlib import redirect_stderr

from minilora.commands.rows_to_score import rows_held_out
from minilora.errors import InputError
from minilora.loading.loaded import Loaded
from minilora.system.messages import note
from minilora.training.evaluation import evaluate_means
from minilora.training.objective import Objective
from minilora.training.past_run import run_of
from minilora.training.plan import Plan
from minilora.training.plugins import Plugins
from minilora.training.scoring import held_out_scores
from minilora.training.setup.decide import Setup
from minilora.training.setup.goals import held_out_scoring, metrics_of


def earlier_scores(
    setup: Setup, loaded: Loaded, plan: Plan
) -> dict[str, tuple[float | None, float]]:
    """The figures of the earlier run's held-out rows, as it logged them and as they are now."""
    option = "adapter" if setup.config.adapter else "model"
    weights = getattr(setup.config, option)
    run = run_of(weights)
    rows = None
    if run:
        try:
            with redirect_stderr(io.StringIO()):  # It would read as if of this run's rows.
                rows = rows_held_out(run, {option: weights}, Plugins(family=setup.plugins.family))
        except InputError:
            note(f"{run.folder} has no held-out rows that can still be found, to score them again.")
    world = setup.world
    if not all(world.gather(bool(rows))):  # Another machine may not have the files.
        return {}
    assert run and rows
    plugins = run.origin().settings.get("plugins") or {}
    now = {}
    if not rows.plugins.has_objective and "objective" not in plugins:  # Its loss is the plain one.
        now = evaluate_means(loaded.model, Objective(), rows.examples, plan.micro_tokens, world)
    metrics = metrics_of(rows.plugins, rows.description.config)
    scoring = held_out_scoring(metrics, rows.examples, rows.description)
    if scoring:
        now |= held_out_scores(loaded, scoring, setup.config.batch_size, world)
    step = run.step_of(weights)
    then = next((one for one in run.history if one["step"] == step and "eval_loss" in one), {})
    return {name: (then.get(f"eval_{name}"), value) for name, value in now.items()}
