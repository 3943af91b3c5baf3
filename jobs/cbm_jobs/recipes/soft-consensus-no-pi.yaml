# soft-consensus, with all annotators taken as one.
method:
  name: soft-consensus
privileged:
  control: zero
