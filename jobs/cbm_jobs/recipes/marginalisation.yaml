# The tower, averaged over privileged information drawn from the training rows.
method:
  name: marginalisation
