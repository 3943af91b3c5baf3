"""Finds an object and its parts from a few clicked images, and reads each concept at its part."""
