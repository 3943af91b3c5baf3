# The weight λ of the concept loss in Koh et al. 2020, which trades label error against concept error.
recipe: joint
grid:
  method.concept_weight: [0.001, 0.01, 0.1, 1]
