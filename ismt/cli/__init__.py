"""The `ismt` command: argument parsing only. Heavy imports wait until a command runs."""
