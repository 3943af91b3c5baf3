# The baseline with a head that models label noise.
method:
  name: heteroscedastic
