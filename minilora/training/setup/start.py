"""A planned run gets its weights and its optimiser, fresh or from a checkpoint."""

import re
from dataclasses import replace
from itertools import compress

import torch

from minilora.core.adapt import trainable
from minilora.data.row import listed
from minilora.errors import InputError
from minilora.loading.loaded import Loaded
from minilora.loading.skeleton import fill_layers, open_base
from minilora.models.decoder import Decoder
from minilora.models.tokens import train_tokens, untrained_tokens
from minilora.system.gpu_memory import empty_cache, memory_in_use
from minilora.system.memory import GIB, tune_allocator
from minilora.system.messages import chose, note
from minilora.training.checkpoint import Progress
from minilora.training.new_tokens import row_rates
from minilora.training.optim import built_in_optimizer, custom_optimizer
from minilora.training.plan import Plan
from minilora.training.report import count_parameters
from minilora.training.setup.decide import Setup
from minilora.training.setup.fit import Budget, advice, does_not_fit, plan_memory
from minilora.training.setup.resume import check_base
from minilora.training.state import TrainState, changing_weights, restore_weights

LIKE_A_CONTROL_TOKEN = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<mask>|<2mass>|\[@BOS@\]")


def start(setup: Setup, budget: Budget, plan: Plan) -> tuple[Loaded, TrainState, Plan]:
    tune_allocator(keep_freed=False)
    loaded = load_weights(setup)
    model = loaded.model
    if not setup.saved_state:
        setup.progress.untrained = find_untrained_tokens(setup)
    add_trained_tokens(setup)
    setup.world.shard_root(model, setup.device)
    empty_cache(setup.device.kind)  # Loading leaves blocks of sizes that no step asks for.
    count_parameters(model)
    params = trainable(model)
    if setup.plugins.layer:
        setup.world.copy_from_first(list(params.values()))

    # The objective sees the model before any checkpoint is loaded, so it sees the same on a resume.
    before = memory_in_use(setup.device.kind)
    if setup.plugins.has_objective and setup.config.adapter:
        keep_start(setup.progress, model)
    setup.plugins.objective.start(loaded)
    objective_bytes = memory_in_use(setup.device.kind) - before
    plan = revise_plan(setup, budget, plan, max(setup.world.gather(objective_bytes)))

    model.train()
    model.checkpointing = plan.checkpointing
    if setup.config.compile:
        compile_layers(model)
    scaler = torch.amp.GradScaler(setup.device.kind, enabled=setup.precision.needs_scaler)
    scaler.scale(torch.zeros((), device=model.device))  # This sets it up on a rank with no rows.
    state = TrainState(model, make_optimizer(setup, params), scaler, plan.micro_tokens)
    if setup.saved_state:
        state.load_state_dict(setup.saved_state)
        setup.saved_state.clear()
        note(f"Resuming after step {state.step:,} of {setup.hyper.steps:,}.")
    tune_allocator(keep_freed=setup.device.kind != "cpu" or plan.keeps_freed_memory)
    return loaded, state, plan


def keep_start(progress: Progress, model: Decoder) -> None:
    """The adapter's folder may be trained further meanwhile, so the checkpoint keeps its start."""
    if progress.start_weights:
        restore_weights(model, progress.start_weights)
        return
    for name, tensor in changing_weights(model).items():
        progress.start_weights[name] = tensor.detach().to("cpu", copy=True)


def load_weights(setup: Setup) -> Loaded:
    description = setup.description
    skeleton = setup.skeleton
    base = open_base(description)
    torch.manual_seed(setup.config.seed)  # Each A is drawn as its base's weight arrives.
    for layer in fill_layers(skeleton, description, base, setup.device, setup.precision.master):
        setup.world.shard(layer, setup.device)
    fingerprint = base.fingerprint()
    identity = {
        "commit": description.repo.commit,
        "fingerprint": fingerprint,
        "config": description.architecture,
    }
    check_base(setup.progress.origin, description.repo.name, identity)
    setup.progress.origin.base = identity
    return Loaded(skeleton.model, description, fingerprint, skeleton.adapter.replaced)


