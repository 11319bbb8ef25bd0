"""The public verbs: one file each, typed and thin."""
