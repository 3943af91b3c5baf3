# Predicts the concepts and no label: the first stage of independent and sequential.
method:
  name: concepts
