"""A small, fast LoRA and QLoRA trainer in plain PyTorch."""
