# TRAM with a wider tower and a random vector for each annotation. Needs privileged columns.
method:
  name: tram-plus-plus
