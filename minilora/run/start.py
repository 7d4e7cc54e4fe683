"""A planned run gets its weights and its optimiser, fresh or from a checkpoint."""

LIKE_A_CONTROL_TOKEN = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<mask>|<2mass>|\[@BOS@\]")

def load_base(model: Decoder, description: Description, device: Device, world: World, progress: Json) -> Loaded:
    config = description.config
    loaded = Loaded(model, description)
    tune_allocator(keep_freed=False)
    torch.manual_seed(config.seed)  # Each A is drawn as its base's weight arrives.
    for layer in loaded.read_weights(device, DTYPES[config.master_dtype]):
        if world.sharded:
            shard(layer, device)
    base = {"commit": description.commit, "fingerprint": loaded.base_fingerprint, "config": description.architecture}
    check_base(progress, base)
    progress["base"] = base
    return loaded


def add_token_rows(model: Decoder, description: Description, examples: Examples, progress: Json) -> list[int]:
    """Train the rows of new tokens, and of any that the base never learnt. It returns their ids."""
    config = description.config
    tokenizer = description.tokenizer
    # Tokens that an adapter brings are not new: it has their rows already.
    new = description.new_ids if config.tokenizer or config.add_tokens else range(0)
    if not ("weights" in progress or config.dry_run):
        said = examples.trained_ids().difference(new)
        added = [token["id"] for token in tokenizer.added.values()]
        progress["untrained"] = untrained_tokens(model, [token for token in added if token in said])
    if progress["untrained"]:
        chose("token rows", tokenizer.decode(progress["untrained"]), "trained too: the base never learnt them")
    if new:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
        used = examples.used_ids()
        absent = [tokenizer.decode([token]) for token in new if token not in used]
        if absent:
            note(f"The new tokens {listed(absent)} are in no training example, so are not learnt.")
        spelt = {tokenizer.decode([token]) for token in new} - tokenizer.special.keys()
        for text in sorted(filter(LIKE_A_CONTROL_TOKEN.fullmatch, spelt)):
            note(
                f"llama.cpp and Ollama take {text} for a control token by its spelling, and leave "
                "it out of every answer. To serve it there, spell it like <cmd>."
            )
    ids = [*new, *progress["untrained"]]
    train_tokens(model, ids, DTYPES[config.master_dtype])
    return ids


def finish_loading(loaded: Loaded, plan: Plan, device: Device, world: World, progress: Json) -> Objective:
    """Get the model ready to step, and start the objective, which this returns."""
    model = loaded.model
    description = loaded.description
    if world.sharded:
        shard(model, device, is_root=True)
    empty_cache(device.kind)  # Loading leaves blocks of sizes that no step asks for.
    count_parameters(model)
    if description.plugins.layer and world.size > 1:
        for param in trainable(model).values():  # An SVD need not be the same on every machine.
            dist.broadcast(param.data, src=0)

    # Two needs for memory show only now that the weights are there.
    before = memory_in_use(device.kind)
    objective = start_objective(loaded, progress)
    of_objective = max(world.gather(memory_in_use(device.kind) - before))
    if of_objective > 0.02 * GIB:  # It has loaded something, such as a teacher.
        plan.footprint.fixed["objective"] = of_objective
    if progress["untrained"]:
        plan.footprint.train_tokens()
    if progress["untrained"] or "objective" in plan.footprint.fixed:
        note("The loaded run needs more memory than could be seen beforehand, so it is planned again.")
        choose_split(plan, description.config, progress["split"])
        check_fits(plan, description, device)
    model.checkpointing = plan.recomputed / plan.layers
    if description.config.compile:
        compile_layers(model)
    return objective




def count_parameters(model: Decoder) -> tuple[int, int]:
    """How many train, and how many there are. A quantised layer counts as its whole matrix."""
    total = sum(param.numel() for param in model.parameters())
    for module in model.modules():
        if isinstance(module, QuantLinear):
            total += module.in_features * module.out_features - module.packed.numel()
    trained = sum(param.numel() for param in trainable(model).values())
    chose("parameters", f"{trained:,} trainable of {total:,}", f"{trained / total:.2%}")
    return trained, total


def start_objective(loaded: Loaded, progress: Json) -> Objective:
    """It sees the model before any checkpoint is loaded, so it sees the same on a resume."""
    config = loaded.description.config
    objective = loaded.description.plugins.objective
    if config.objective == "dpo":
        objective = DPO(config.beta)
    if not objective:
        return Objective()
    if progress["start_weights"]:
        restore_weights(loaded.model, progress["start_weights"])
    elif config.adapter:  # Its folder may be trained further meanwhile, so the checkpoint keeps it.
        for name, tensor in changing_weights(loaded.model).items():
            progress["start_weights"][name] = tensor.detach().to("cpu", copy=True)
    objective.start(loaded)
    return objective


def choose_optimizer(loaded: Loaded, has_token_rows: bool) -> torch.optim.Optimizer:
    config = loaded.description.config
    make = loaded.description.plugins.optimizer
    params = trainable(loaded.model)
    lr = float(config.lr)
    if not make:
        rates = row_rates(loaded.model, lr) if has_token_rows and not config.old_tokens else {}
        for rate in rates.values():
            chose("token rate", f"{rate:.2g}", "their rows start from nothing, and must catch up")
        return make_optimizer(params.values(), lr, config.optimizer, config.weight_decay, rates)

    optimizer = make(dict(params), lr)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"{plugin_name(make)} returned a {type(optimizer).__name__}. It must return a "
            "torch.optim.Optimizer."
        )
    stepped = {param for group in optimizer.param_groups for param in group["params"]}
    if stepped.difference(params.values()):
        raise InputError(
            f"{plugin_name(make)} optimises tensors that it was not given, and no checkpoint would "
            "hold those. Make them parameters of a custom layer."
        )
    if len(stepped) < len(params):
        note(f"Warning: {plugin_name(make)} leaves out {len(params) - len(stepped):,} tensors. They stay as they are.")
    return optimizer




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


