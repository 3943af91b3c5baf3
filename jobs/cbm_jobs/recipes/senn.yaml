# A self-explaining network, which invents its own concepts.
method:
  name: senn
