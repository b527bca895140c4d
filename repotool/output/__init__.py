"""How every command shows things: output formats, the terminal, progress and `--help`."""
