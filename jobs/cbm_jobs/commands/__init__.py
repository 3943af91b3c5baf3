"""The commands' arguments and output. Each imports its job when called, so that help and mistakes come at once."""