def new_token_ids(setup: Setup) -> range:
    """Tokens that an adapter brings are not new: it has their rows already."""
    if setup.config.tokenizer or setup.config.add_tokens:
        return setup.description.new_ids
    return range(0)


def tokens_to_learn(setup: Setup) -> list[int]:
    return [*new_token_ids(setup), *setup.progress.untrained]


def find_untrained_tokens(setup: Setup) -> list[int]:
    """The special tokens in the answers that the base never learnt."""
    targets = set(compress(setup.examples.ids, setup.examples.trained))
    targets -= set(new_token_ids(setup))
    added = [token["id"] for token in setup.description.tokenizer.spec["added_tokens"]]
    return untrained_tokens(setup.skeleton.model, [token for token in added if token in targets])


def add_trained_tokens(setup: Setup) -> None:
    new = new_token_ids(setup)
    untrained = setup.progress.untrained
    if new:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
        used = set(setup.examples.ids)
        absent = [setup.description.tokenizer.decode([token]) for token in new if token not in used]
        if absent:
            note(f"The new tokens {listed(absent)} are in no training example, so are not learnt.")
        tokenizer = setup.description.tokenizer
        spelt = {tokenizer.decode([token]) for token in new} - tokenizer.special.keys()
        for text in sorted(filter(LIKE_A_CONTROL_TOKEN.fullmatch, spelt)):
            note(
                f"llama.cpp and Ollama take {text} for a control token by its spelling, and leave "
                "it out of every answer. To serve it there, spell it like <cmd>."
            )
    if untrained:
        names = " ".join(setup.description.tokenizer.decode([token]) for token in untrained)
        chose("token rows", names, "trained too: the base never learnt them")
    train_tokens(setup.skeleton.model, tokens_to_learn(setup), setup.precision.master)


def revise_plan(setup: Setup, budget: Budget, plan: Plan, objective_bytes: int) -> Plan:
    """Two needs show only once the weights are there."""
    footprint = budget.footprint
    if objective_bytes > 0.02 * GIB:  # It has loaded something, such as a teacher.
        footprint = replace(footprint, fixed=footprint.fixed | {"objective": objective_bytes})
    if setup.progress.untrained:  # Backward now goes all the way down to the embedding.
        footprint = replace(footprint, first_trained_layer=0, whole_logits=True)
    if footprint == budget.footprint:
        return plan
    note("The loaded run needs more memory than could be seen beforehand, so it is planned again.")
    plan = plan_memory(setup, replace(budget, footprint=footprint))
    if not plan.fits:
        raise does_not_fit(setup, plan, advice(budget))
    return plan


def make_optimizer(setup: Setup, params: dict[str, torch.nn.Parameter]) -> torch.optim.Optimizer:
    config = setup.config
    lr = setup.hyper.lr
    if setup.plugins.optimizer:
        return custom_optimizer(setup.plugins.optimizer, params, lr)
    rates = {}
    if tokens_to_learn(setup) and not config.old_tokens:
        rates = row_rates(setup.skeleton.model, lr)
    if rates:
        shown = " and ".join(f"{rate:.2g}" for rate in rates.values())
        chose("token rate", shown, "their rows start from nothing, and must catch up")
    tensors = list(params.values())
    return built_in_optimizer(config.optimizer, tensors, lr, config.weight_decay, rates)


def compile_layers(model: Decoder) -> None:
    """All but attention, which depends on the rows. The rest sees only a number of tokens."""
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=model.device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"--compile does not work here ({cause}). Drop it.") from None
    for layer in model.layers:
        for module in layer.children():
            is_attention = hasattr(module, "head_dim")
            if not is_attention:
                module.compile(dynamic=True)
