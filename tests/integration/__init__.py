"""Tests with real servers, all on loopback."""
