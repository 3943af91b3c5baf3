"""`cbm demo` and its synthetic images."""
