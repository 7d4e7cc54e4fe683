"""The machine: its device, its memory, its files, its terminal and the Hub."""
