"""One round of local training for a stack of clients, and the hooks that defenses override.

A stack is a (models, size) tensor with one flat weight vector per row.
"""
