# Privileged information models each annotation's loss.
method:
  name: miml-fcn
