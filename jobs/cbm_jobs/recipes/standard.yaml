# The joint model's architecture, trained on the label alone. Needs concepts, for its width.
method:
  name: standard
