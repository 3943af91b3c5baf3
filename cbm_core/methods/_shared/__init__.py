"""Code that several methods have in common."""
