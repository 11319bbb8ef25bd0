"""The recipe of the bay classifier. docs/bays.md lists its steps."""
