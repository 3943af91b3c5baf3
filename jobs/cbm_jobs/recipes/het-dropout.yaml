# Privileged information sets the noise on the features in training.
method:
  name: het-dropout
