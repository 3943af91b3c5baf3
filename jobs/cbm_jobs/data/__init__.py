"""Packing, inspecting and relabelling data sets."""
