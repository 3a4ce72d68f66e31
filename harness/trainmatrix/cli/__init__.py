"""The command line: one module for each command. Heavy imports stay inside the commands, so that `plan` is quick."""
