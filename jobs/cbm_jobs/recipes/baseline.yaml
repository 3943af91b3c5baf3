# A backbone and a linear head: what the other methods have to beat.
method:
  name: baseline
