# A gate hands suspect labels to a network that sees only privileged information.
method:
  name: pi-dual
