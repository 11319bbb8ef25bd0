"""Readers and writers of labeled datasets, with one module per annotation format."""
