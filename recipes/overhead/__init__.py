"""The training recipe of `overhead` and `overhead-large`. docs/overhead.md has the commands."""
