# Trains on what each image's labels, their annotators' records and held-out predictions make likely.
method:
  name: soft-consensus
