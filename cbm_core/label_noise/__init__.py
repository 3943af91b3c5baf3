"""Which labels are wrong, and what they should be. docs/noisy-labels.md has the method."""
