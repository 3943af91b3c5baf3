"""Commands that run on a cluster: what they need, and how they get there."""
