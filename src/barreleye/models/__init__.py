"""Backbones, necks, heads, label assignment and the registry of model families."""
