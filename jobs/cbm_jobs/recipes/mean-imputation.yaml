# The tower, tested with the training mean of its privileged information.
method:
  name: mean-imputation
