# The tower, tested with zeros for its privileged information.
method:
  name: zero-imputation
