"""One file for each command. `run` takes a composed request, from the command line or from Python."""
