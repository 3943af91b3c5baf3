# TRAM whose tower learns from a teacher. Needs privileged columns.
method:
  name: distilled-tram
