"""Concepts from phrases: a vision-language model scores each image against each phrase."""
