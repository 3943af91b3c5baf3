# TRAM with heteroscedastic heads. Needs privileged columns.
method:
  name: het-tram
