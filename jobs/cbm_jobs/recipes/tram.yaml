# A tower that sees privileged information explains label noise away. Needs privileged columns.
method:
  name: tram
