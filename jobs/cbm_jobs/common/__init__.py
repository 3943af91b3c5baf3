"""What the features share: the command line, the terminal, tables and figures."""
