"""The maths of one training step. Start with lora.py.

This folder and errors.py can be copied into any other package. They import only torch and each
other (and bitsandbytes for 4 bits), and they never print, open a file or name a flag.
"""
