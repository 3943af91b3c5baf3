# A student of the baseline: the control for distill.
method:
  name: distill-no-pi
