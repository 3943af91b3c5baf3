# Features trained with the tower, then a new linear head. Needs privileged columns.
method:
  name: two-step-tram
