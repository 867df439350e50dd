"""Programs on top of the engine: the command, batch files and compile reports."""
