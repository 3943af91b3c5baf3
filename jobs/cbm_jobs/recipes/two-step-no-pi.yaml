# The baseline's features, then a new linear head: the control for two-step-tram.
method:
  name: two-step-no-pi
