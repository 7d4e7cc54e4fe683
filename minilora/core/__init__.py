"""The maths of one training step. Start with lora.py.

core/, models/, training/ and errors.py are the trainer. They can be copied into any package: they
import only torch, bitsandbytes, safetensors and each other, and they print nothing.
"""
