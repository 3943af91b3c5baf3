# The λ of Koh et al. 2020, which trades the label's error against the concepts'.
recipe: joint
grid:
  method.concept_weight: [0.001, 0.01, 0.1, 1]
